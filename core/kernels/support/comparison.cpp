#include "core/kernels/support/comparison.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <array>
#include <map>

#include "core/elements/elements.h"
#include "core/kernels/reference/formulas.h"
#include "core/kernels/support/fallback.h"

namespace conclave {
namespace {

using Outputs = std::map<std::string, Tensor>;

// One side of a comparison. Both sides draw the same inputs, rounded to the type under test.
class Trial {
 public:
  Trial(const Kernels& kernels, at::Device device, at::ScalarType type, at::ScalarType rounding,
        const KernelCase& sizes)
      : kernels_(kernels),
        device_(device),
        type_(type),
        rounding_(rounding),
        sizes_(sizes),
        tokens_(sizes.sequences * sizes.length),
        step_key_(indices({1}, INT32_MAX).to(at::kLong)) {}

  Outputs linear() {
    const Tensor x = values({tokens_, sizes_.width});
    const Weight plain = matrix({sizes_.expert_width, sizes_.width});
    const Weight weight = held(plain);
    const Weight bias = sizes_.bias ? vector(sizes_.expert_width) : Weight{};
    const Tensor y = kernels_.linear->forward(x, weight, bias);
    Tensor d_x;
    kernels_.linear->backward(values(y.sizes()), x, weight, bias, d_x);
    const Tensor wide = values({tokens_, sizes_.expert_width + 8});
    kernels_.linear->add_product(x, plain.value.t(), wide.slice(1, 8));
    return {{"y", y},
            {"d_x", d_x},
            {"d_weight", weight.grad},
            {"d_bias", bias.grad},
            {"added to a slice", wide}};
  }

  // fp32 weights, and a gradient that is added to.
  Outputs router_projection() {
    const Tensor x = values({tokens_, sizes_.width});
    const Weight weight{floats({sizes_.experts, sizes_.width}),
                        gradient({sizes_.experts, sizes_.width})};
    const Tensor y = kernels_.linear->forward(x, weight, {});
    Tensor d_x = values(x.sizes());
    kernels_.linear->backward(floats(y.sizes()), x, weight, {}, d_x);
    return {{"exact y", y}, {"d_x", d_x}, {"d_weight", weight.grad}};
  }

  Outputs norm() {
    const std::array shape{tokens_, sizes_.width};
    const Weight gamma = vector(sizes_.width);
    const ResidualStream stream{sizes_.bias ? floats(shape) : Tensor(),
                                values(shape),
                                {sizes_.dropout, site(), sizes_.qk_norm ? 0.7F : 1}};
    const NormOutput normed = kernels_.norm->forward(stream, gamma.value, eps);
    const Tensor d_residual = floats(shape);
    const Tensor d_branch = kernels_.norm->backward(values(shape), normed, gamma, eps, d_residual);
    return {{"exact sum", normed.residual},
            {"output", normed.output},
            {"d_branch", d_branch},
            {"d_residual", d_residual},
            {"d_gamma", gamma.grad}};
  }

  Outputs attention() {
    AttentionSpec spec{
        sizes_.length, sizes_.heads, sizes_.kv_heads, sizes_.head_dim, {}, {}, {}, eps};
    spec.value_dim = sizes_.value_dim;
    spec.window = sizes_.window;
    if (sizes_.bias) spec.scale *= 0.8;
    if (sizes_.sinks) spec.sinks = vector(sizes_.heads);
    if (sizes_.rope) spec.rope = floats({sizes_.length + 1, sizes_.rope_dim}).mul_(0.5);
    if (sizes_.qk_norm) {
      spec.query_norm = vector(sizes_.head_dim);
      spec.key_norm = vector(sizes_.head_dim);
    }
    const std::optional<DocumentLayout> documents = draw_documents();
    if (documents) spec.documents = &*documents;
    const Tensor qkv = values({tokens_, spec.qkv_width()});
    const AttentionOutput attended = kernels_.attention->forward(qkv, spec);
    const Tensor d_qkv =
        kernels_.attention->backward(values(attended.output.sizes()), qkv, attended, spec);
    return {{"output", attended.output},
            {"d_qkv", d_qkv},
            {"d_sinks", spec.sinks.grad},
            {"d_query_norm", spec.query_norm.grad},
            {"d_key_norm", spec.key_norm.grad}};
  }

  Outputs gate() {
    const std::array shape{tokens_, sizes_.width};
    const Tensor x = values(shape);
    const Tensor logits = values(shape, 3);
    const Tensor d_x = values(shape);
    return {{"y", kernels_.gate->forward(x, logits)},
            {"d_logits", kernels_.gate->backward(d_x, x, logits)},
            {"d_x", d_x}};
  }

