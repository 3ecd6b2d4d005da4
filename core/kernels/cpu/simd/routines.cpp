// Compiled once per instruction set, with CONCLAVE_ISA naming it.

#include "core/kernels/cpu/routines.h"

#include "core/kernels/cpu/simd/activation.h"
#include "core/kernels/cpu/simd/adamw.h"
#include "core/kernels/cpu/simd/attention.h"
#include "core/kernels/cpu/simd/exact.h"
#include "core/kernels/cpu/simd/few_rows.h"
#include "core/kernels/cpu/simd/norms.h"
#include "core/kernels/cpu/simd/product.h"
#include "core/kernels/cpu/simd/router.h"
#include "core/kernels/cpu/simd/softmax.h"

namespace conclave::cpu {
namespace {

[[gnu::flatten]] void gather_sum(const char* const* rows, int64_t count, Type type, int64_t width,
                                 void* target) {
  const auto add_up = [&](Type known) {
    constexpr int64_t vectors = 8;  // per iteration, so that their loads overlap
    int64_t done = 0;
    for (; done + vectors * lanes <= width; done += vectors * lanes) {
      Vec sums[vectors] = {};
      for (int64_t j = 0; j < count; ++j) {
#pragma GCC unroll 8
        for (int64_t v = 0; v < vectors; ++v) sums[v] += load(rows[j], known, done + v * lanes);
      }
#pragma GCC unroll 8
      for (int64_t v = 0; v < vectors; ++v) store(target, known, done + v * lanes, sums[v]);
    }
    for_each_vector(width - done, [&](int64_t at, int64_t filled) {
      Vec sum{};
      for (int64_t j = 0; j < count; ++j) sum += load(rows[j], known, done + at, filled);
      store(target, known, done + at, sum, filled);
    });
  };
  type == Type::bf16 ? add_up(Type::bf16) : add_up(Type::fp32);
}

[[gnu::flatten]] void add(const Matrix& source, const Matrix& target, int64_t size) {
  const char* row = source.row(0);
  char* sums = target.row(0);
  const Type type = source.type;
  const bool is_exact = target.type == Type::exact;
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec values = load(row, type, at, count);
    if (is_exact) return add_exactly(sums, at, values, count);
    store(sums, Type::fp32, at, load(sums, Type::fp32, at, count) + values, count);
  });
}

[[gnu::flatten]] void blend(void* own, float kept, const float* other, float added, int64_t size) {
  for_each_vector(size, [&](int64_t at, int64_t count) {
    const Vec sum = load(own, Type::bf16, at, count) * kept + load(other, at, count) * added;
    store(own, Type::bf16, at, sum, count);
  });
}

[[gnu::flatten]] void sum_of_squares(const Matrix& values, int64_t size, double* sums) {
  if (values.type == Type::exact)
    return add_exact_squares(static_cast<double*>(values.data), size, sums);
  constexpr int64_t run = 1024;  // few enough elements to sum accurately in fp32
  for (int64_t start = 0; start < size; start += run) {
    Vec sum{};
    for_each_vector(smaller(run, size - start), [&](int64_t at, int64_t count) {
      const Vec value = load(values.data, Type::fp32, start + at, count);
      sum += value * value;
    });
    *sums += sum_of(sum);
  }
}

}  // namespace

namespace recurrent {
extern const RecurrentRoutines CONCLAVE_ISA;
}  // namespace recurrent

namespace blocks {
extern const BlockRoutines CONCLAVE_ISA;
}  // namespace blocks

extern const Routines CONCLAVE_ISA;
constinit const Routines CONCLAVE_ISA = {.name = CONCLAVE_ISA_NAME,
                                         .tile_rows = tile_rows,
                                         .panel_width = panel_width,
                                         .multiplies_bf16 = multiplies_bf16,
                                         .pack = pack,
                                         .multiply = multiply,
                                         .multiply_few = multiply_few,
                                         .add_and_norm = add_and_norm,
                                         .add_and_norm_backward = add_and_norm_backward,
                                         .prepare_head = prepare_head,
                                         .prepare_head_backward = prepare_head_backward,
                                         .softmax = softmax,
                                         .softmax_row = softmax_row,
                                         .softmax_backward = softmax_backward,
                                         .scale_queries = scale_queries,
                                         .dot_rows = dot_rows,
                                         .copy = copy,
                                         .activate = activate,
                                         .activate_backward = activate_backward,
                                         .apply_gate = apply_gate,
                                         .apply_gate_backward = apply_gate_backward,
                                         .route = route,
                                         .route_backward = route,
                                         .exponentiate = exponentiate,
                                         .cap_logits = cap_logits,
                                         .cap_logits_backward = cap_logits_backward,
                                         .scale = scale,
                                         .blend = blend,
                                         .gather_sum = gather_sum,
                                         .add = add,
                                         .sum_of_squares = sum_of_squares,
                                         .adamw = adamw,
                                         .blocks = &blocks::CONCLAVE_ISA,
                                         .recurrent = &recurrent::CONCLAVE_ISA};

}  // namespace conclave::cpu
