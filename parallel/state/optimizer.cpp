#include "parallel/state/optimizer.h"

#include <ATen/ops/empty.h>

#include <cstring>

#include "core/optim/lr_schedule.h"
#include "core/util/random.h"
#include "parallel/state/orthogonalise.h"

namespace conclave {
namespace {

// Calls visit(part, site) for ranges that cover the shard, where part(tensor) is that range of one
// of its tensors. State in bf16 is rounded by an element's place in its parameter, and so alike on
// any layout.
void for_each_rounding_site(const Shard& shard, const auto& visit) {
  const auto visit_range = [&](int64_t offset, int64_t size, RoundingSite site) {
    visit([&](const Tensor& all) { return all.defined() ? all.narrow(0, offset, size) : all; },
          site);
  };
  if (shard.state[0].scalar_type() == at::kFloat) return visit_range(0, shard.grad.numel(), {});
  for (const Segment& segment : shard.segments) {
    visit_range(
        segment.offset, segment.size,
        {static_cast<uint32_t>(hash_text(0, segment.name)), static_cast<uint32_t>(segment.start)});
  }
}

}  // namespace

Optimizer::Optimizer(const Config& config, const Runtime& runtime)
    : config_(config.optimizer),
      total_steps_(config.train.steps),
      rounding_key_(random_key(config.seed, RandomUse::rounding)),
      runtime_(runtime),
      step_(at::empty({sizeof(AdamWStep) / sizeof(float)},
                      at::device(runtime.device.location()).dtype(at::kFloat))) {}

// Routers and vectors are too few to matter.
at::ScalarType Optimizer::state_type(ParameterKind kind) const {
  const bool is_large = kind == ParameterKind::matrix || kind == ParameterKind::expert;
  return is_large && config_.state_precision == StatePrecision::bf16 ? at::kBFloat16 : at::kFloat;
}

void Optimizer::begin_step(int64_t step) {
  const auto t = static_cast<double>(step);
  const AdamWStep now{
      .lr = static_cast<float>(learning_rate(config_, step, total_steps_)),
      .first_correction = static_cast<float>(1 / (1 - std::pow(config_.beta1, t))),
      .second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(config_.beta2, t))),
      .rounding_key = static_cast<uint32_t>(random_bits(rounding_key_, step))};
  const Tensor host = at::empty(step_.sizes(), at::kFloat);
  std::memcpy(host.data_ptr(), &now, sizeof now);
  runtime_.device.upload(host, step_);
}

// A layer has too few dense matrices to keep many ranks busy, so those of all layers go together.
void Optimizer::update(std::span<const Shard> shards, const Tensor& norm) const {
  std::vector<const Shard*> dense;
  for (const Shard& shard : shards) {
    if (!shard.bucket.is_orthogonalised) {
      adamw(shard, norm);
    } else if (shard.bucket.kind == ParameterKind::expert || runtime_.mesh.stage->size() == 1) {
      muon({&shard}, norm);
    } else {
      dense.push_back(&shard);
    }
  }
  if (!dense.empty()) muon(dense, norm);
}

void Optimizer::adamw(const Shard& shard, const Tensor& norm) const {
  const bool decays = shard.bucket.kind != ParameterKind::vector;
  const AdamWSpec spec{.beta1 = static_cast<float>(config_.beta1),
                       .beta2 = static_cast<float>(config_.beta2),
                       .one_minus_beta1 = static_cast<float>(1 - config_.beta1),
                       .one_minus_beta2 = static_cast<float>(1 - config_.beta2),
                       .eps = static_cast<float>(config_.eps),
                       .weight_decay = decays ? static_cast<float>(config_.weight_decay) : 0,
                       .clip_norm = static_cast<float>(config_.clip_norm)};
  for_each_rounding_site(shard, [&](const auto& part, RoundingSite site) {
    runtime_.kernels.adamw->update({part(shard.value), part(shard.grad), part(shard.low_bits),
                                    part(shard.state[0]), part(shard.state[1]), site},
                                   spec, step_, norm);
  });
}

void Optimizer::muon(const std::vector<const Shard*>& shards, const Tensor& norm) const {
  const MuonKernel& kernel = *runtime_.kernels.muon;
  std::vector<Direction> directions;
  for (const Shard* shard : shards) {
    const Tensor direction = allocate(shard->grad, shard->grad.sizes(), at::kBFloat16);
    if (shard->state[0].scalar_type() != at::kFloat) direction.zero_();  // no site has the padding
    for_each_rounding_site(*shard, [&](const auto& part, RoundingSite site) {
      kernel.advance({.grad = part(shard->grad),
                      .momentum = part(shard->state[0]),
                      .direction = part(direction),
                      .site = site},
                     static_cast<float>(config_.clip_norm), step_, norm);
    });
    directions.push_back({&shard->bucket, direction});
  }
  orthogonalise(directions, runtime_);
  for (size_t i = 0; i < shards.size(); ++i) {
    kernel.apply({.value = shards[i]->value,
                  .low_bits = shards[i]->low_bits,
                  .direction = directions[i].slice},
                 static_cast<float>(config_.weight_decay), step_, norm);
  }
}

}  // namespace conclave
