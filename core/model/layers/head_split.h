#pragma once

#include <functional>

#include "core/model/layers/layer.h"

// Runs a mixer's kernel on a few heads at a time. Where a micro-batch is shared, each holder gives
// up its own tokens of all heads, and gets all tokens of its own heads, as in DeepSpeed-Ulysses. So
// the kernel sees whole documents, and no sum over positions is split.

namespace conclave {

// Consecutive heads, and the key heads that they use, each for equally many of them.
struct HeadRange {
  int64_t first;
  int64_t count;
  int64_t first_key;
  int64_t key_count;
};

struct Columns {
  int64_t first;
  int64_t count;
  bool is_repeat = false;  // an earlier range of heads has them too
};

// The heads of one layer, and how finely its kernel may take them.
struct HeadShape {
  int64_t heads;
  int64_t key_heads;
  int64_t input_width;
  int64_t value_dim;  // of a head's output
  // The columns of the input that some heads read, in the kernel's order. The second argument says
  // whether an earlier range has the same key head.
  std::function<std::vector<Columns>(const HeadRange&, bool repeats_key)> columns;
  bool may_split_keys;  // the heads of one key head may be apart, which splits its gradient's sum
  bool is_by_key;       // one call for each key head, so that no call depends on the layout
};

class HeadSplit {
 public:
  // Layers with different `ordinal`s start at different holders, which evens out their memory if
  // there are too few heads for all.
  HeadSplit(HeadShape shape, int64_t ordinal) : shape_(std::move(shape)), ordinal_(ordinal) {}

  // The kernel on some heads. Its forward pass returns the output, and then what else it saves.
  using Forward = std::function<std::vector<Tensor>(const HeadRange&, const Tensor& input)>;
  using Backward = std::function<Tensor(const HeadRange&, const Tensor& d_output,
                                        const Tensor& input, std::span<const Tensor> result)>;

  // Both take and return this batch's own tokens, with all heads. `saved` is appended to.
  [[nodiscard]] Tensor forward(const Tensor& input, const Batch& batch, std::vector<Tensor>& saved,
                               const Forward& run) const;
  [[nodiscard]] Tensor backward(const Tensor& d_output, const Batch& batch,
                                std::span<const Tensor> saved, const Backward& run) const;

  struct Piece {
    HeadRange heads;
    int64_t holder;
  };
  [[nodiscard]] std::vector<Piece> pieces(int64_t holders) const;

 private:
  HeadShape shape_;
  int64_t ordinal_;
};

// Some rows of a small weight, as a weight of their own. With `rows` that are all of it, it is the
// weight itself.
class WeightRows {
 public:
  WeightRows(const Weight& whole, std::vector<Columns> rows);

  [[nodiscard]] const Weight& weight() const { return part_; }
  // Adds what a backward pass has left in it to the whole weight's gradient.
  void return_gradient() const;

 private:
  const Weight& whole_;
  std::vector<Columns> rows_;
  Weight part_;
};

}  // namespace conclave
