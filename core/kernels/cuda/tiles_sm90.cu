// The tiled products for SM90. One warpgroup loads operands with cp.async, which unlike TMA can
// gather rows. Two more each multiply 64 rows of the tile with wgmma, and run its epilogue while
// the first is already loading the next tile.

#include <cutlass/arch/reg_reconfig.h>

#include "core/kernels/cuda/tiles.cuh"
// It needs what the headers above declare.
#include <cutlass/pipeline/pipeline.hpp>

namespace conclave::cuda {
namespace {

using namespace cute;
using Loading = tile::Sm90Loading;

constexpr int threads = Loading::threads + tile::epilogue_threads;
// A block starts with 168 registers for each thread, and the warpgroups then share them out.
constexpr int loading_registers = 104;
constexpr int multiplying_registers = 200;
static_assert(loading_registers + 2 * multiplying_registers <= 3 * 168);

constexpr int swizzle_bytes = 1024;  // the period of the 128-byte swizzle

template <class Product>
struct Kernel {
  // A staged result takes the shared memory of more than one stage.
  static constexpr int stages = Product::is_staged ? 3 : 4;
  using Pipeline = cutlass::PipelineAsync<stages>;

  template <int Extent, bool IsKMajor>
  using SharedLayout =
      decltype(tile_to_shape(std::conditional_t<IsKMajor, GMMA::Layout_K_SW128_Atom<Element>,
                                                GMMA::Layout_MN_SW128_Atom<Element>>{},
                             Shape<Int<Extent>, Int<Loading::depth>, Int<stages>>{}));
  using LayoutA = SharedLayout<tile::tile_rows, Product::a_is_k_major>;
  using LayoutB = SharedLayout<tile::tile_columns, Product::b_is_k_major>;

  using Mma = decltype(make_tiled_mma(
      SM90_64x256x16_F32BF16BF16_SS<Product::a_is_k_major ? GMMA::Major::K : GMMA::Major::MN,
                                    Product::b_is_k_major ? GMMA::Major::K : GMMA::Major::MN>{},
      Layout<Shape<_2, _1, _1>>{}));
  static_assert(size(Mma{}) == tile::epilogue_threads);

  struct Shared {
    Element a[cosize_v<LayoutA>];
    Element b[cosize_v<LayoutB>];
    tile::Bf16 staged[Product::is_staged ? staged_elements : 8];
    Pipeline::SharedStorage barriers;
  };
  static_assert(sizeof(Shared) + swizzle_bytes <= 227 << 10);

  __device__ __forceinline__ static void load(const Product& product, Shared& shared,
                                              Pipeline& pipeline, int thread) {
    auto shared_a = make_tensor(make_smem_ptr(shared.a), LayoutA{});
    auto shared_b = make_tensor(make_smem_ptr(shared.b), LayoutB{});
    auto state = cutlass::make_producer_start_state<Pipeline>();
    tile::TileWalk walk;
    tile::Tile tile;
    for (int index = blockIdx.x; walk.find(product, index, tile); index += gridDim.x) {
      Loading::Loaders<Product> loaders(product, tile, thread);
      const int steps = Loading::steps(product, tile);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++state) {
        loaders.begin_step(product, tile, step, computed_here(thread));
        pipeline.producer_acquire(state);
        load_step(loaders, product, tile, step, thread, shared_a, shared_b, state.index());
        if constexpr (tile::decodes<Product>) cutlass::arch::fence_view_async_shared();
        pipeline.producer_commit(state, cutlass::arch::cpasync_barrier_arrive);
      }
    }
    pipeline.producer_tail(state);  // a thread must outlive its copies
  }

  __device__ __forceinline__ static void multiply(const Product& product, Shared& shared,
                                                  Pipeline& pipeline, int warpgroup, int thread) {
    const Mma mma;
    // These are descriptors of shared memory, which are the same for a whole warpgroup.
    const auto part = mma.get_slice(warpgroup * cutlass::NumThreadsPerWarpGroup);
    const auto own_a =
        part.make_fragment_A(part.partition_A(make_tensor(make_smem_ptr(shared.a), LayoutA{})));
    const auto own_b =
        part.make_fragment_B(part.partition_B(make_tensor(make_smem_ptr(shared.b), LayoutB{})));
    typename Pipeline::PipelineState state;
    tile::TileWalk walk;
    tile::Tile tile;
    for (int index = blockIdx.x; walk.find(product, index, tile); index += gridDim.x) {
      auto sums = partition_fragment_C(mma, TileShape{});
      clear(sums);
      const int steps = Loading::steps(product, tile);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++state) {
        prefetch_if_due<Loading::depth>(product, tile, step, steps, thread);
        pipeline.consumer_wait(state);
        cutlass::arch::fence_view_async_shared();  // wgmma reads through another proxy
        warpgroup_fence_operand(sums);
        warpgroup_arrive();
#pragma unroll
        for (int k = 0; k < size<2>(own_a); ++k) {
          gemm(mma, own_a(_, _, k, state.index()), own_b(_, _, k, state.index()), sums);
        }
        warpgroup_commit_batch();
        warpgroup_wait<0>();  // the other warpgroup keeps the tensor cores busy meanwhile
        warpgroup_fence_operand(sums);
        pipeline.consumer_release(state);
      }

      if constexpr (Product::is_staged) {
        // wgmma leaves each warp the 16 rows that its epilogue takes, so no other warp is waited
        // for.
        stage_result(pairs_of(mma, sums, thread), shared.staged);
        __syncwarp();
        finish_rows(product, tile, shared.staged, thread);
        __syncwarp();
      } else {
        product.template add<pairs_per_thread>(tile, pairs_of(mma, sums, thread));
      }
    }
  }
};

template <class Product>
__global__ void __launch_bounds__(threads, 1)
    run_tiles_sm90(const __grid_constant__ Product product) {
  using Own = Kernel<Product>;
  using Pipeline = Own::Pipeline;
  CONCLAVE_DYNAMIC_SHARED(memory);
  auto& shared =
      *reinterpret_cast<Own::Shared*>(memory + (0 - cast_smem_ptr_to_uint(memory)) % swizzle_bytes);
  const int warpgroup = cutlass::canonical_warp_group_idx();
  const int thread = static_cast<int>(threadIdx.x);

  typename Pipeline::Params roles;
  roles.role =
      warpgroup == 0 ? Pipeline::ThreadCategory::Producer : Pipeline::ThreadCategory::Consumer;
  roles.producer_arv_count = Loading::threads;
  roles.consumer_arv_count = tile::epilogue_threads;
  Pipeline pipeline(shared.barriers, roles);
  __syncthreads();

  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<loading_registers>();
    Own::load(product, shared, pipeline, thread);
  } else {
    cutlass::arch::warpgroup_reg_alloc<multiplying_registers>();
    Own::multiply(product, shared, pipeline, warpgroup - 1, thread - Loading::threads);
  }
}

}  // namespace

cudaError_t launch_sm90(const tile::Product& product, int blocks, cudaStream_t stream) {
  return std::visit(
      [&]<class Product>(const Product& arguments) {
        return launch_blocks(run_tiles_sm90<Product>, arguments, blocks, threads,
                             sizeof(typename Kernel<Product>::Shared) + swizzle_bytes, stream);
      },
      product);
}

}  // namespace conclave::cuda
