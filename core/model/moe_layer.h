#pragma once

#include "core/kernels/kernels.h"
#include "core/model/dispatcher.h"
#include "core/model/parameters.h"
#include "core/model/pass.h"

namespace conclave {

ExpertWeights expert_weights(const MoeConfig& moe, const Parameters& parameters, int64_t layer);

// Router, dispatch, experts, combine. With an input of no rows it only serves other processes'
// tokens, and still takes part in every exchange.
class MoeLayer {
 public:
  MoeLayer(const MoeConfig& moe, const Parameters& parameters, int64_t layer,
           const Kernels& kernels, const Dispatcher& dispatcher);

  struct Tape {
    Tensor logits;
    Routing routing;
    std::unique_ptr<Route> route;
    ExpertBatch batch;
    std::vector<Tensor> saved;
  };

  [[nodiscard]] Tensor forward(const Tensor& x, const Pass& pass, Tape& tape) const;
  [[nodiscard]] Tensor backward(const Tensor& d_y, const Tensor& x, const Pass& pass,
                                const Tape& tape) const;

 private:
  [[nodiscard]] RouterSpec router_spec(const Pass& pass) const;

  MoeConfig config_;
  int64_t layer_;
  const Kernels& kernels_;
  const Dispatcher& dispatcher_;
  Weight router_;
  ExpertWeights experts_;
};

}  // namespace conclave
