#pragma once

// How a block's threads bring a tile's operands into shared memory.

#include <type_traits>

#include "core/kernels/tile/runs.h"
#include "core/kernels/tile/tile.h"

namespace conclave::tile {

// An element's position within one step of an operand.
struct Place {
  int mn;  // along M for A, and along N for B
  int k;
};

// One thread's share of loading an operand into shared memory, `Depth` of K at a time, in chunks of
// 16 bytes. `Extent` is the tile's size along the operand's other side, M or N.
template <int Threads, int Extent, int Depth, bool IsKMajor>
class Loader {
 public:
  Loader() = default;
  CONCLAVE_PORTABLE Loader(const Window& window, int thread) : window_(window), thread_(thread) {
    find_rows();
  }

  // The place of this thread's first chunk within a step.
  [[nodiscard]] CONCLAVE_PORTABLE Place first_place() const {
    return place_of(thread_ / threads_per_row, thread_ % threads_per_row * pack_size);
  }

  // Calls copy(offset, source, exists) for each chunk. Its place is first_place() plus `offset`,
  // a constant that is whole blocks of 8 rows and 64 columns. If `exists` is false, the chunk is
  // zeros and `source` must not be read.
  template <class Copy>
  CONCLAVE_PORTABLE void load_next(Copy copy) {
    const int32_t first_column = window_.first_column + thread_ % threads_per_row * pack_size;
    CONCLAVE_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const Bf16* start = window_.data + first_column + int64_t{rows_[pass]} * window_.width;
      CONCLAVE_UNROLL
      for (int column = 0; column < columns; column += threads_per_row * pack_size) {
        copy(place_of(pass * rows_per_pass, column), start + column,
             (exists_ >> pass & 1) != 0 && first_column + column < window_.width);
      }
    }
    if constexpr (IsKMajor) {
      window_.first_column += Depth;
    } else {
      window_.first_row += Depth;
      find_rows();  // a step early, which hides the latency of reading `gather`
    }
  }

 private:
  static constexpr int rows = IsKMajor ? Extent : Depth;
  static constexpr int columns = IsKMajor ? Depth : Extent;
  static constexpr int threads_per_row = columns < 64 ? columns / pack_size : 8;  // 128 bytes
  static constexpr int rows_per_pass = Threads / threads_per_row;
  static constexpr int passes = rows / rows_per_pass;
  static_assert(passes * rows_per_pass == rows && rows_per_pass % 8 == 0);

  CONCLAVE_PORTABLE static Place place_of(int row, int column) {
    return IsKMajor ? Place{row, column} : Place{column, row};
  }

  CONCLAVE_PORTABLE void find_rows() {
    exists_ = 0;
    CONCLAVE_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const bool repeats = window_.second_half > 0 && 2 * pass >= passes;
      const int32_t row = window_.first_row + thread_ / threads_per_row + pass * rows_per_pass -
                          (repeats ? rows / 2 : 0);
      rows_[pass] = 0;
      if (row >= window_.end_row) continue;
      exists_ |= 1U << pass;
      rows_[pass] =
          window_.gather ? window_.gather[row] : row + (repeats ? window_.second_half : 0);
    }
  }

  Window window_;
  int thread_;
  int32_t rows_[passes];  // the rows of the matrix that this thread reads next
  uint32_t exists_;       // a bit for each of them
};

// A RowProduct whose `weights` are quantised blocks. It is a kernel of its own, so that the plain
// one keeps its registers.
template <class Product>
struct Decoding : Product {
  ElementType format;
};

template <class Product>
constexpr bool decodes = false;
template <class Product>
constexpr bool decodes<Decoding<Product>> = true;

// One thread's share of loading a quantised B. Its bytes are fetched a step before they are
// decoded. Neighbouring threads take neighbouring rows, which keeps stores free of bank conflicts.
template <int Threads, int Depth, bool IsKMajor>
class RunLoader {
 public:
  template <class Product>
  CONCLAVE_PORTABLE void start(const Product& product, const Tile& tile, int thread) {
    CONCLAVE_UNROLL
    for (int i = 0; i < count; ++i) fetch(product, tile, 0, thread + i * Threads, runs_[i]);
  }

