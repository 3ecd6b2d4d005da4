#include "core/kernels/warp/router_kernel.h"

#include <numeric>

namespace conclave::warp {
namespace {

class Router final : public RouterKernel {
 public:
  Router(std::function<void(const RouterStage&, int64_t)> run, int64_t tokens_per_warp)
      : run_(std::move(run)), tokens_per_warp_(tokens_per_warp) {}

  Routing forward(const Tensor& logits, const RouterSpec& spec) const override {
    Routing routing = allocate_routing(logits, spec);
    const Tensor statistics = choose(logits, routing, spec, tokens_per_warp_);
    // On the CPU, the order within `sum` would depend on the number of threads.
    find_losses(logits, routing, spec,
                logits.is_cpu() ? statistics.cumsum(0)[-1] : statistics.sum(0));
    return routing;
  }

  Routing forward_share(const Tensor& logits, const RouterSpec& spec,
                        const RouterShare& share) const override {
    Routing routing = allocate_routing(logits, spec);
    // No warp has tokens of two blocks.
    const Tensor statistics =
        choose(logits, routing, spec, std::gcd(tokens_per_warp_, share.token_block));
    const Tensor own = in_units(statistics, loss_unit).sum(0);
    const Tensor shares = share.gather ? share.gather(own) : Tensor();
    find_losses(logits, routing, spec, (share.gather ? shares.sum(0) : own).to(at::kFloat));
    if (!share.gather) return routing;
    routing.counts.copy_(own[chosen]);
    if (spec.capacity_factor > 0)
      routing.counts_before =
          shares.select(1, chosen).slice(0, 0, share.index).sum(0, false, at::kLong);
    if (share.index > 0) routing.losses.zero_();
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

  static Routing allocate_routing(const Tensor& logits, const RouterSpec& spec) {
    const int64_t tokens = logits.size(0);
    return {.experts = allocate(logits, {tokens, spec.top_k}, at::kInt),
            .gates = logits.new_empty({tokens, spec.top_k}),
            .counts = allocate(logits, {spec.num_experts}, at::kLong),
            .losses = logits.new_empty({3}),
            .saved = {spec.use_noisy_top_k ? logits.new_empty({tokens, spec.num_experts}) : logits,
                      logits.new_empty({tokens, spec.num_experts}),
                      allocate(logits, {tokens, sizeof(TokenSummary)}, at::kByte),
                      logits.new_empty({statistic_rows, spec.num_experts})}};
  }

  // Fills in the experts and the gates, and returns each warp's statistics.
  [[nodiscard]] Tensor choose(const Tensor& logits, const Routing& routing, const RouterSpec& spec,
                              int64_t tokens_per_warp) const {
    RouterArgs args = arguments(logits, routing, spec);
    args.tokens_per_warp = tokens_per_warp;
    const int64_t warps = ceil_div(args.tokens, tokens_per_warp);
    Tensor statistics = logits.new_empty({warps, statistic_rows, spec.num_experts});
    const Tensor keys = spec.is_steered()
                            ? logits.new_empty({warps, spec.num_experts + spec.num_groups})
                            : Tensor();
    if (warps > 0)
      run_(RouterForward{args, pointer<float>(statistics), pointer<float>(keys)}, warps);
    return statistics;
  }

  void find_losses(const Tensor& logits, const Routing& routing, const RouterSpec& spec,
                   const Tensor& totals) const {
    run_(RouterLosses{arguments(logits, routing, spec), pointer<float>(totals),
                      pointer<float>(routing.saved[derivatives]), pointer<int64_t>(routing.counts),
                      pointer<float>(routing.losses)},
         1);
  }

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
