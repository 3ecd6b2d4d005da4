#pragma once

#include <memory>
#include <vector>

#include "core/kernels/tensor.h"

namespace conclave {

// How a micro-batch's N tokens divide into documents, which do not see each other.
struct DocumentLayout {
  std::vector<int64_t> lengths;

  // For kernels that take sequences of one length: documents of similar lengths form a group, and
  // are padded to its longest. The groups lie end to end in P rows.
  struct Group {
    int64_t length;
    int64_t documents;
  };
  std::vector<Group> groups;  // the longest first
  Tensor to_padded;           // [P, 1] int32: the token in each row, or -1
  Tensor from_padded;         // [N, 1] int32: each token's row

  // Sets `groups`, and returns the values of `to_padded` and then of `from_padded`.
  std::vector<int32_t> form_groups();
};

class AttentionKernel;
class RowsKernel;

// Gives a kernel that takes no documents one call for each group of them.
std::shared_ptr<const AttentionKernel> attention_by_group(
    std::shared_ptr<const AttentionKernel> whole, std::shared_ptr<const RowsKernel> rows);

}  // namespace conclave
