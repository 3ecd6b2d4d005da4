// These definitions replace core/kernels/cuda/tiles_sm80.cu and tiles_sm90.cu.

#include <unistd.h>

#include "core/kernels/cuda/tiles.h"
#include "tests/simulator/gpu/machine.h"
#include "tests/simulator/gpu/memory.h"
#include "tests/simulator/warp/tiles.h"

namespace conclave::cuda {
namespace {

using namespace simulator;

int64_t flops_of(const tile::RowProduct& product) {
  return int64_t{2} * product.slots * (product.in + product.adapter.rank) * product.out;
}

int64_t flops_of(const tile::Up& up) {
  return flops_of(static_cast<const tile::RowProduct&>(up)) * (up.is_gated() ? 2 : 1);
}

template <bool IsTransposed>
int64_t flops_of(const tile::SumOverSlots<IsTransposed>& product) {
  return int64_t{2} * product.slots * product.left.width * product.right.width;
}

// Most faults are planted in the experts' down projection alone, so that the head stays healthy.
float plant_faults(const tile::Product& product) {
  static int calls = 0;
  if (is_broken("cutlass_slow")) pass_time(1e-3);
  if (std::holds_alternative<tile::TransposedGradient>(product))
    return is_broken("cutlass_adapter_wrong") ? 1e3 : 0;
  if (std::holds_alternative<tile::Decoding<tile::Down>>(product))
    return is_broken("cutlass_decoding_wrong") ? 1 : 0;
  const auto* down = std::get_if<tile::Down>(&product);
  if (!down) return 0;
  if (is_broken("cutlass_crash")) violation("a tiled product makes an illegal access");
  while (is_broken("cutlass_hang")) pause();
  if (is_broken("cutlass_overrun")) *on_host(down->result + int64_t{down->slots} * down->out) ^= 1;
  if (is_broken("cutlass_unrepeatable")) return ++calls % 2 == 0 ? 0.02F : 0;
  return is_broken("cutlass_wrong") ? 1 : 0;
}

cudaError_t launch_tiles(const tile::Product& product, int blocks, cudaStream_t stream,
                         bool is_sm90) {
  if (is_broken("kernel_image") || (is_sm90 && sm_version() != 90))
    return cudaErrorNoKernelImageForDevice;
  if (stream != Stream::current())
    violation("a kernel is launched on a stream other than the current one");
  if (blocks > multiprocessors - nccl_share().blocks) {
    violation("a tiled product takes multiprocessors that were promised to NCCL");
  }
  if (nccl_share().blocks > 0 && nccl_share().cluster > 1) {
    violation("NCCL's clusters of blocks may not fit the multiprocessors that a product leaves");
  }
  count(Count::idle_multiprocessors, multiprocessors - blocks);
  const TileKernel kernel{product, blocks, is_sm90, plant_faults(product)};
  launch_warps(tile_entry(), std::as_bytes(std::span(&kernel, 1)), blocks, Count::product_bytes);
  count(Count::product_flops, std::visit([](const auto& own) { return flops_of(own); }, product));
  return cudaSuccess;
}

}  // namespace

const bool has_tiles = !is_broken("cutlass_absent");

cudaError_t launch_sm80(const tile::Product& product, int blocks, cudaStream_t stream) {
  return launch_tiles(product, blocks, stream, false);
}

cudaError_t launch_sm90(const tile::Product& product, int blocks, cudaStream_t stream) {
  return launch_tiles(product, blocks, stream, true);
}

}  // namespace conclave::cuda
