#include "core/kernels/warp/kernels.h"

namespace conclave::warp {
namespace {

class Router final : public RouterKernel {
 public:
  explicit Router(std::shared_ptr<const Runner> runner) : runner_(std::move(runner)) {}

  Routing forward(const Tensor& logits, const RouterSpec& spec) const override {
    const int64_t tokens = logits.size(0);
    Routing routing{.experts = allocate(logits, {tokens, spec.top_k}, at::kInt),
                    .gates = logits.new_empty({tokens, spec.top_k}),
                    .counts = allocate(logits, {spec.experts}, at::kLong),
                    .losses = logits.new_empty({2}),
                    .saved = {logits.new_empty({tokens, spec.experts}),
                              logits.new_empty({tokens, spec.experts}),
                              allocate(logits, {tokens, sizeof(TokenSummary)}, at::kByte),
                              logits.new_empty({statistic_rows, spec.experts})}};
    const RouterArgs args = arguments(logits, routing, spec);
    const int64_t warps = ceil_div(tokens, args.tokens_per_warp);
    const Tensor statistics = logits.new_zeros({warps, statistic_rows, spec.experts});
    runner_->run(RouterForward{args, pointer<float>(statistics)}, warps);
    const Tensor totals = statistics.sum(0);
    runner_->run(
        RouterLosses{args, pointer<float>(totals), pointer<float>(routing.saved[derivatives]),
                     pointer<int64_t>(routing.counts), pointer<float>(routing.losses)},
        1);
    return routing;
  }

  Tensor backward(const Tensor& d_gates, const Tensor& logits, const Routing& routing,
                  const RouterSpec& spec) const override {
    const RouterArgs args = arguments(logits, routing, spec);
    Tensor d_logits = logits.new_empty(logits.sizes());
    runner_->run(RouterBackward{args, pointer<float>(routing.saved[derivatives]),
                                pointer<float>(d_gates), pointer<float>(d_logits)},
                 ceil_div(args.tokens, args.tokens_per_warp));
    return d_logits;
  }

 private:
  enum Saved : std::uint8_t { scores, probabilities, summaries, derivatives };

  [[nodiscard]] RouterArgs arguments(const Tensor& logits, const Routing& routing,
                                     const RouterSpec& spec) const {
    return {.spec = spec,
            .tokens = logits.size(0),
            .tokens_per_warp = runner_->rows_per_warp(),
            .logits = pointer<float>(logits),
            .scores = pointer<float>(routing.saved[scores]),
            .probabilities = pointer<float>(routing.saved[probabilities]),
            .summaries = static_cast<TokenSummary*>(routing.saved[summaries].data_ptr()),
            .experts = pointer<int32_t>(routing.experts),
            .gates = pointer<float>(routing.gates)};
  }

  std::shared_ptr<const Runner> runner_;
};

}  // namespace

std::shared_ptr<const RouterKernel> make_router(std::shared_ptr<const Runner> runner) {
  return std::make_shared<Router>(std::move(runner));
}

}  // namespace conclave::warp
