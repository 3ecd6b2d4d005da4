#include "core/tokenizer/bpe_trainer.h"

#include <optional>
#include <queue>
#include <unordered_set>
#include <utility>

namespace conclave {
namespace {

// Longer words, such as separator lines and encoded data, would fill the vocabulary with useless
// tokens.
constexpr size_t longest_word = 256;

struct Word {
  std::vector<int32_t> ids;
  int64_t count;
};

// How often each pair of adjacent tokens occurs, and in which words.
class Pairs {
 public:
  // Adds the word's pairs to the counts, or subtracts them if `sign` is -1. Only pairs that contain
  // the token `fresh` are recorded as new to the word; with -1, all pairs are.
  void count(const Word& word, int32_t index, int64_t sign, int32_t fresh) {
    for (size_t i = 0; i + 1 < word.ids.size(); ++i) {
      const uint64_t key = pair_key(word.ids[i], word.ids[i + 1]);
      Pair& pair = pairs_[key];
      pair.count += sign * word.count;
      if (sign < 0 || (fresh >= 0 && word.ids[i] != fresh && word.ids[i + 1] != fresh)) continue;
      if (pair.words.empty() || pair.words.back() != index) pair.words.push_back(index);
      risen_.insert(key);
    }
  }

  std::optional<uint64_t> commonest() {
    for (const uint64_t key : risen_) queue_.emplace(pairs_[key].count, ~key);
    risen_.clear();
    while (!queue_.empty()) {
      const auto [count, inverse_key] = queue_.top();
      queue_.pop();
      const int64_t actual = pairs_[~inverse_key].count;
      if (actual > 0 && actual == count) return ~inverse_key;
      if (actual > 0 && actual < count) queue_.emplace(actual, inverse_key);
    }
    return {};
  }

  // Removes and returns the indices of the words that contain the pair. Some may be stale.
  std::vector<int32_t> take_words(uint64_t key) { return std::exchange(pairs_[key].words, {}); }

 private:
  struct Pair {
    int64_t count = 0;
    std::vector<int32_t> words;
  };

  std::unordered_map<uint64_t, Pair> pairs_;
  std::unordered_set<uint64_t> risen_;
  std::priority_queue<std::pair<int64_t, uint64_t>> queue_;  // counts may be out of date
};

}  // namespace

void count_words(std::string_view text, WordCounts& counts) {
  static const Splitter splitter(gpt2_pattern, "GPT-2's pattern");
  std::vector<std::string_view> words;
  splitter.split(text, words);
  for (const std::string_view word : words) {
    if (word.size() <= longest_word) ++counts[std::string(word)];
  }
}

Vocabulary learn_vocabulary(const WordCounts& counts, int64_t size) {
  Vocabulary vocabulary = Vocabulary::of_bytes();
  vocabulary.patterns = {gpt2_pattern};
  std::vector<Word> words;
  Pairs pairs;
  for (const auto& [text, count] : counts) {
    Word& word = words.emplace_back(Word{{}, count});
    for (const unsigned char byte : text) word.ids.push_back(byte);
    pairs.count(word, static_cast<int32_t>(words.size() - 1), 1, -1);
  }

  std::unordered_map<std::string, int32_t> ids;  // two merges can spell the same token
  while (std::ssize(vocabulary.tokens) < size) {
    const std::optional<uint64_t> key = pairs.commonest();
    if (!key) break;
    const auto left = static_cast<int32_t>(*key >> 32);
    const auto right = static_cast<int32_t>(*key & 0xffffffff);
    const auto [entry, is_new] = ids.emplace(vocabulary.tokens[left] + vocabulary.tokens[right],
                                             static_cast<int32_t>(vocabulary.tokens.size()));
    if (is_new) vocabulary.tokens.push_back(entry->first);
    vocabulary.merges.emplace_back(left, right);
    for (const int32_t index : pairs.take_words(*key)) {
      Word& word = words[index];
      pairs.count(word, index, -1, -1);
      size_t kept = 0;
      for (size_t i = 0; i < word.ids.size(); ++i) {
        const bool merges =
            i + 1 < word.ids.size() && word.ids[i] == left && word.ids[i + 1] == right;
        word.ids[kept++] = merges ? entry->second : word.ids[i];
        i += merges ? 1 : 0;
      }
      word.ids.resize(kept);
      pairs.count(word, index, 1, entry->second);
    }
  }
  return vocabulary;
}

}  // namespace conclave
