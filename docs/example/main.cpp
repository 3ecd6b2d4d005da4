// Gets logits from a Conclave model, then trains its MoE layer in a LibTorch loop.
//   mpirun -n 2 example CONFIG [key=value...]

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randn.h>
#include <conclave/conclave.h>
#include <torch/optim/adamw.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: example CONFIG [key=value...]\n";
    return 2;
  }
  const conclave::Session session;
  std::vector<std::string> overrides(argv + 2, argv + argc);

  const conclave::Model model(session, argv[1], overrides);
  const at::Tensor tokens = at::arange(97, 105).view({1, -1});
  const at::Tensor log_probabilities = model.logits(tokens)[0][-1].log_softmax(0);
  if (session.rank() == 0)
    std::cout << "log p(next) " << log_probabilities[105].item<float>() << "\n";

  // The layer learns to reverse its input. Every rank draws the same batch, and takes its share.
  constexpr int64_t width = 32;
  constexpr int64_t rows = 240;
  overrides.insert(overrides.end(), {"train.init_from=null", "model.emb_dim=32"});
  const conclave::Moe moe(session, argv[1], overrides);
  torch::optim::AdamW optimizer(moe.parameters(), torch::optim::AdamWOptions(1e-2));
  at::manual_seed(1);
  for (int step = 0; step <= 100; ++step) {
    const at::Tensor batch = at::randn({rows, width}).to(moe.device());
    const at::Tensor x = batch.tensor_split(session.ranks())[session.rank()];
    const auto [y, router_loss] = moe.forward(x);
    const at::Tensor errors = y.sub(x.flip(1)).square().mean(1);
    optimizer.zero_grad();
    errors.sum().div(rows).add(router_loss.div(session.ranks())).backward();
    optimizer.step();
    if (session.rank() == 0 && step % 10 == 0) {
      std::cout << "step " << step << " error " << errors.slice(0, 0, 30).mean().item<float>()
                << "\n";
    }
  }
}
