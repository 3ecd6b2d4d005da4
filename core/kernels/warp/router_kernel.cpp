#include "core/kernels/warp/router_kernel.h"

namespace conclave::warp {
namespace {

class Router final : public RouterKernel {
 public:
  Router(std::function<void(const RouterStage&, int64_t)> run, int64_t tokens_per_warp)
      : run_(std::move(run)), tokens_per_warp_(tokens_per_warp) {}

  Routing forward(const Tensor& logits, const RouterSpec& spec) const override {
    const int64_t tokens = logits.size(0);
    Routing routing{
        .experts = allocate(logits, {tokens, spec.top_k}, at::kInt),
        .gates = logits.new_empty({tokens, spec.top_k}),
        .counts = allocate(logits, {spec.num_experts}, at::kLong),
        .losses = logits.new_empty({3}),
        .saved = {spec.use_noisy_top_k ? logits.new_empty({tokens, spec.num_experts}) : logits,
                  logits.new_empty({tokens, spec.num_experts}),
                  allocate(logits, {tokens, sizeof(TokenSummary)}, at::kByte),
                  logits.new_empty({statistic_rows, spec.num_experts})}};
    const RouterArgs args = arguments(logits, routing, spec);
    const int64_t warps = ceil_div(tokens, args.tokens_per_warp);
    const Tensor statistics = logits.new_empty({warps, statistic_rows, spec.num_experts});
    const Tensor keys = spec.is_steered()
                            ? logits.new_empty({warps, spec.num_experts + spec.num_groups})
                            : Tensor();
    run_(RouterForward{args, pointer<float>(statistics), pointer<float>(keys)}, warps);
    // On the CPU, the order within `sum` would depend on the number of threads.
    const Tensor totals = logits.is_cpu() ? statistics.cumsum(0)[-1] : statistics.sum(0);
    run_(RouterLosses{args, pointer<float>(totals), pointer<float>(routing.saved[derivatives]),
                      pointer<int64_t>(routing.counts), pointer<float>(routing.losses)},
         1);
    return routing;
  }

  Tensor backward(const Tensor& d_gates, const Tensor& logits, const Routing& routing,
                  const RouterSpec& spec) const override {
    const RouterArgs args = arguments(logits, routing, spec);
    Tensor d_logits = logits.new_empty(logits.sizes());
    run_(RouterBackward{args, pointer<float>(routing.saved[derivatives]), pointer<float>(d_gates),
                        pointer<float>(d_logits)},
         ceil_div(args.tokens, args.tokens_per_warp));
    return d_logits;
  }

 private:
  enum Saved : std::uint8_t { scores, probabilities, summaries, derivatives };

  [[nodiscard]] RouterArgs arguments(const Tensor& logits, const Routing& routing,
                                     const RouterSpec& spec) const {
    return {.spec = spec,
            .tokens = logits.size(0),
            .tokens_per_warp = tokens_per_warp_,
            .logits = pointer<float>(logits),
            .scores = pointer<float>(routing.saved[scores]),
            .probabilities = pointer<float>(routing.saved[probabilities]),
            .summaries = static_cast<TokenSummary*>(routing.saved[summaries].data_ptr()),
            .experts = pointer<int32_t>(routing.experts),
            .gates = pointer<float>(routing.gates)};
  }

  std::function<void(const RouterStage&, int64_t)> run_;
  int64_t tokens_per_warp_;
};

}  // namespace

std::shared_ptr<const RouterKernel> make_router(
    std::function<void(const RouterStage&, int64_t)> run, int64_t tokens_per_warp) {
  return std::make_shared<Router>(std::move(run), tokens_per_warp);
}

}  // namespace conclave::warp
