// Attention as one call of FlashAttention 2, which LibTorch contains. That takes packed documents
// and windows as they are, with no masks and no padding between documents.

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include "core/kernels/gpu/determinism.h"
#include "core/kernels/gpu/heads.h"
#include "core/kernels/gpu/kernels.h"
#include "core/kernels/support/fallback.h"
#include "core/util/text.h"

namespace conclave::gpu {
namespace {

// Indices into AttentionOutput::saved.
namespace flash {
enum Saved : std::uint8_t {
  mark,  // undefined, unlike the first tensor that the library saves
  queries,
  query_inverses,
  keys,
  key_inverses,
  starts,
  log_sum_exp,
  random_state,  // this and the next are only for dropout, but the backward call wants them
  random_offset,
};
}  // namespace flash

constexpr int64_t most_flash_sequences = 65535;  // they are a grid's second dimension

// Flash attention wants one size for all heads, so others are widened with zeros.
Tensor for_flash(const Tensor& heads, const AttentionSpec& spec) {
  const int64_t padding = flash_head_size(spec.head_dim, spec.value_dim) - heads.size(-1);
  return padding == 0 ? heads : at::constant_pad_nd(heads, {0, padding});
}

// Returns [N, H·value_dim].
Tensor from_flash(const Tensor& output, const AttentionSpec& spec) {
  return output.narrow(-1, 0, spec.value_dim).contiguous().view({-1, spec.heads * spec.value_dim});
}

// How many keys before its own a query sees. A window that hides none would only rule out faster
// kernels.
std::optional<int64_t> reach(const AttentionSpec& spec, int64_t most_keys) {
  return spec.window > 0 && spec.window < most_keys ? std::optional(spec.window - 1) : std::nullopt;
}

warp::SinkArgs sink_arguments(const Tensor& output, const Tensor& log_sum_exp,
                              const AttentionSpec& spec) {
  return {output.size(0),
          spec.heads,
          spec.value_dim,
          pointer<float>(spec.sinks.value),
          pointer<float>(log_sum_exp),
          array(output)};
}

class FlashAttention final : public AttentionKernel {
 public:
  FlashAttention(SharedRunner runner, std::shared_ptr<const AttentionKernel> library)
      : runner_(std::move(runner)), library_(std::move(library)) {}

  AttentionOutput forward(const Tensor& qkv, const AttentionSpec& spec) const override {
    AttentionOutput attended;
    if (is_preferred(qkv, spec) && succeeds([&] { attended = run_forward(qkv, spec); }))
      return attended;
    return library_->forward(qkv, spec);
  }

  Tensor backward(const Tensor& d_output, const Tensor& qkv, const AttentionOutput& attended,
                  const AttentionSpec& spec) const override {
    if (attended.saved[flash::mark].defined())
      return library_->backward(d_output, qkv, attended, spec);
    Tensor d_qkv;
    if (succeeds([&] { d_qkv = run_backward(d_output, qkv, attended, spec); })) return d_qkv;
    return library_->backward(d_output, qkv, library_->forward(qkv, spec), spec);
  }

  void append(const Tensor& qkv, const AttentionSpec& spec,
              const KeyValueCache& cache) const override {
    append_to_pages(*runner_, qkv, spec, cache);
  }

  Tensor attend(const Tensor& qkv, const AttentionSpec& spec,
                const KeyValueCache& cache) const override {
    return attend_to_pages(*runner_, qkv, spec, cache);
  }

  std::string choose_back_end(const Tensor& qkv, const AttentionSpec& spec) const override {
    AttentionSpec frozen = spec;
    for (Weight* own : {&frozen.query_norm, &frozen.key_norm, &frozen.sinks}) own->grad.reset();
    const auto both_passes = [&] {
      const AttentionOutput attended = run_forward(qkv, frozen);
      std::ignore = run_backward(attended.output, qkv, attended, frozen);
    };
    return is_preferred(qkv, spec) && succeeds(both_passes) ? "flash"
                                                            : library_->choose_back_end(qkv, spec);
  }

 private:
  static bool can_take(const Tensor& qkv, const AttentionSpec& spec) {
    const int64_t sequences =
        spec.documents ? std::ssize(spec.documents->lengths) : qkv.size(0) / spec.length;
    return qkv.scalar_type() == at::kBFloat16 && suits_flash(spec.head_dim, spec.value_dim) &&
           sequences <= most_flash_sequences;
  }

