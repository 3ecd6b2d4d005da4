// The tiled products, compiled for the emulated warp. One warp plays a whole thread block: it runs
// the real tile order, loaders, prefetches and epilogues, for each of the block's threads in turn.

#include "tests/simulator/warp/tiles.h"

#include "tests/simulator/warp/tile_memory.h"

namespace conclave::simulator {
namespace {

struct alignas(16) Chunk {
  tile::Bf16 elements[tile::pack_size];
};

template <int Extent, int Depth, bool IsKMajor, class Loader>
void load_next(Loader& loader, tile::Bf16* operand) {
  const tile::Place first = loader.first_place();
  loader.load_next([&](tile::Place offset, const tile::Bf16* source, bool exists) {
    const int mn = first.mn + offset.mn;
    const int k = first.k + offset.k;
    *reinterpret_cast<Chunk*>(operand + (IsKMajor ? mn * Depth + k : k * Extent + mn)) =
        exists ? warp::counted_access<Chunk>(const_cast<tile::Bf16*>(source)) : Chunk{};
  });
}

template <class Product, class Loading>
void multiply(const Product& product, const tile::Tile& tile, TileMemory& memory, Lanes lanes) {
  constexpr int own_threads = Loading::threads / Lanes::count;
  typename Loading::template Loaders<Product> loaders[own_threads];
  const auto thread = [&](int i) { return i * Lanes::count + lanes.index(); };
  for (int i = 0; i < own_threads; ++i) loaders[i] = {product, tile, thread(i)};
  for (int step = 0; step < Loading::steps(product, tile); ++step) {
    Lanes::sync();
    for (int i = 0; i < own_threads; ++i) {
      loaders[i].begin_step(product, tile, step, thread(i));
      load_next<tile::tile_rows, Loading::depth, Product::a_is_k_major>(loaders[i].a, memory.a);
      constexpr bool is_k_major = Product::b_is_k_major;
      loaders[i].load_b(
          product, tile, step, thread(i),
          [&](auto& b) { load_next<tile::tile_columns, Loading::depth, is_k_major>(b, memory.b); },
          [&](tile::Place at, const warp::Words& chunk) {
            *reinterpret_cast<warp::Words*>(
                memory.b + (is_k_major ? at.mn * Loading::depth + at.k
                                       : at.k * tile::tile_columns + at.mn)) = chunk;
          });
    }
    Lanes::sync();
    if (lanes.index() == 0)
      memory.multiply(Loading::depth, Product::a_is_k_major, Product::b_is_k_major);
  }
}

template <class Product>
void finish(const Product& product, const tile::Tile& tile, TileMemory& memory, Lanes lanes) {
  if (Product::is_staged && lanes.index() == 0) memory.stage();
  Lanes::sync();
  for (int first_row = 0; first_row < tile::tile_rows; first_row += tile::rows_per_warp) {
    const int thread = first_row / tile::rows_per_warp * Lanes::count + lanes.index();
    product.prefetch(tile, thread, [](const void* address) {
      (void)*static_cast<const volatile char*>(address);  // which checks that it is in bounds
    });
    if constexpr (Product::is_staged) {
      product.finish(tile, first_row, memory.staged + first_row * tile::staged_stride, lanes);
    } else {
      // A thread's accumulators, as wgmma lays them out.
      product.template add<tile::tile_columns / 4>(tile, [&](int i) {
        const int row = first_row + lanes.index() / 4 + i % 2 * 8;
        const int column = i / 2 * 8 + lanes.index() % 4 * 2;
        return tile::Pair{row, column, memory.sums[row][column], memory.sums[row][column + 1]};
      });
    }
  }
  Lanes::sync();
}

}  // namespace

void TileKernel::operator()(int64_t block, Lanes lanes) const {
  TileMemory& memory = tile_memory();
  std::visit(
      [&]<class Product>(const Product& own) {
        tile::TileWalk walk;
        tile::Tile tile{};
        for (auto index = static_cast<int32_t>(block); walk.find(own, index, tile);
             index += blocks) {
          if (lanes.index() == 0) memory.begin_tile();
          is_sm90 ? multiply<Product, tile::Sm90Loading>(own, tile, memory, lanes)
                  : multiply<Product, tile::Sm80Loading>(own, tile, memory, lanes);
          if (lanes.index() == 0) memory.sums[0][0] += planted_error;
          finish(own, tile, memory, lanes);
        }
      },
      product);
}

Entry tile_entry() { return entry<TileKernel>(); }

}  // namespace conclave::simulator
