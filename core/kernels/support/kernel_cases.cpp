#include "core/elements/elements.h"
#include "core/kernels/support/comparison.h"

namespace conclave {

KernelCase KernelCase::random(uint64_t seed) {
  uint64_t draws = 0;
  const auto between = [&](int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_bits(~seed, draws++) % (most - least + 1));
  };
  const auto coin = [&] { return between(0, 1) == 1; };
  const int64_t multiple = coin() ? 8 : 1;
  const auto size = [&](int64_t most) {
    return round_up(between(0, 7) == 0 ? 1 : between(2, most), multiple);
  };
  KernelCase sizes{.seed = seed,
                   .sequences = between(1, 3),
                   .length = size(80),
                   .width = size(300),
                   .kv_heads = between(1, 3),
                   .head_dim = size(48) + 2 * multiple,
                   .experts = between(1, 40),
                   .expert_width = size(300),
                   .vocabulary = size(700) + 1,
                   .activation = static_cast<Activation>(between(0, 5)),
                   .router = {.use_noisy_top_k = coin(),
                              .normalize_top_k = coin(),
                              .balance_loss = static_cast<BalanceLoss>(between(0, 2))},
                   .qk_norm = coin(),
                   .bias = coin(),
                   .dropout = coin() ? 0.3F : 0};
  sizes.heads = sizes.kv_heads * between(1, 3);
  sizes.top_k = between(1, std::min<int64_t>(sizes.experts, 5));
  sizes.rope = sizes.head_dim % 2 == 0 && between(0, 3) > 0;
  sizes.exact_gradients = seed % 3 == 0;
  if (seed % 2 == 0) sizes.rope_dim = round_up(between(1, sizes.head_dim), 2);
  if (seed % 4 == 1) sizes.value_dim = size(60);
  if (seed % 5 < 2) sizes.window = between(1, sizes.length);
  sizes.sinks = seed % 7 < 3;
  sizes.expert_bias = coin();
  sizes.has_documents = seed % 3 == 1;
  // ReLU's slope would differ wherever a sum of two rounded terms is close to zero.
  if (seed % 4 < 2 && sizes.activation != Activation::relu) sizes.lora_rank = size(20);
  if (seed % 4 == 2) sizes.logit_cap = 1.5F;
  sizes.recurrent = {.rule = coin() ? Recurrence::delta : Recurrence::mamba,
                     .heads = sizes.heads,
                     .key_heads = sizes.kv_heads,
                     .key_dim = size(40),
                     .value_dim = size(40),
                     .taps = between(2, 5)};
  RouterConfig& router = sizes.router;
  router.scoring = static_cast<Scoring>(between(0, std::ssize(scoring_names) - 1));
  if (coin()) router.balance_counts = BalanceCounts::previous_step;
  if (router.balance_loss == BalanceLoss::importance_load) return sizes;
  router.selection_bias = coin();
  int64_t groups = between(1, sizes.experts);
  while (sizes.experts % groups != 0) --groups;
  router.num_groups = groups;
  router.top_groups = between(ceil_div(sizes.top_k, sizes.experts / groups), groups);
  return sizes;
}

KernelCase KernelCase::crowded() {
  return {.sequences = 20,
          .length = 128,
          .width = 136,
          .heads = 2,
          .kv_heads = 1,
          .head_dim = 32,
          .experts = 4,
          .expert_width = 72,
          .vocabulary = 131};
}

KernelCase KernelCase::fine_tuning() {
  return {.length = 200,
          .width = 136,
          .expert_width = 72,
          .vocabulary = 131,
          .window = 70,
          .sinks = true,
          .expert_bias = true,
          .lora_rank = 67,
          .has_documents = true};
}

KernelCase KernelCase::quantised(ElementType format, uint64_t seed) {
  KernelCase sizes = random(seed);
  const int64_t block = format_of(format).block;
  sizes.format = format;
  sizes.width = round_up(sizes.width, block);
  sizes.expert_width = round_up(sizes.expert_width, block);
  sizes.experts = std::min<int64_t>(sizes.experts, 6);
  sizes.top_k = std::min(sizes.top_k, sizes.experts);
  sizes.router = {};
  if (seed % 2 == 1) sizes.length = 1;
  // Rounding the decoded weights would switch ReLU's slope.
  if (!is_gated(sizes.activation)) sizes.activation = Activation::relu_squared;
  return sizes;
}

std::vector<KernelCase> KernelCase::all_quantised(ElementType format) {
  std::vector<KernelCase> cases;
  for (uint64_t seed = 1; seed <= 4; ++seed)
    cases.push_back(quantised(format, seed + 4 * static_cast<uint64_t>(format)));
  const int64_t block = format_of(format).block;
  for (const int64_t length : {1, 13}) {
    cases.push_back({.sequences = 1,
                     .length = length,
                     .width = round_up(600, block),
                     .experts = 1,
                     .top_k = 1,
                     .expert_width = round_up(280, block),
                     .vocabulary = 259,
                     .expert_bias = true,
                     .lora_rank = 3,
                     .format = format});
  }
  return cases;
}

}  // namespace conclave
