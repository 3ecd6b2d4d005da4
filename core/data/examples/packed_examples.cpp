#include "core/data/examples/packed_examples.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/util/random.h"

namespace conclave {
namespace {

struct Item {
  int64_t example;  // the first of its documents
  TokenCounts counts;
  int64_t sequence = 0;
};

// Sets each item's sequence, and returns the number of sequences.
int64_t deal(std::vector<Item>& items, int64_t length, Packing packing) {
  if (packing == Packing::best_fit) {
    std::ranges::stable_sort(items, std::greater(),
                             [](const Item& item) { return item.counts.inputs; });
  }
  std::multimap<int64_t, int64_t> open;  // from the room that is left to the sequence
  int64_t sequences = 0;
  for (Item& item : items) {
    const auto fit = open.lower_bound(item.counts.inputs);
    const auto [room, sequence] = fit != open.end()
                                      ? std::pair(*fit)
                                      : std::pair<const int64_t, int64_t>(length, sequences++);
    item.sequence = sequence;
    if (fit != open.end()) open.erase(fit);
    if (packing != Packing::best_fit) open.clear();
    if (packing != Packing::none) open.emplace(room - item.counts.inputs, sequence);
  }
  return sequences;
}

}  // namespace

PackedExamples::PackedExamples(Examples examples, int64_t length, Packing packing, bool truncates,
                               bool are_pairs)
    : examples_(std::move(examples)), length_(length) {
  std::vector<Item> items;
  for (int64_t i = 0; i < examples_.size(); ++i) {
    for (const int32_t stored : examples_[i]) {
      summary_.identity.checksum =
          random_bits(summary_.identity.checksum, static_cast<uint32_t>(stored));
      summary_.largest_id = std::max(summary_.largest_id, Examples::id_of(stored));
    }
    summary_.identity.tokens += std::ssize(examples_[i]);
    if (const std::string_view note = examples_.note(i); !note.empty())
      summary_.identity.checksum =
          hash_text(summary_.identity.checksum, note.substr(0, note.find('\n')));
  }
  for (const Examples::RowSpan& row : examples_.rows()) {
    ++summary_.rows;
    if (row.context > length && !truncates) {
      ++summary_.too_long;
      continue;
    }
    const size_t before = items.size();
    for (int64_t i = row.begin; i < row.end; ++i) {
      const Examples::Stored tokens = kept(i);
      const int64_t trained =
          tokens.empty() ? 0 : std::ranges::count_if(tokens.subspan(1), Examples::is_trained);
      if (trained > 0) items.push_back({i, {std::ssize(tokens) - 1, trained, 1}});
    }
    if (are_pairs && items.size() > before) {
      if (items.size() == before + 2) items[before].counts += items.back().counts;
      items.pop_back();
    }
    for (const Item& item : std::span(items).subspan(before)) summary_.tokens += item.counts;
    if (items.size() == before) {
      ++summary_.left_out;
    } else if (row.context > length) {
      ++summary_.cut_short;
    }
  }
  counts_.resize(deal(items, are_pairs ? 2 * length : length, packing));
  starts_.resize(counts_.size() + 1);
  std::ranges::stable_sort(items, {}, &Item::sequence);
  for (const Item& item : items) {
    for (int64_t i = 0; i < item.counts.documents; ++i) members_.push_back(item.example + i);
    starts_[item.sequence + 1] = std::ssize(members_);
    counts_[item.sequence] += item.counts;
  }
}

Examples::Stored PackedExamples::kept(int64_t example) const {
  const Examples::Stored all = examples_[example];
  return all.first(std::min(std::ssize(all), length_ + 1));
}

void PackedExamples::append_to(Documents& documents, int64_t sequence) const {
  for (int64_t member = starts_[sequence]; member < starts_[sequence + 1]; ++member) {
    const Examples::Stored tokens = kept(members_[member]);
    for (size_t i = 1; i < tokens.size(); ++i) {
      documents.inputs.push_back(Examples::id_of(tokens[i - 1]));
      documents.targets.push_back(Examples::is_trained(tokens[i]) ? Examples::id_of(tokens[i])
                                                                  : -1);
    }
    documents.lengths.push_back(std::ssize(tokens) - 1);
    if (const std::string_view note = examples_.note(members_[member]); !note.empty())
      documents.notes.push_back(note);
  }
}

}  // namespace conclave
