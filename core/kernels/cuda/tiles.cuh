#pragma once

// What the tiled products for SM80 and SM90 share: copies into shared memory, and the way from the
// accumulators to an epilogue. CUTLASS's CuTe says where each element lies in both.

#include <cutlass/numeric_types.h>

#include <cute/tensor.hpp>

#include "core/kernels/cuda/dialect.cuh"
#include "core/kernels/cuda/tiles.h"
#include "core/kernels/cuda/warp_lanes.cuh"

namespace conclave::cuda {

using warp::computed_here;
using Element = cutlass::bfloat16_t;
using TileShape = cute::Shape<cute::Int<tile::tile_rows>, cute::Int<tile::tile_columns>>;

constexpr int staged_elements = tile::tile_rows * tile::staged_stride;

// The epilogue's inputs are fetched into the L2 cache this much of K before it starts. Otherwise
// all multiprocessors would wait for DRAM at the same moment.
constexpr int prefetch_depth = 512;

// Starts this thread's asynchronous copies for the next step, into `stage` of `shared`, whose shape
// is (m or n, k, stage). A swizzle permutes only within a block of 8 rows and 64 columns, so the
// chunks lie at constant distances from the first.
template <class Loader, class Shared>
__device__ __forceinline__ void load_next(Loader& loader, Shared& shared, int stage) {
  const tile::Place place = loader.first_place();
  Element* first = &shared(place.mn, place.k, 0) + stage * shared.layout()(0, 0, cute::_1{});
  loader.load_next([&](tile::Place offset, const tile::Bf16* source, bool exists) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(
        *reinterpret_cast<const cute::uint128_t*>(source),
        *reinterpret_cast<cute::uint128_t*>(first + shared.layout()(offset.mn, offset.k, 0)),
        exists);
  });
}

// Loads both operands of a step. A quantised B is decoded in registers, and stored from them.
template <class Loaders, class Product, class SharedA, class SharedB>
__device__ __forceinline__ void load_step(Loaders& loaders, const Product& product,
                                          const tile::Tile& tile, int step, int thread, SharedA& a,
                                          SharedB& b, int stage) {
  load_next(loaders.a, a, stage);
  loaders.load_b(
      product, tile, step, computed_here(thread),
      [&](auto& loader) { load_next(loader, b, stage); },
      [&](tile::Place place, const warp::Words& chunk) {
        *reinterpret_cast<warp::Words*>(&b(place.mn, place.k, stage)) = chunk;
      });
}

template <int Depth, class Product>
__device__ __forceinline__ void prefetch_if_due(const Product& product, const tile::Tile& tile,
                                                int step, int steps, int thread) {
  if (step != (steps > prefetch_depth / Depth ? steps - prefetch_depth / Depth : 0)) return;
  product.prefetch(tile, computed_here(thread),
                   [](const void* address) { CONCLAVE_PREFETCH(address); });
}

// Returns a function from i to this thread's i-th Pair. In the accumulators of both GPUs' matrix
// instructions, elements 2i and 2i + 1 are neighbours in a row.
template <class Mma, class Sums>
__device__ __forceinline__ auto pairs_of(const Mma& mma, const Sums& sums, int thread) {
  const auto places =
      mma.get_slice(computed_here(thread)).partition_C(cute::make_identity_tensor(TileShape{}));
  return [places, &sums](int i) {
    const auto place = places(2 * i);
    return tile::Pair{cute::get<0>(place), cute::get<1>(place), sums(2 * i), sums(2 * i + 1)};
  };
}

constexpr int pairs_per_thread = tile::tile_rows * tile::tile_columns / 2 / tile::epilogue_threads;

template <class PairAt>
__device__ __forceinline__ void stage_result(PairAt pair_at, tile::Bf16* staged) {
#pragma unroll
  for (int i = 0; i < pairs_per_thread; ++i) {
    const tile::Pair pair = pair_at(i);
    *reinterpret_cast<uint32_t*>(staged + pair.row * tile::staged_stride + pair.column) =
        warp::to_bf16_pair(pair.first, pair.second);
  }
}

template <class Product>
__device__ __forceinline__ void finish_rows(const Product& product, const tile::Tile& tile,
                                            const tile::Bf16* staged, int thread) {
  const int first_row = computed_here(thread) / WarpLanes::count * tile::rows_per_warp;
  product.finish(tile, first_row, staged + first_row * tile::staged_stride, WarpLanes{});
}

// More than 48 KiB of shared memory has to be asked for, on each GPU.
template <class Product>
cudaError_t launch_blocks(void (*kernel)(Product), const Product& product, int blocks, int threads,
                          int shared_bytes, cudaStream_t stream) {
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  if (status == cudaSuccess)
    CONCLAVE_LAUNCH(kernel, blocks, threads, shared_bytes, stream, product);
  return cudaGetLastError();
}

}  // namespace conclave::cuda
