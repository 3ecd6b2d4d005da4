#include "core/kernels/cpu/product.h"

#include <utility>

namespace conclave::cpu {
namespace {

// The cost of packing a block is amortised over the rows, so this limits how finely they are split.
constexpr int64_t fewest_rows = 48;

// Splits the depth into blocks and accumulates their products in order. A bf16 output is rounded
// only after the last block.
template <class RightBlock>
void sum_over_depth(const Gemm& gemm, const Matrix& left, RightBlock right_block, const Matrix& out,
                    const GemmShape& extent, Write write, PrefetchRange& ahead) {
  const int64_t per_word = values_per_word(gemm.precision);
  const int64_t steps = ceil_div(extent.depth, max_depth_words * per_word);
  const int64_t step = round_up(ceil_div(extent.depth, steps), 16 * per_word);
  thread_local Scratch partial_sums;
  const Matrix partial =
      out.type != Type::bf16 || steps == 1
          ? out
          : dense(partial_sums.reserve(extent.rows * extent.columns), extent.columns);
  Matrix addend = write == Write::add ? out : Matrix{};
  for (int64_t done = 0; done < extent.depth; done += step, addend = partial) {
    const int64_t depth = std::min(step, extent.depth - done);
    gemm.simd.multiply(left.from(0, done), right_block(done, depth), addend,
                       done + depth == extent.depth ? out : partial,
                       {extent.rows, extent.columns, depth}, ahead);
  }
}

void multiply_few(const Gemm& gemm, Matrix left, const Matrix& right, const Matrix& out,
                  const GemmShape& extent, Write write) {
  if (left.type != gemm.precision || left.transposed) {
    thread_local Scratch storage;
    const Matrix converted{storage.reserve(extent.rows * extent.depth), gemm.precision,
                           extent.depth};
    gemm.simd.copy(std::exchange(left, converted), converted, extent.rows, extent.depth);
  }
  constexpr int64_t elements_per_task = 1 << 17;
  parallel_blocks(extent.columns, round_up(ceil_div(elements_per_task, extent.depth), 32),
                  [&](Range columns) {
                    const Matrix part = out.from(0, columns.begin);
                    gemm.simd.multiply_few(left, right.from(0, columns.begin),
                                           write == Write::add ? part : Matrix{}, part,
                                           {extent.rows, columns.size(), extent.depth});
                  });
}

}  // namespace

void Gemm::multiply(const Matrix& left, const Matrix& right, const Matrix& out,
                    const GemmShape& extent, Write write, PrefetchRange ahead) const {
  if (extent.rows <= few_rows && right.transposed && right.type == precision &&
      out.type != Type::exact) {
    return multiply_few(*this, left, right, out, extent, write);
  }
  const int64_t threads = available_threads();
  const int64_t across = ceil_div(extent.columns, block_columns);
  const int64_t columns = round_up(ceil_div(extent.columns, across), simd.panel_width);
  // Rows are split too, unless the column blocks alone balance the threads.
  const int64_t down = across % threads == 0 || across >= 8 * threads
                           ? 1
                           : std::min(threads, ceil_div(extent.rows, fewest_rows));
  const int64_t rows = round_up(ceil_div(extent.rows, down), simd.tile_rows);
  parallel_tasks(down * across, [&](int64_t task) {
    const int64_t row = task / across * rows;
    const int64_t column = task % across * columns;
    const GemmShape part{std::min(rows, extent.rows - row),
                         std::min(columns, extent.columns - column), extent.depth};
    if (part.rows <= 0 || part.columns <= 0) return;
    const auto packed_block = [&](int64_t done, int64_t depth) {
      thread_local Scratch block;
      return pack(right.from(done, column), depth, part.columns, block);
    };
    PrefetchRange none;
    sum_over_depth(*this, left.from(row), packed_block, out.from(row, column), part, write,
                   threads == 1 ? ahead : none);
  });
}

Packed Gemm::pack(const Matrix& right, int64_t depth, int64_t columns, Scratch& storage) const {
  // The depth is padded to an odd number of words, so that panels start in different cache sets.
  const int64_t panel_stride = (ceil_div(depth, values_per_word(precision)) | 1) * simd.panel_width;
  const Packed packed{storage.reserve(ceil_div(columns, simd.panel_width) * panel_stride),
                      panel_stride, precision};
  simd.pack(right, depth, columns, packed);
  return packed;
}

void Gemm::multiply(const Matrix& left, const Packed& right, const Matrix& out,
                    const GemmShape& extent, Write write) const {
  PrefetchRange none;
  for (int64_t column = 0; column < extent.columns; column += block_columns) {
    const auto block = [&](int64_t done, int64_t /*depth*/) { return from(right, done, column); };
    sum_over_depth(*this, left, block, out.from(0, column),
                   {extent.rows, std::min(block_columns, extent.columns - column), extent.depth},
                   write, none);
  }
}

}  // namespace conclave::cpu
