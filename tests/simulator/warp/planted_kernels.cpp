#include "tests/simulator/warp/planted_kernels.h"

#include "tests/simulator/warp/warp.h"

namespace conclave::simulator {
namespace {

struct PlantedKernel {
  using Vector = float __attribute__((vector_size(16)));

  Planted fault;
  float* data;

  void operator()(int64_t /*warp*/, Lanes lanes) const {
    float& own = data[lanes.index()];
    const bool is_odd = lanes.index() % 2 == 1;
    switch (fault) {
      case Planted::nothing:
        own += 1;
        break;
      case Planted::misaligned_vector:
        *reinterpret_cast<Vector*>(data + 1) *= own;
        break;
      case Planted::other_reductions:
        own = is_odd ? Lanes::sum(own) : 2 * Lanes::sum(own + 1);
        break;
      case Planted::early_exit:
        if (is_odd) Lanes::sync();
        break;
      case Planted::uneven_team:
        own = Lanes::sum(own, 3);
    }
  }
};

struct LargeKernel {
  char arguments[4097];

  void operator()(int64_t /*warp*/, Lanes /*lanes*/) const {}
};

template <class Kernel>
void launch_kernel(const Kernel& kernel, int64_t warps) {
  launch_warps(entry<Kernel>(), std::as_bytes(std::span(&kernel, 1)), warps);
}

}  // namespace

void launch_planted(Planted fault, float* data, int64_t warps) {
  launch_kernel(PlantedKernel{fault, data}, warps);
}

void launch_with_large_arguments() { launch_kernel(LargeKernel{}, 1); }

}  // namespace conclave::simulator
