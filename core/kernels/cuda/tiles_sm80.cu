// The tiled products for SM80 to SM89, and as PTX for GPUs after SM90. Eight warps load four stages
// of operands with cp.async, and each multiplies a 64 × 64 part of the tile with mma.sync. The
// stages fit the 99 KiB of shared memory that SM86 and SM89 give a block.

#include "core/kernels/cuda/tiles.cuh"

namespace conclave::cuda {
namespace {

using namespace cute;
using Loading = tile::Sm80Loading;

constexpr int stages = 4;

using Mma = TiledMMA<MMA_Atom<SM80_16x8x16_F32BF16BF16F32_TN>, Layout<Shape<_2, _4, _1>>,
                     Tile<_32, _64, _16>>;
static_assert(size(Mma{}) == Loading::threads && Loading::threads == tile::epilogue_threads);

// An operand in shared memory. The swizzles keep cp.async and ldmatrix free of bank conflicts.
template <int Extent, bool IsKMajor>
struct Operand {
  using Atom = std::conditional_t<
      IsKMajor,
      decltype(composition(Swizzle<2, 3, 3>{}, Layout<Shape<_8, _32>, Stride<_32, _1>>{})),
      decltype(composition(Swizzle<3, 3, 3>{}, Layout<Shape<_64, _8>, Stride<_1, _64>>{}))>;
  using SharedLayout =
      decltype(tile_to_shape(Atom{}, Shape<Int<Extent>, Int<Loading::depth>, Int<stages>>{}));
  using Read =
      Copy_Atom<std::conditional_t<IsKMajor, SM75_U32x4_LDSM_N, SM75_U16x8_LDSM_T>, Element>;
};

constexpr int a_elements = tile::tile_rows * Loading::depth * stages;
constexpr int all_elements = a_elements + tile::tile_columns * Loading::depth * stages;
static_assert(staged_elements <= all_elements);  // the result is staged over the operands

template <class Product>
__global__ void __launch_bounds__(Loading::threads, 1)
    run_tiles_sm80(const __grid_constant__ Product product) {
  using A = Operand<tile::tile_rows, Product::a_is_k_major>;
  using B = Operand<tile::tile_columns, Product::b_is_k_major>;
  CONCLAVE_DYNAMIC_SHARED(memory);
  auto* elements = reinterpret_cast<Element*>(memory);
  auto shared_a = make_tensor(make_smem_ptr(elements), typename A::SharedLayout{});
  auto shared_b = make_tensor(make_smem_ptr(elements + a_elements), typename B::SharedLayout{});
  const int thread = static_cast<int>(threadIdx.x);
  const Mma mma;

  tile::TileWalk walk;
  tile::Tile tile;
  for (int index = blockIdx.x; walk.find(product, index, tile); index += gridDim.x) {
    Loading::Loaders<Product> loaders(product, tile, thread);
    const int steps = Loading::steps(product, tile);
    // Every step commits one group of copies, even an empty one, so that a wait can count groups.
    const auto load = [&](int step) {
      if (step < steps) {
        loaders.begin_step(product, tile, step, computed_here(thread));
        load_step(loaders, product, tile, step, thread, shared_a, shared_b, step % stages);
      }
      cp_async_fence();
    };

    // A step has two halves of K. Each is read into registers while the other is multiplied.
    auto own_a = mma.get_slice(thread).partition_fragment_A(shared_a(_, _, 0));
    auto own_b = mma.get_slice(thread).partition_fragment_B(shared_b(_, _, 0));
    const auto read_a = make_tiled_copy_A(typename A::Read{}, mma);
    const auto read_b = make_tiled_copy_B(typename B::Read{}, mma);
    const auto from_a = read_a.get_slice(thread).partition_S(shared_a);
    const auto from_b = read_b.get_slice(thread).partition_S(shared_b);
    auto to_a = read_a.get_slice(thread).retile_D(own_a);
    auto to_b = read_b.get_slice(thread).retile_D(own_b);
    const auto read = [&](int step, auto half) {
      copy(read_a, from_a(_, _, half, step % stages), to_a(_, _, half));
      copy(read_b, from_b(_, _, half, step % stages), to_b(_, _, half));
    };
    const auto wait_and_read = [&](int step) {
      cp_async_wait<stages - 2>();
      __syncthreads();
      read(step, _0{});
    };

    auto sums = partition_fragment_C(mma, TileShape{});
    clear(sums);
#pragma unroll
    for (int step = 0; step < stages - 1; ++step) load(step);
    wait_and_read(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      // This loads the stage that all warps had read by the last barrier. Decoding needs the
      // registers that the second half is read into.
      if constexpr (!tile::decodes<Product>) read(step, _1{});
      load(step + stages - 1);
      if constexpr (tile::decodes<Product>) read(step, _1{});
      prefetch_if_due<Loading::depth>(product, tile, step, steps, thread);
      gemm(mma, own_a(_, _, _0{}), own_b(_, _, _0{}), sums);
      wait_and_read(step + 1);  // after the last step, what it reads is not used
      gemm(mma, own_a(_, _, _1{}), own_b(_, _, _1{}), sums);
    }
    __syncthreads();

    if constexpr (Product::is_staged) {
      auto* staged = reinterpret_cast<tile::Bf16*>(memory);
      stage_result(pairs_of(mma, sums, thread), staged);
      __syncthreads();
      finish_rows(product, tile, staged, thread);
      __syncthreads();
    } else {
      product.template add<pairs_per_thread>(tile, pairs_of(mma, sums, thread));
    }
  }
}

}  // namespace

const bool has_tiles = true;

cudaError_t launch_sm80(const tile::Product& product, int blocks, cudaStream_t stream) {
  return std::visit(
      [&]<class Product>(const Product& arguments) {
        return launch_blocks(run_tiles_sm80<Product>, arguments, blocks, Loading::threads,
                             all_elements * sizeof(Element), stream);
      },
      product);
}

}  // namespace conclave::cuda