  // Plain sequences of a fixed length go to the library, which may have cuDNN for them.
  static bool is_preferred(const Tensor& qkv, const AttentionSpec& spec) {
    return can_take(qkv, spec) && (spec.documents || spec.lengths_vary || spec.sinks.defined() ||
                                   reach(spec, spec.length));
  }

  // After one failure, nothing is attempted again.
  bool succeeds(const std::function<void()>& attempt) const {
    if (has_failed_) return false;
    try {
      attempt();
    } catch (const std::exception&) {
      const std::string reason = reason_for_fallback();
      has_failed_ = true;
      warn_of_fallback(FallbackCause::failed,
                       concat("packed flash attention failed (", reason,
                              "), so padded calls and masks take its place, which is slower"));
    }
    return !has_failed_;
  }

  // Returns the new log-sum-exp.
  [[nodiscard]] Tensor add_sinks(const Tensor& output, const Tensor& log_sum_exp,
                                 const AttentionSpec& spec) const {
    if (!spec.sinks.defined()) return log_sum_exp;
    const Tensor before = log_sum_exp.contiguous();
    Tensor raised = before.new_empty(before.sizes());
    runner_->run(warp::AddSinks{sink_arguments(output, before, spec), pointer<float>(raised)},
                 output.size(0));
    return raised;
  }

  [[nodiscard]] AttentionOutput run_forward(const Tensor& qkv, const AttentionSpec& spec) const {
    const Heads heads(*runner_, qkv, spec);
    const Heads::Prepared asking = heads.queries();
    const Heads::Prepared asked = heads.keys();
    const Tensor starts =
        spec.documents ? spec.documents->starts
                       : at::arange(0, qkv.size(0) + 1, spec.length, qkv.options().dtype(at::kInt));
    const auto [wide, log_sum_exp, random_state, random_offset, unused] =
        at::_flash_attention_forward(
            for_flash(asking.heads, spec), for_flash(asked.heads, spec),
            for_flash(heads.values(), spec), starts, starts, spec.length, spec.length,
            /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, spec.scale,
            reach(spec, spec.length));
    const Tensor output = from_flash(wide, spec);
    return {output,
            {Tensor(), asking.heads, asking.inverses, asked.heads, asked.inverses, starts,
             add_sinks(output, log_sum_exp, spec), random_state, random_offset}};
  }

  // No gradient is added to until the library's call has succeeded.
  [[nodiscard]] Tensor run_backward(const Tensor& d_output, const Tensor& qkv,
                                    const AttentionOutput& attended,
                                    const AttentionSpec& spec) const {
    const std::vector<Tensor>& saved = attended.saved;
    const Heads heads(*runner_, qkv, spec);
    const auto as_heads = [&](const Tensor& x) {
      return for_flash(x.unflatten(1, {spec.heads, -1}), spec);
    };
    const Determinism determinism(spec.repeatable);
    const auto [d_queries, d_keys, d_values] = at::_flash_attention_backward(
        as_heads(d_output), for_flash(saved[flash::queries], spec),
        for_flash(saved[flash::keys], spec), for_flash(heads.values(), spec),
        as_heads(attended.output), saved[flash::log_sum_exp], saved[flash::starts],
        saved[flash::starts], spec.length, spec.length, /*dropout_p=*/0, /*is_causal=*/true,
        saved[flash::random_state], saved[flash::random_offset], spec.scale,
        reach(spec, spec.length));
    if (spec.sinks.is_trained()) {
      const Tensor terms = allocate(qkv, {qkv.size(0), spec.heads}, at::kFloat);
      runner_->run(
          warp::SinkGradient{sink_arguments(attended.output, saved[flash::log_sum_exp], spec),
                             array(d_output), pointer<float>(terms)},
          qkv.size(0));
      add_to_gradient(*runner_, terms.sum(0), spec.sinks.grad);
    }
    return heads.backward({d_queries.narrow(2, 0, spec.head_dim), saved[flash::query_inverses]},
                          {d_keys.narrow(2, 0, spec.head_dim), saved[flash::key_inverses]},
                          d_values.narrow(2, 0, spec.value_dim));
  }

  SharedRunner runner_;
  std::shared_ptr<const AttentionKernel> library_;
  mutable bool has_failed_ = false;
};

}  // namespace

std::shared_ptr<const AttentionKernel> make_flash_attention(
    SharedRunner runner, std::shared_ptr<const AttentionKernel> library) {
  return std::make_shared<FlashAttention>(std::move(runner), std::move(library));
}

}  // namespace conclave::gpu