  Outputs recurrent() {
    RecurrentCall call = recurrent_call();
    const std::optional<DocumentLayout> documents = draw_documents();
    if (documents) call.documents = &*documents;
    const Tensor projected = values({tokens_, call.shape.projected_width()});
    const RecurrentOutput result = kernels_.recurrent->forward(projected, call);
    const Tensor d_projected =
        kernels_.recurrent->backward(values(result.output.sizes()), projected, result, call);
    return {{"output", result.output},
            {"d_projected", d_projected},
            {"d_conv", call.conv.grad},
            {"d_conv_bias", call.conv_bias.grad},
            {"summed d_log_rate", call.log_rate.grad},
            {"summed d_decay_bias", call.decay_bias.grad},
            {"summed d_skip", call.skip.grad},
            {"d_norm", call.norm.grad}};
  }

  // A prompt, one token, and then two.
  Outputs recurrent_state() {
    RecurrentCall call = recurrent_call();
    const RecurrentState state = blank_state(call.shape, at::device(device_).dtype(type_));
    std::vector<Tensor> outputs;
    for (const int64_t length : {sizes_.length, int64_t{1}, int64_t{2}}) {
      call.length = length;
      outputs.push_back(
          kernels_.recurrent->extend(values({length, call.shape.projected_width()}), call, state));
    }
    return {{"outputs", at::cat(outputs)}, {"history", state.history}, {"memory", state.memory}};
  }

  Outputs router() {
    RouterSpec spec{sizes_.router, site(), 30, 5};
    spec.num_experts = sizes_.experts;
    spec.top_k = sizes_.top_k;
    const bool has_shares = spec.balance_counts == BalanceCounts::previous_step;
    const Tensor bias = spec.selection_bias ? floats({sizes_.experts}).mul_(0.1) : Tensor();
    const Tensor shares = has_shares ? floats({sizes_.experts}).softmax(0) : Tensor();
    spec.bias = pointer<float>(bias);
    spec.load_shares = pointer<float>(shares);
    const Tensor logits = floats({tokens_, sizes_.experts * (spec.use_noisy_top_k ? 2 : 1)});
    const Routing routing = kernels_.router->forward(logits, spec);
    const Tensor totals = floats({3 + sizes_.experts}).to(at::kDouble);
    kernels_.router->add_to_totals(routing, totals.slice(0, 0, 3), totals.slice(0, 3));
    return {{"exact experts", routing.experts},
            {"exact total losses", totals.slice(0, 0, 3)},
            {"exact total counts", totals.slice(0, 3)},
            {"exact gates", routing.gates},
            {"exact counts", routing.counts},
            {"exact losses", routing.losses},
            {"exact d_logits",
             kernels_.router->backward(floats(routing.gates.sizes()), logits, routing, spec)}};
  }

  // Some choices are of another rank's experts, and every third expert gets no rows.
  Outputs experts() {
    const Tensor chosen = indices({tokens_, sizes_.top_k}, sizes_.experts);
    chosen.masked_fill_(chosen.remainder(3).eq(1), -1);
    chosen[0][0].zero_();
    const ExpertBatch batch{values({tokens_, sizes_.width}), chosen, floats(chosen.sizes()),
                            chosen.ge(0).sum().item<int64_t>()};
    const int64_t halves = is_gated(sizes_.activation) ? 2 : 1;
    ExpertWeights weights{matrix({sizes_.experts, halves * sizes_.expert_width, sizes_.width}),
                          matrix({sizes_.experts, sizes_.width, sizes_.expert_width}),
                          sizes_.activation};
    if (sizes_.expert_bias) {
      weights.up_bias = matrix({sizes_.experts, halves * sizes_.expert_width});
      weights.down_bias = matrix({sizes_.experts, sizes_.width});
      // Some columns go far past the clamps. Near them, rounding would switch a slope on or off.
      if (sizes_.activation == Activation::clamped_swiglu) {
        weights.up_bias.value.slice(1, 0, {}, 5).fill_(16);
        weights.up_bias.value.slice(1, 1, {}, 7).fill_(-16);
      }
      // ReLU has such a step at zero, where a sum that is rounded before its bias would differ.
      if (sizes_.activation == Activation::relu) weights.up_bias.value.sign_().mul_(8);
    }
    if (sizes_.lora_rank > 0) {
      const auto adapter_for = [&](Weight& frozen) {
        frozen.grad.reset();
        return Adapter{matrix({sizes_.experts, sizes_.lora_rank, frozen.value.size(2)}),
                       matrix({sizes_.experts, frozen.value.size(1), sizes_.lora_rank}), 0.5};
      };
      weights.up_adapter = adapter_for(weights.up);
      weights.down_adapter = adapter_for(weights.down);
    }
    weights.up = held(weights.up);
    weights.down = held(weights.down);
    const ExpertOutput output = kernels_.experts->forward(batch, weights);
    ExpertBatch again = batch;
    again.wants_output = false;
    const bool recomputes = sizes_.seed % 5 == 1;
    const ExpertGradients gradients = kernels_.experts->backward(
        values(output.rows.sizes()), batch,
        recomputes ? kernels_.experts->forward(again, weights).saved : output.saved, weights,
        nullptr);
    return {{"output", output.rows},
            {"d_rows", gradients.rows},
            {"d_gates", gradients.gates},
            {"d_up", weights.up.grad},
            {"d_down", weights.down.grad},
            {"d_up_bias", weights.up_bias.grad},
            {"d_down_bias", weights.down_bias.grad},
            {"d_up_a", weights.up_adapter.a.grad},
            {"d_up_b", weights.up_adapter.b.grad},
            {"d_down_a", weights.down_adapter.a.grad},
            {"d_down_b", weights.down_adapter.b.grad}};
  }

