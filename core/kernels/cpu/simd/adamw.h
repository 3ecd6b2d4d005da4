#pragma once

#include "core/kernels/cpu/routines.h"
#include "core/kernels/cpu/simd/exact.h"

namespace conclave::cpu {
namespace {

// Stores the lower half of each word. Unlike a conversion to bf16, it keeps subnormal values.
CONCLAVE_PORTABLE void store_halves(void* row, int64_t offset, Bits words, int64_t count) {
  write(static_cast<uint16_t*>(row) + offset, __builtin_convertvector(words, Halves), 2 * count);
}

// `weight_type` and `moment_type` are constants wherever this is inlined.
CONCLAVE_PORTABLE void update_vector(const AdamWArgs& args, Type weight_type, Type moment_type,
                                     int64_t at, int64_t count) {
  const bool is_split = weight_type == Type::bf16;
  const float kept = 1 - args.step.lr * args.spec.weight_decay;
  const float step_size = args.step.lr * args.step.first_correction;
  const Bits marked = bits_of(load(args.second_moment, moment_type, at, count));
  Bits master = bits_of(load(args.value, weight_type, at, count));
  if (is_split)
    master = join_weight(master, widen(read<Halves>(args.low_bits + at, 2 * count)), marked);

  const Vec grad = take(args.grad.data, args.grad.type, at, count) * args.grad_scale;
  const Vec mean = load(args.first_moment, moment_type, at, count) * args.spec.beta1 +
                   grad * args.spec.one_minus_beta1;
  const Vec square =
      floats_of(marked & ~sign_bit) * args.spec.beta2 + grad * grad * args.spec.one_minus_beta2;
  const Vec weight =
      floats_of(master) * kept -
      step_size * mean / (sqrt(square) * args.step.second_correction + args.spec.eps);

  Bits mark{};
  if (is_split) {
    const SplitWeight<Bits> split = split_weight(bits_of(weight));
    store_halves(args.value, at, split.rounded >> 16, count);
    store_halves(args.low_bits, at, split.low, count);
    mark = split.mark;
  } else {
    store(args.value, Type::fp32, at, weight, count);
  }
  const Bits second = (bits_of(square) & ~sign_bit) | mark;
  if (moment_type == Type::fp32) {
    store(args.first_moment, Type::fp32, at, mean, count);
    store(args.second_moment, Type::fp32, at, floats_of(second), count);
    return;
  }
  const Bits indices = __builtin_bit_cast(Bits, lane_numbers()) +
                       (args.site.first_index + static_cast<uint32_t>(at));
  const Bits noise = rounding_noise(args.site.key + args.step.rounding_key, indices);
  store_halves(args.first_moment, at, round_stochastically(bits_of(mean), noise) >> 16, count);
  store_halves(args.second_moment, at, round_stochastically(second, noise >> 16) >> 16, count);
}

[[gnu::flatten]] inline void adamw(const AdamWArgs& shared, Range range) {
  const AdamWArgs args = shared;  // a copy, which the stores cannot alias
  const auto run = [&](Type weight_type, Type moment_type) {
    for_each_vector(range.size(), [&](int64_t offset, int64_t count) {
      update_vector(args, weight_type, moment_type, range.begin + offset, count);
    });
  };
  if (args.moment_type == Type::fp32) {
    args.low_bits ? run(Type::bf16, Type::fp32) : run(Type::fp32, Type::fp32);
  } else {
    args.low_bits ? run(Type::bf16, Type::bf16) : run(Type::fp32, Type::bf16);
  }
}

}  // namespace
}  // namespace conclave::cpu
