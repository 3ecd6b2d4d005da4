#include "core/kernels/gpu/decoding.h"

namespace conclave::gpu {
namespace {

int64_t rows_per_piece(const Weight& matrix, int64_t piece) {
  const int64_t rows = matrix.value.size(0);
  if (!matrix.format || rows * matrix.columns() <= piece) return rows;
  return std::min(rows, std::max<int64_t>(1, piece / matrix.columns() / 64) * 64);
}

// Calls use(first row, values), where the values have the type of `like`.
void for_each_decoded(const Runner& runner, const Weight& matrix, const Tensor& like, int64_t piece,
                      const std::function<void(int64_t, const Tensor&)>& use) {
  if (!matrix.format) return use(0, matrix.value.to(like.dtype()));
  const int64_t rows = matrix.value.size(0);
  const Tensor buffer = like.new_empty({rows_per_piece(matrix, piece), matrix.columns()});
  for (int64_t first = 0; first < rows; first += buffer.size(0)) {
    const Tensor values = buffer.slice(0, 0, rows - first);
    decode_rows(runner, rows_of(matrix, first, rows), {}, values);
    use(first, values);
  }
}

}  // namespace

void multiply_forward(const Runner& runner, const Tensor& x, const Weight& matrix, const Tensor& y,
                      int64_t piece) {
  for_each_decoded(runner, matrix, x, piece, [&](int64_t first, const Tensor& values) {
    runner.multiply(x, values.t(), y.narrow(1, first, values.size(0)), false);
  });
}

void multiply_backward(const Runner& runner, const Tensor& d_y, const Weight& matrix,
                       const Tensor& d_x, bool add, int64_t piece) {
  const bool widens =
      d_x.scalar_type() != at::kFloat && rows_per_piece(matrix, piece) < matrix.value.size(0);
  const Tensor sum = widens ? allocate(d_x, d_x.sizes(), at::kFloat) : d_x;
  for_each_decoded(runner, matrix, d_y, piece, [&](int64_t first, const Tensor& values) {
    runner.multiply(d_y.narrow(1, first, values.size(0)), values, sum,
                    first > 0 || (add && !widens));
  });
  if (widens) add ? d_x.add_(sum) : d_x.copy_(sum);
}

void decode_rows(const Runner& runner, const Weight& matrix, const Tensor& indices,
                 const Tensor& target) {
  if (!matrix.format) throw std::logic_error("only a quantised matrix can be decoded");
  runner.run(warp::DecodeRows{*matrix.format, target.size(1), matrix.value.data_ptr(),
                              pointer<int32_t>(indices), array(target)},
             target.size(0) * ceil_div(target.size(1), warp::DecodeRows::span));
}

}  // namespace conclave::gpu