  Outputs rows() {
    const Tensor source = values({tokens_, sizes_.width});
    const Tensor slots = indices({tokens_ + 3, sizes_.top_k}, tokens_ + 1).sub_(1);
    const Tensor target = gradient({sizes_.experts, sizes_.width});
    kernels_.rows->scatter_add(source, indices({tokens_}, sizes_.experts), target);
    const Tensor chosen = indices({tokens_, sizes_.top_k}, sizes_.experts + 1).sub_(1);
    const Tensor gates = floats(chosen.sizes());
    const int64_t destinations = sizes_.heads;
    const ExpertTable table{indices({sizes_.experts}, destinations + 1).sub_(1),
                            floats({sizes_.experts}).argsort().to(at::kInt)};
    const Tensor counts = chosen.new_empty({2, destinations, 2});
    const SendPlan plan = kernels_.rows->plan_send(chosen, gates, table, counts[0]);
    std::ignore = kernels_.rows->plan_send(chosen, {}, table, counts[1]);
    const auto sent = [rows = counts[0].sum(0)[0].item<int64_t>()](const Tensor& all) {
      return rows > 0 ? all.narrow(0, 0, rows) : Tensor();
    };
    const Weight table_rows = held({source});
    return {{"decoded", table_rows.format ? kernels_.rows->gather_decoded(
                                                table_rows, indices({5}, tokens_), type_)
                                          : Tensor()},
            {"gathered", kernels_.rows->gather_sum(source, slots)},
            {"exact scattered", target},
            {"exact counts", counts},
            {"exact tokens", sent(plan.tokens)},
            {"exact experts", sent(plan.experts)},
            {"exact gates", sent(plan.gates)},
            {"exact slots", plan.slots},
            {"exact sorted choices", kernels_.rows->sort_choices(chosen, table.numbers)}};
  }

  Outputs head() {
    const Tensor x = values({tokens_, sizes_.width});
    const Weight weight = held(matrix({sizes_.vocabulary, sizes_.width}));
    const Tensor targets = indices({tokens_}, sizes_.vocabulary);
    const HeadResult result = kernels_.head->run(
        x, weight, targets, allocate(x, {}, at::kFloat).fill_(3), sizes_.logit_cap);
    return {{"losses", result.losses},
            {"losses alone", kernels_.head->run(x, weight, targets, {}, sizes_.logit_cap).losses},
            {"d_x", result.d_x},
            {"d_weight", weight.grad}};
  }

  Outputs adamw() {
    const int64_t size = tokens_ * sizes_.width + 1;
    const bool has_bf16_moments = rounding_ == at::kBFloat16 && sizes_.seed % 2 == 1;
    const at::ScalarType moment_type = has_bf16_moments ? at::kBFloat16 : at::kFloat;
    const Tensor master = floats({size});
    const AdamWShard shard{allocate(master, {size}, type_),
                           gradient({size}),
                           type_ == at::kBFloat16 ? allocate(master, {size}, at::kShort) : Tensor(),
                           floats({size}).to(moment_type),
                           floats({size}).square_().to(moment_type),
                           {.key = 7, .first_index = UINT32_MAX - 99}};
    reference::set_master(shard, master);
    const Tensor squares = kernels_.adamw->squared_norm(shard.grad).sum();
    kernels_.adamw->update(shard,
                           {0.9F, 0.95F, 0.1F, 0.05F, 1e-3F, 0.1F, sizes_.bias ? 2.0F : 0.0F},
                           at::tensor({0.1F, 1.5F, 2.5F, 3.5F}, at::kFloat).to(device_),
                           squares.sqrt().to(at::kFloat));
    return {
        {"exact squared norm", squares},
        {"value", shard.value},
        {"exact grad", shard.grad},
        {"exact master", reference::master_of(shard)},
        {has_bf16_moments ? "first moment" : "exact first moment", shard.first_moment},
        {has_bf16_moments ? "second moment" : "exact second moment", shard.second_moment.abs()}};
  }

