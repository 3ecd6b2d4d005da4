#pragma once

#include "core/data/batch_source.h"
#include "core/data/examples/example_file.h"
#include "core/data/tokens/data_record.h"

namespace conclave {

enum class Packing : std::uint8_t {
  none,      // one example in each sequence
  in_order,  // a sequence takes examples until the next does not fit
  best_fit,  // longest first, each into the fullest sequence that has room
};

// Examples, dealt into sequences of at most `length` inputs. An example of n tokens has n - 1
// inputs. The result depends on nothing but the arguments.
class PackedExamples {
 public:
  // A row with an example that is too long is left out whole, unless `truncates`. If the rows
  // `are_pairs`, both examples of each stay together, and a sequence has room for twice `length`.
  PackedExamples(Examples examples, int64_t length, Packing packing, bool truncates,
                 bool are_pairs = false);

  // The number of sequences.
  [[nodiscard]] int64_t size() const { return std::ssize(counts_); }
  [[nodiscard]] TokenCounts counts(int64_t sequence) const { return counts_[sequence]; }
  void append_to(Documents& documents, int64_t sequence) const;

  struct Summary {
    int64_t rows = 0;
    int64_t too_long = 0;   // that are left out for their length
    int64_t cut_short = 0;  // that have lost their end, and are used all the same
    int64_t left_out = 0;   // that have no trained token within `length`
    TokenCounts tokens;
    int32_t largest_id = 0;
    DataIdentity identity;  // of the examples, whatever the length and the packing
  };
  [[nodiscard]] const Summary& summary() const { return summary_; }

 private:
  [[nodiscard]] Examples::Stored kept(int64_t example) const;

  Examples examples_;
  int64_t length_;
  std::vector<int64_t> members_;  // the examples, in order of sequence
  std::vector<int64_t> starts_;   // each sequence's first in `members_`, and then the total
  std::vector<TokenCounts> counts_;
  Summary summary_;
};

}  // namespace conclave