  // Calls store(place, chunk) for each chunk of this step.
  template <class Product, class Store>
  CONCLAVE_PORTABLE void load_next(const Product& product, const Tile& tile, int step, int thread,
                                   Store store) {
    CONCLAVE_UNROLL
    for (int i = 0; i < count; ++i) {
      const int index = thread + i * Threads;
      runs_[i].decode(product.format, [&](int chunk, const Words& values) {
        const int column = index / rows * run_size + chunk * pack_size;
        store(IsKMajor ? Place{index % rows, column} : Place{column, index % rows}, values);
      });
      fetch(product, tile, step + 1, index, runs_[i]);
    }
  }

 private:
  static constexpr int rows = IsKMajor ? tile_columns : Depth;
  static constexpr int count = tile_columns * Depth / run_size / Threads;

  template <class Product>
  CONCLAVE_PORTABLE static void fetch(const Product& product, const Tile& tile, int step, int index,
                                      Run& run) {
    const Window window = product.b({0, tile.begin, tile.end, tile.row, tile.column});
    const bool repeats = window.second_half > 0 && index % rows >= rows / 2;
    const int32_t row =
        window.first_row + index % rows - (repeats ? rows / 2 : 0) + (IsKMajor ? 0 : step * Depth);
    const int32_t column =
        window.first_column + index / rows * run_size + (IsKMajor ? step * Depth : 0);
    if (row >= window.end_row || column >= window.width) return run.skip();
    const int64_t in_stack = int64_t{tile.group} * (window.end_row + window.second_half) + row +
                             (repeats ? window.second_half : 0);
    run.fetch(product.format,
              reinterpret_cast<const char*>(window.data) +
                  in_stack * bytes_before(product.format, window.width),
              column);
  }

  Run runs_[count];
};

// How a kernel loads both operands.
template <int Threads, int Depth>
struct Loading {
  static constexpr int threads = Threads;
  static constexpr int depth = Depth;

  // Of one tile: those of the product itself, and then any adapter's.
  template <class Product>
  CONCLAVE_PORTABLE static int steps(const Product& product, const Tile& tile) {
    int all = count_of(product.depth(tile), Depth);
    if constexpr (Product::takes_adapter) all += count_of(product.adapter.rank, Depth);
    return all;
  }

  // One thread's loaders for one tile.
  template <class Product>
  struct Loaders {
    using PlainB = Loader<Threads, tile_columns, Depth, Product::b_is_k_major>;

    Loaders() = default;
    CONCLAVE_PORTABLE Loaders(const Product& product, const Tile& tile, int thread)
        : a(product.a(tile), thread) {
      if constexpr (decodes<Product>) {
        b.start(product, tile, thread);
      } else {
        b = {product.b(tile), thread};
      }
    }

    // Call this before loading each step. At the end of the weights, it turns to the adapter.
    CONCLAVE_PORTABLE void begin_step(const Product& product, const Tile& tile, int step,
                                      int thread) {
      if constexpr (Product::takes_adapter) {
        if (step != count_of(product.in, Depth)) return;
        const Product thin = adapter_of(product);
        a = {thin.a(tile), thread};
        if constexpr (!decodes<Product>) b = {thin.b(tile), thread};
      }
    }

    // Calls load(a Loader) if this step of B is in bf16, and otherwise store(place, chunk).
    template <class Load, class Store>
    CONCLAVE_PORTABLE void load_b(const Product& product, const Tile& tile, int step, int thread,
                                  Load load, Store store) {
      if constexpr (decodes<Product>) {
        const int beyond = step - count_of(product.in, Depth);
        if (beyond < 0) return b.load_next(product, tile, step, thread, store);
        Window window = adapter_of(product).b(tile);
        (Product::b_is_k_major ? window.first_column : window.first_row) += beyond * Depth;
        PlainB thin(window, thread);
        load(thin);
      } else {
        load(b);
      }
    }

    Loader<Threads, tile_rows, Depth, Product::a_is_k_major> a;
    std::conditional_t<decodes<Product>, RunLoader<Threads, Depth, Product::b_is_k_major>, PlainB>
        b;
  };

 private:
  template <class Product>
  CONCLAVE_PORTABLE static Product adapter_of(Product product) {
    product.rows = product.adapter.narrow;
    product.gather = nullptr;
    product.weights = product.adapter.weights;
    product.in = product.adapter.rank;
    return product;
  }
};

using Sm80Loading = Loading<256, 32>;  // all threads both load and multiply
using Sm90Loading = Loading<128, 64>;  // one warpgroup only loads

}  // namespace conclave::tile
