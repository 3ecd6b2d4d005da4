#pragma once

// Conclave's model and its expert-parallel MoE layer, for other LibTorch programs.
//
// Every rank makes the same calls in the same order. Bad input throws std::runtime_error.
// A configuration is a YAML file as `conclave train` takes it, with overrides such as
// "moe.top_k=4".

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#pragma GCC visibility push(default)

namespace conclave {

// The ranks that mpirun started, or one alone. It starts and ends MPI: make one, before the rest.
class Session {
 public:
  Session();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;

 private:
  friend class Model;
  friend class Moe;
  struct State;
  std::shared_ptr<State> state_;
};

// The whole language model, for inference, with its experts sharded as `parallel.expert` says.
class Model {
 public:
  // With the weights of `train.init_from`, or else those that training would start from.
  Model(const Session& session, const std::string& config_file,
        const std::vector<std::string>& overrides = {});

  // Integer `tokens` [sequences, up to context_length] to fp32 [sequences, length, vocab_size], on
  // the model's device. Each rank brings its own sequences, which may be none.
  [[nodiscard]] at::Tensor logits(const at::Tensor& tokens) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// One MoE layer of width `model.emb_dim`, for autograd. `seed` decides its initial weights.
class Moe {
 public:
  Moe(const Session& session, const std::string& config_file,
      const std::vector<std::string>& overrides = {});

  struct Output {
    at::Tensor values;       // like the input
    at::Tensor router_loss;  // a scalar: the weighted balance loss and z-loss, to add to yours
  };

  // `x` is [..., emb_dim], on `device()`; each rank brings its own rows. Router noise and capacity
  // apply while autograd is recording. Every rank must then call `backward`, once.
  [[nodiscard]] Output forward(const at::Tensor& x) const;

  // In fp32: the router, any shared experts, and this rank's experts. Backward passes leave each
  // the gradient of the sum of all ranks' losses, so they need no further reduction.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;

  // The global numbers of this rank's experts.
  [[nodiscard]] std::vector<int64_t> experts() const;

  [[nodiscard]] at::Device device() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace conclave

#pragma GCC visibility pop
