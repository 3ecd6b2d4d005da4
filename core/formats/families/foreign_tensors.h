#pragma once

// Our parameters as the tensors of another program's files. A family gives only their names: the
// shapes and slices come from the ModelSpec.

#include <functional>

#include "core/formats/safetensors.h"
#include "core/model/spec.h"

namespace conclave {

// How a foreign tensor orders each matrix or vector. To pair is to move rows i and i + n/2 to 2i
// and 2i + 1.
enum class Layout : std::uint8_t {
  plain,
  transposed,
  paired,
  paired_transposed,
  paired_in_heads,
  // The rest are for recurrent layers, which have G key heads with R value heads for each.
  convolution,    // [channels, 1, taps]
  column,         // [size, 1]
  norm_groups,    // [G, size / G]
  by_key_head,    // each key head's rows of all the parts, and then the next one's
  tiled_rows,     // the value heads' rows are in the order [R, G], and not [G, R]
  tiled_columns,  // likewise for their columns
};

// What a foreign tensor stores for our value x: x, 1 + x or −exp(x). Only vectors have a coding.
enum class Coding : std::uint8_t { plain, plus_one, negative_exp };
void to_foreign_values(Coding coding, std::span<float> values);
void to_our_values(Coding coding, std::span<float> values);

// One row of a family's table of names. "{layer}" and "{expert}" stand for each layer's and each
// expert's number. A row is skipped if the model has no such parameter or part. A recurrent
// layer's parameters go by "recurrent." here, in place of "attention.".
struct TensorName {
  std::string_view parameter;
  std::string_view part;  // empty for the whole parameter; "a+b" is two parts
  // Without "{expert}", the tensor for an expert parameter has all the experts, stacked.
  // The tensor for a part that recurs is stacked likewise.
  std::string_view foreign;
  Layout layout = Layout::plain;
  Coding coding = Coding::plain;
};

// What takes the place of "model." and "lm_head." at the start of the names in a table.
struct Prefixes {
  std::string_view body = "model.";
  std::string_view head = "lm_head.";

  [[nodiscard]] std::string applied_to(std::string name) const;
};

struct TensorNames {
  // In the order of the files. Consecutive rows with "{layer}" repeat together, and so do those
  // with "{expert}" among them.
  std::vector<TensorName> rows;
  // If so, the files have no router, and their feed-forward layer is our expert 0.
  bool is_dense = false;
  bool adds_one_to_norms = false;  // to those that are zero-centred
  Prefixes prefixes;

  [[nodiscard]] TensorNames under(const Prefixes& others) const {
    return {rows, is_dense, adds_one_to_norms, others};
  }
};

// Consecutive elements of a flattened parameter.
struct ParameterRun {
  int64_t start;
  int64_t size;
};

// A change of order within each block of `rows` × `columns` cells. With no rows there is none.
struct Reordering {
  int64_t rows = 0;
  int64_t columns = 0;
  bool pairs = false;
  bool transposes = false;
  int64_t cell = 1;             // the elements that move together
  bool is_within_rows = false;  // a block is one row of the parameter

  [[nodiscard]] int64_t size() const { return rows * columns * cell; }
  [[nodiscard]] int64_t foreign_row(int64_t ours) const {
    return pairs ? ours % (rows / 2) * 2 + ours / (rows / 2) : ours;
  }
  // These take any number of whole blocks.
  [[nodiscard]] std::vector<float> to_foreign(std::span<const float> blocks) const;
  [[nodiscard]] std::vector<float> to_ours(std::span<const float> blocks) const;
};

// A tensor in another program's files. Its elements are those of its runs, end to end, reordered.
struct ForeignTensor {
  StoredTensor stored;
  const ParameterInfo* parameter;  // in the ModelSpec that it was listed from
  std::vector<ParameterRun> runs;  // each is whole rows, and whole blocks
  Reordering reordering;
  Coding coding = Coding::plain;
};

// Fails unless the names cover everything that inference uses, exactly once. So a misspelt or
// missing row cannot leave a weight out of an export, or at its random value in an import.
std::vector<ForeignTensor> list_foreign_tensors(const ModelSpec& spec, const TensorNames& names);

// Replaces "{layer}" and "{expert}" in a name of the table.
std::string fill_in(std::string_view name, int64_t layer, int64_t expert);

// Appends the tensor, rounded without bias to its stored type. If that is quantised, and `base` has
// the parameter in it, the rounding is onto those blocks. It holds a few megabytes at a time.
void write_tensor(const ForeignTensor& tensor, const TensorSource& weights, OutputFile& file,
                  const TensorSource* base = nullptr);

}  // namespace conclave
