#include "core/tokenizer/tokenizer.h"

#include <algorithm>

#include "core/util/error.h"
#include "core/util/random.h"

namespace conclave {
namespace {

uint64_t fingerprint_of(const Vocabulary& vocabulary) {
  uint64_t hash = vocabulary.nfc ? 1 : 0;
  for (const std::string& token : vocabulary.tokens) hash = hash_text(hash, token);
  for (const auto& [left, right] : vocabulary.merges)
    hash = random_bits(hash, pair_key(left, right));
  for (const std::string& pattern : vocabulary.patterns) hash = hash_text(hash, pattern);
  return hash | 1;
}

}  // namespace

const char* const gpt2_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

Vocabulary Vocabulary::of_bytes() {
  Vocabulary vocabulary{.added = {{256, true, false}}, .end_of_text = 256};
  for (int byte = 0; byte < 256; ++byte) vocabulary.tokens.emplace_back(1, static_cast<char>(byte));
  vocabulary.tokens.emplace_back("<|endoftext|>");
  return vocabulary;
}

Tokenizer::Tokenizer(Vocabulary vocabulary, std::string json, std::string source)
    : vocabulary_(std::move(vocabulary)),
      json_(std::move(json)),
      source_(std::move(source)),
      is_bytes_(vocabulary_.tokens == Vocabulary::of_bytes().tokens &&
                vocabulary_.patterns.empty() && !vocabulary_.nfc),
      fingerprint_(fingerprint_of(vocabulary_)) {
  const std::vector<std::string>& tokens = vocabulary_.tokens;
  if (end_of_text() < 0 || end_of_text() >= size()) {
    reject(source_, ": the end-of-text token ", end_of_text(), " is not in the vocabulary");
  }
  for (const std::string& pattern : vocabulary_.patterns) splitters_.emplace_back(pattern, source_);

  std::vector<AddedToken> added = vocabulary_.added;
  std::ranges::stable_sort(added, std::greater<>(),
                           [&](const AddedToken& token) { return tokens[token.id].size(); });
  std::vector<bool> is_added(tokens.size());
  for (const AddedToken& token : added) {
    added_by_first_byte_[static_cast<unsigned char>(tokens[token.id][0])].push_back(token);
    is_added[token.id] = true;
  }
  // Merges may pass through an added token, but an ordinary one with the same bytes comes first.
  for (const bool pass : {false, true}) {
    for (int32_t id = 0; id < size(); ++id) {
      if (is_added[id] == pass && !tokens[id].empty()) ids_.emplace(tokens[id], id);
    }
  }
  for (int byte = 0; byte < 256; ++byte) {
    const auto found = ids_.find(std::string(1, static_cast<char>(byte)));
    byte_ids_[byte] = found == ids_.end() ? -1 : found->second;
  }
  for (uint32_t rank = 0; rank < vocabulary_.merges.size(); ++rank) {
    const auto [left, right] = vocabulary_.merges[rank];
    const auto result = ids_.find(tokens[left] + tokens[right]);
    if (result == ids_.end()) {
      reject(source_, ": merge ", rank + 1, " makes a token that is not in the vocabulary");
    }
    merges_[pair_key(left, right)] = {rank, result->second};
  }
}

}  // namespace conclave