  // Each pass has inputs of its own, so that one's rounding does not reach the next.
  Outputs muon() {
    const int64_t size = tokens_ * sizes_.width + 1;
    const bool has_bf16_momentum = rounding_ == at::kBFloat16 && sizes_.seed % 2 == 1;
    const Tensor master = floats({size});
    MuonShard shard{allocate(master, {size}, type_),
                    gradient({size}),
                    type_ == at::kBFloat16 ? allocate(master, {size}, at::kShort) : Tensor(),
                    floats({size}).to(has_bf16_momentum ? at::kBFloat16 : at::kFloat),
                    allocate(master, {size}, at::kBFloat16),
                    {.key = 7, .first_index = UINT32_MAX - 99}};
    reference::set_master(shard, master);
    const Tensor step = at::tensor({0.1F, 1.5F, 2.5F, 3.5F}, at::kFloat).to(device_);
    const Tensor norm = allocate(master, {}, at::kFloat).fill_(3);
    kernels_.muon->advance(shard, sizes_.bias ? 2.0F : 0.0F, step, norm);
    const Tensor direction = std::exchange(shard.direction, floats({size}).to(at::kBFloat16));
    kernels_.muon->apply(shard, 0.1F, step, norm);
    const int64_t side = 16 + sizes_.width % 16;
    const Tensor stacks = floats({2, 4 * side, 2 * side}).to(at::kBFloat16);
    kernels_.muon->orthogonalise(
        {stacks.narrow(1, 0, side), stacks[1].slice(0, side).view({1, -1, side})});
    return {{"bf16 direction", direction},
            {"exact grad", shard.grad},
            {has_bf16_momentum ? "momentum" : "exact momentum", shard.momentum},
            {"exact master", reference::master_of(shard)},
            {"bf16 wide", stacks.narrow(1, 0, side)},
            {"bf16 tall", stacks[1].slice(0, side)}};
  }

 private:
  static constexpr float eps = 1e-2F;  // large enough to matter

  template <class Element, class Draw>
  Tensor fill(at::IntArrayRef shape, Draw draw) {
    const Tensor host = at::empty(shape, c10::CppTypeToScalarType<Element>::value);
    const uint64_t key = random_bits(sizes_.seed, draws_++);
    auto* out = pointer<Element>(host);
    for (int64_t i = 0; i < host.numel(); ++i) out[i] = draw(key, i);
    return host.to(device_);
  }

  Tensor floats(at::IntArrayRef shape) {
    return fill<float>(shape, [](uint64_t key, int64_t i) { return random_normal(key, i); });
  }

  Tensor indices(at::IntArrayRef shape, int64_t count) {
    return fill<int32_t>(shape, [&](uint64_t key, int64_t i) {
      return static_cast<int32_t>(random_bits(key, i) % count);
    });
  }

  Tensor values(at::IntArrayRef shape, double scale = 1) {
    return floats(shape).mul_(scale).to(rounding_).to(type_);
  }

  // It starts out filled, to show that kernels add to it.
  Tensor gradient(at::IntArrayRef shape) {
    return floats(shape).to(sizes_.exact_gradients ? at::kDouble : at::kFloat);
  }

  Weight matrix(at::IntArrayRef shape) {
    return {values(shape, 1 / std::sqrt(static_cast<double>(shape.back()))), gradient(shape)};
  }

  Weight vector(int64_t size) { return {floats({size}).mul_(0.2).add_(1), gradient({size})}; }

  [[nodiscard]] Weight held(const Weight& matrix) const {
    if (!sizes_.format || matrix.columns() % format_of(*sizes_.format).block != 0) return matrix;
    return reference::quantised(matrix.value, *sizes_.format);
  }

  [[nodiscard]] std::optional<DocumentLayout> draw_documents() const {
    if (!sizes_.has_documents) return {};
    std::vector<int64_t> lengths;
    for (int64_t left = tokens_; left > 0; left -= lengths.back()) {
      const auto drawn = static_cast<int64_t>(random_bits(sizes_.seed, left) % sizes_.length);
      lengths.push_back(std::min(left, 1 + drawn));
    }
    return DocumentLayout(lengths, [&](const std::vector<int32_t>& all) {
      return at::tensor(all, at::kInt).to(device_);
    });
  }

