#include "core/kernels/cpu/product.h"

#include <utility>

namespace conclave::cpu {
namespace {

// The cost of packing a block is amortised over the rows, so this limits how finely they are split.
constexpr int64_t fewest_rows = 48;

// The rows that a thread multiplies before it looks whether an idle one could help.
constexpr int64_t rows_alone = 8 * fewest_rows;

// Neither step cuts through a quantised block. All sizes of blocks and panels are powers of two.
int64_t depth_step(Type precision, int64_t depth, const Matrix& right = {}) {
  const int64_t per_word = values_per_word(precision);
  const int64_t steps = ceil_div(depth, max_depth_words * per_word);
  return round_up(ceil_div(depth, steps),
                  std::max<int64_t>(16 * per_word, right.transposed ? right.blocks.elements : 1));
}

int64_t column_step(const Routines& simd, int64_t columns, const Matrix& right) {
  return round_up(
      ceil_div(columns, ceil_div(columns, block_columns)),
      std::max<int64_t>(simd.panel_width, right.transposed ? 1 : right.blocks.elements));
}

// Splits the depth into blocks, and calls product(done, depth, addend, target) for each in order. A
// bf16 output is rounded only after the last block.
template <class Product>
void sum_over_depth(int64_t step, const Matrix& out, const GemmShape& extent, Write write,
                    Product product) {
  thread_local Scratch partial_sums;
  const Matrix partial =
      out.type != Type::bf16 || step >= extent.depth
          ? out
          : dense(partial_sums.reserve(extent.rows * extent.columns), extent.columns);
  Matrix addend = write == Write::add ? out : Matrix{};
  for (int64_t done = 0; done < extent.depth; done += step, addend = partial) {
    const int64_t depth = std::min(step, extent.depth - done);
    product(done, depth, addend, done + depth == extent.depth ? out : partial);
  }
}

// A product whose right operand is one block wide. While it multiplies by one block, it prefetches
// the next, and at the last `ahead`.
void multiply_columns(const Gemm& gemm, const Matrix& left, const Matrix& right, const Matrix& out,
                      const GemmShape& extent, Write write, const PrefetchRange& ahead) {
  const auto product = [&](int64_t done, int64_t depth, const Matrix& addend, const Matrix& sums) {
    thread_local Scratch storage;
    const Packed block = gemm.pack(right.from(done), depth, extent.columns, storage);
    const int64_t rest = extent.depth - done - depth;
    const PrefetchRange next =
        rest == 0 ? ahead
                  : memory_of(right.from(done + depth), std::min(depth, rest), extent.columns);
    parallel_blocks(extent.rows, has_idle_threads() ? fewest_rows : rows_alone, [&](Range rows) {
      gemm.simd.multiply(left.from(rows.begin, done), block,
                         addend.data ? addend.from(rows.begin) : addend, sums.from(rows.begin),
                         {rows.size(), extent.columns, depth},
                         next.part(rows.begin, rows.end, extent.rows));
    });
  };
  sum_over_depth(depth_step(gemm.precision, extent.depth, right), out, extent, write, product);
}

void multiply_few(const Gemm& gemm, Matrix left, const Matrix& right, const Matrix& out,
                  const GemmShape& extent, Write write) {
  if (left.type != gemm.precision || left.transposed) {
    thread_local Scratch storage;
    const Matrix converted{storage.reserve(extent.rows * extent.depth), gemm.precision,
                           extent.depth};
    gemm.simd.copy(std::exchange(left, converted), converted, extent.rows, extent.depth);
  }
  const bool is_quantised = right.type == Type::blocks;
  if (is_quantised) {
    thread_local Scratch storage;
    const int64_t size = round_up(arranged_size(extent.depth), 16);
    float* arranged = storage.reserve(extent.rows * size);
    for (int64_t row = 0; row < extent.rows; ++row)
      gemm.simd.blocks->arrange(left.from(row), extent.depth, right.blocks.format,
                                arranged + row * size);
    left = dense(arranged, size);
  }
  const auto multiply = is_quantised ? gemm.simd.blocks->multiply_few : gemm.simd.multiply_few;
  constexpr int64_t elements_per_task = 1 << 17;
  parallel_blocks(
      extent.columns, round_up(ceil_div(elements_per_task, extent.depth), 32), [&](Range columns) {
        const Matrix part = out.from(0, columns.begin);
        multiply(left, right.from(0, columns.begin), write == Write::add ? part : Matrix{}, part,
                 {extent.rows, columns.size(), extent.depth});
      });
}

}  // namespace

void Gemm::multiply(const Matrix& left, const Matrix& right, const Matrix& out,
                    const GemmShape& extent, Write write, const PrefetchRange& ahead) const {
  const bool is_plain =
      right.type == Type::fp32 || (right.type == Type::bf16 && simd.multiplies_bf16);
  if (extent.rows <= (is_plain ? few_plain_rows : few_rows) && simd.multiply_few &&
      right.transposed && (right.type == precision || right.type == Type::blocks) &&
      out.type != Type::exact) {
    return multiply_few(*this, left, right, out, extent, write);
  }
  const int64_t threads = available_threads();
  const int64_t across = ceil_div(extent.columns, block_columns);
  const int64_t columns = column_step(simd, extent.columns, right);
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
    const int64_t rest = extent.columns - column - part.columns;
    const PrefetchRange next = threads > 1 ? PrefetchRange{}
                               : rest == 0 ? ahead
                                           : first_block(right.from(0, column + columns),
                                                         extent.depth, std::min(columns, rest));
    multiply_columns(*this, left.from(row), right.from(0, column), out.from(row, column), part,
                     write, next);
  });
}

PrefetchRange Gemm::first_block(const Matrix& right, int64_t depth, int64_t columns) const {
  return memory_of(right, std::min(depth, depth_step(precision, depth, right)),
                   std::min(columns, column_step(simd, columns, right)));
}

Packed Gemm::pack(const Matrix& right, int64_t depth, int64_t columns, Scratch& storage) const {
  // The depth is padded to an odd number of words, so that panels start in different cache sets.
  const int64_t panel_stride = (ceil_div(depth, values_per_word(precision)) | 1) * simd.panel_width;
  const Packed packed{storage.reserve(ceil_div(columns, simd.panel_width) * panel_stride),
                      panel_stride, precision};
  (right.type == Type::blocks ? simd.blocks->pack : simd.pack)(right, depth, columns, packed);
  return packed;
}

void Gemm::multiply(const Matrix& left, const Packed& right, const Matrix& out,
                    const GemmShape& extent, Write write) const {
  for (int64_t column = 0; column < extent.columns; column += block_columns) {
    const int64_t columns = std::min(block_columns, extent.columns - column);
    sum_over_depth(depth_step(precision, extent.depth), out.from(0, column),
                   {extent.rows, columns, extent.depth}, write,
                   [&](int64_t done, int64_t depth, const Matrix& addend, const Matrix& sums) {
                     simd.multiply(left.from(0, done), from(right, done, column), addend, sums,
                                   {extent.rows, columns, depth}, {});
                   });
  }
}

}  // namespace conclave::cpu
