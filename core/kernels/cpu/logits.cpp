// Logits and log-probabilities come from the tiles that head.cpp uses, and so have its bits.

#include "core/kernels/cpu/kernels.h"
#include "core/kernels/cpu/sampler.h"
#include "core/kernels/ops/head_spec.h"

namespace conclave::cpu {
namespace {

class Logits final : public LogitsKernel {
 public:
  explicit Logits(const Routines& simd) : simd_(simd) {}

  Tensor project(const Tensor& x, const Weight& weight, float cap) const override {
    const int64_t tokens = x.size(0);
    const int64_t dim = x.size(1);
    Tensor logits = allocate(x, {tokens, weight.value.size(0)}, at::kFloat);
    const Gemm gemm{simd_, type_of(x)};
    const Matrix inputs = matrix(x);
    const Matrix words = matrix(weight);
    const Matrix all = matrix(logits);
    parallel_blocks(logits.size(1), cpu_head_tile, [&](Range tile) {
      const Matrix right = words.from(tile.begin).t();
      const Matrix out = all.from(0, tile.begin);
      const GemmShape extent{tokens, tile.size(), dim};
      if (thread_local Scratch storage; !simd_.multiply_few) {
        gemm.multiply(inputs, gemm.pack(right, dim, tile.size(), storage), out, extent);
      } else {
        gemm.multiply(inputs, right, out, extent);
      }
      for (int64_t token = 0; cap > 0 && token < tokens; ++token)
        simd_.cap_logits(static_cast<float*>(out.from(token).data), tile.size(), cap);
    });
    return logits;
  }

  Tensor draw(const Tensor& logits, const DrawRequest& request) const override {
    Tensor draws = logits.new_empty({request.rows.numel(), 2});
    const Type type = request.compute_type == at::kBFloat16 ? Type::bf16 : Type::fp32;
    parallel_tasks(draws.size(0), [&](int64_t i) {
      const std::span row = row_of(logits, pointer<int64_t>(request.rows)[i]);
      const int32_t token = sample_token(row.first(request.choices), request.options,
                                         pointer<float>(request.uniforms)[i]);
      row_of(draws, i)[0] = static_cast<float>(token);
      row_of(draws, i)[1] = token < 0 ? 0 : row[token] - log_sum(row, type);
    });
    return draws;
  }

  Tensor compare(const Tensor& a, const Tensor& b) const override {
    Tensor sums = a.new_empty({a.size(0), 5});
    const int64_t size = a.size(1);
    parallel_tasks(a.size(0), [&](int64_t i) {
      thread_local Scratch storage;
      float* powers = storage.reserve(2 * size);
      float* gaps = powers + size;
      float* out = row_of(sums, i).data();
      out[3] = simd_.exponentiate(row_of(b, i).data(), size, powers, Type::fp32, &out[2]);
      out[1] = simd_.exponentiate(row_of(a, i).data(), size, powers, Type::fp32, &out[0]);
      std::ranges::transform(row_of(a, i), row_of(b, i), gaps, std::minus());
      simd_.dot_rows(dense(powers, size), dense(gaps, size), 1, size, &out[4]);
    });
    return sums;
  }

  void differentiate(const Tensor& student, const Tensor& teacher, const Tensor& terms,
                     bool is_reverse, float cap) const override {
    const int64_t size = student.size(1);
    parallel_tasks(student.size(0), [&](int64_t i) {
      thread_local Scratch storage;
      float* ours = storage.reserve(2 * size);
      float* theirs = ours + size;
      const float* term = row_of(terms, i).data();
      const auto weighted_shares = [&](const float* logits, float log_total, float* out) {
        float highest = 0;
        simd_.exponentiate(logits, size, out, Type::fp32, &highest);
        simd_.scale(out, Type::fp32, size, term[3] * std::exp(highest - log_total));
      };
      float* s = row_of(student, i).data();
      const float* t = row_of(teacher, i).data();
      weighted_shares(s, term[0], ours);
      if (is_reverse) {
        const float mean = term[2];
#pragma omp simd
        for (int64_t v = 0; v < size; ++v) ours[v] *= s[v] - t[v] - mean;
      } else {
        weighted_shares(t, term[1], theirs);
#pragma omp simd
        for (int64_t v = 0; v < size; ++v) ours[v] -= theirs[v];
      }
      if (cap > 0) simd_.cap_logits_backward(s, size, cap, ours, Type::fp32);
      std::copy_n(ours, size, s);
    });
  }

 private:
  static std::span<float> row_of(const Tensor& rows, int64_t index) {
    return {pointer<float>(rows) + index * rows.size(1), static_cast<size_t>(rows.size(1))};
  }

  [[nodiscard]] float log_sum(std::span<const float> row, Type type) const {
    const int64_t tiles = ceil_div(std::ssize(row), cpu_head_tile);
    thread_local Scratch storage;
    float* unused = storage.reserve(cpu_head_tile + 2 * tiles);
    float* maxima = unused + cpu_head_tile;
    float* sums = maxima + tiles;
    for (int64_t i = 0; i < tiles; ++i) {
      const int64_t first = i * cpu_head_tile;
      sums[i] = simd_.exponentiate(&row[first], std::min(cpu_head_tile, std::ssize(row) - first),
                                   unused, type, maxima + i);
    }
    return log_sum_of_tiles(maxima, sums, tiles, 1);
  }

  const Routines& simd_;
};

}  // namespace

float log_sum_of_tiles(const float* maxima, const float* sums, int64_t tiles, int64_t stride) {
  float maximum = -INFINITY;
  for (int64_t i = 0; i < tiles; ++i) maximum = std::max(maximum, maxima[i * stride]);
  double sum = 0;
  for (int64_t i = 0; i < tiles; ++i)
    sum += sums[i * stride] * std::exp(maxima[i * stride] - maximum);
  return maximum + static_cast<float>(std::log(sum));
}

std::shared_ptr<const LogitsKernel> make_logits(const Routines& simd) {
  return std::make_shared<Logits>(simd);
}

}  // namespace conclave::cpu