  // Some heads forget within a few tokens, and some remember for many chunks. With adapters, all
  // these weights are frozen.
  RecurrentCall recurrent_call() {
    const RecurrentShape& shape = sizes_.recurrent;
    const auto around = [&](float mean, float deviation, at::IntArrayRef sizes) {
      return Weight{floats(sizes).mul_(deviation).add_(mean),
                    sizes_.lora_rank > 0 ? Tensor() : gradient(sizes)};
    };
    return {.shape = shape,
            .length = sizes_.length,
            .conv = around(0, 0.6F, {shape.channels(), shape.taps}),
            .conv_bias = sizes_.bias ? around(0, 0.3F, {shape.channels()}) : Weight{},
            .log_rate = around(-1.5F, 1.5F, {shape.heads}),
            .decay_bias = around(-1, 1, {shape.heads}),
            .skip = shape.is_delta() ? Weight{} : around(1, 0.2F, {shape.heads}),
            .norm = around(1, 0.2F, {shape.is_delta() ? shape.value_dim : shape.value_width()}),
            .eps = 0.1F};  // a norm of almost nothing would magnify every rounding
  }

  [[nodiscard]] RandomSite site() const {
    return {pointer<int64_t>(step_key_), 5, int64_t{3} << 32};
  }

  const Kernels& kernels_;
  at::Device device_;
  at::ScalarType type_;
  at::ScalarType rounding_;
  KernelCase sizes_;
  int64_t tokens_;
  uint64_t draws_ = 0;
  Tensor step_key_;
};

// An output whose name starts with "exact" is held to fp32's tolerance in bf16 too. One that starts
// with "bf16" has that type whatever the compute type. One that starts with "summed" is a few sums
// over all tokens, whose terms mostly cancel.
Deviation worst_of(const std::string& operation, const Outputs& actual, const Outputs& expected,
                   at::ScalarType type) {
  Deviation worst{operation, "", 0, 1};
  for (const auto& [name, reference] : expected) {
    if (!reference.defined()) continue;
    const Tensor wanted = reference.to(at::kDouble);
    const Tensor difference =
        actual.at(name).cpu().to(at::kDouble).sub(wanted).abs().nan_to_num(1e30);
    // Inputs are of size 1, so an output far below that is what is left of a cancellation.
    const double size = std::max(wanted.abs().max().item<double>(), 0.1);
    const bool is_fp32 = type == at::kFloat ? !name.starts_with("bf16") : name.starts_with("exact");
    const Deviation found{operation, name, difference.max().item<double>() / size,
                          (is_fp32 ? 2e-5 : 3e-2) * (name.starts_with("summed") ? 4 : 1)};
    if (found.error / found.tolerance >= worst.error / worst.tolerance) worst = found;
  }
  return worst;
}

}  // namespace

std::vector<Deviation> compare_with_reference(const Kernels& kernels, at::Device device,
                                              at::ScalarType type, const KernelCase& sizes,
                                              const std::vector<std::string>& operations) {
  const Kernels reference = reference_kernels();
  KernelCase plain = sizes;
  plain.exact_gradients = false;
  std::vector<Deviation> deviations;
  // Each operation starts its own draws, so that one that throws leaves the others' inputs alone.
  const auto compare = [&](const char* name, Outputs (Trial::*operation)()) {
    if (!operations.empty() && std::ranges::count(operations, name) == 0) return;
    const Outputs expected = (Trial(reference, at::kCPU, at::kFloat, type, plain).*operation)();
    try {
      deviations.push_back(
          worst_of(name, (Trial(kernels, device, type, type, sizes).*operation)(), expected, type));
    } catch (const std::exception& error) {
      deviations.push_back({name, "", INFINITY, 1, first_line(error)});
    }
  };
  compare("linear", &Trial::linear);
  compare("router projection", &Trial::router_projection);
  compare("norm", &Trial::norm);
  compare("attention", &Trial::attention);
  compare("gate", &Trial::gate);
  compare("recurrent", &Trial::recurrent);
  compare("recurrent state", &Trial::recurrent_state);
  compare("router", &Trial::router);
  compare("experts", &Trial::experts);
  compare("rows", &Trial::rows);
  compare("head", &Trial::head);
  compare("adamw", &Trial::adamw);
  compare("muon", &Trial::muon);
  return deviations;
}

}  // namespace conclave
