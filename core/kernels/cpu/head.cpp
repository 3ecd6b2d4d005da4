// The logits of a chunk of tokens are made one tile of the vocabulary at a time, and exponentiated
// against the tile's own row maxima while they are in the cache. Once every row's sum is known, a
// second pass rescales each tile into a gradient and feeds it to both backward products. So the
// logits are written to memory once and read once. With a cap, what is written is multiplied by
// the cap's slope.

#include "core/kernels/cpu/kernels.h"
#include "core/kernels/ops/head_spec.h"

namespace conclave::cpu {
namespace {

constexpr int64_t chunk_tokens = cpu_head_chunk;
constexpr int64_t block_tokens = 96;  // whose logits are still in the cache when exponentiated
constexpr int64_t task_tokens = 64;   // for `d_x`: a whole chunk divides evenly among the threads
constexpr int64_t task_words = 96;    // for the weight's gradient
constexpr int64_t tile_width = cpu_head_tile;
constexpr int64_t most_group_tiles = 64;  // bounds the packed copy of the weight

struct Tiles {
  Tiles(const Tensor& x, int64_t vocabulary)
      : vocabulary(vocabulary),
        count(ceil_div(vocabulary, tile_width)),
        tokens(std::min(chunk_tokens, x.size(0))),
        powers(x.new_empty({count, tokens, tile_width})),
        maxima(count * tokens),
        sums(count * tokens),
        log_sums(tokens),
        target_logits(tokens) {}

  [[nodiscard]] Range words(int64_t tile) const {
    return {tile * tile_width, std::min(vocabulary, (tile + 1) * tile_width)};
  }

  [[nodiscard]] Matrix tile(int64_t index) const { return matrix(powers).from(index * tokens); }

  int64_t vocabulary;
  int64_t count;
  int64_t tokens;
  Tensor powers;              // compute type
  std::vector<float> maxima;  // [count, tokens]
  std::vector<float> sums;
  std::vector<float> log_sums;  // [tokens]
  std::vector<float> target_logits;
};

struct Chunk {
  Matrix x;
  int64_t tokens;
  const int32_t* targets;
  float* losses;
  const float* scales;  // null for the losses alone
  int64_t scale_stride;
  float cap;
};

void set(const Matrix& element, float value) {
  if (element.type == Type::bf16) {
    *static_cast<c10::BFloat16*>(element.data) = value;
  } else {
    *static_cast<float*>(element.data) = value;
  }
}

class Head final : public HeadKernel {
 public:
  explicit Head(const Routines& simd) : simd_(simd) {}

  HeadResult run(const Tensor& x, const Weight& weight, const Tensor& targets, const Tensor& scale,
                 float cap) const override {
    HeadResult result{.losses = allocate(x, {x.size(0)}, at::kFloat)};
    if (scale.defined()) result.d_x = x.new_empty(x.sizes(), at::kFloat);
    Tiles tiles(x, weight.value.size(0));
    const int64_t stride = stride_of_scale(scale);
    for (int64_t begin = 0; begin < x.size(0); begin += chunk_tokens) {
      const Chunk chunk{matrix(x).from(begin),
                        std::min(chunk_tokens, x.size(0) - begin),
                        pointer<int32_t>(targets) + begin,
                        pointer<float>(result.losses) + begin,
                        pointer<float>(scale) + begin * stride,
                        stride,
                        cap};
      forward(chunk, matrix(weight), x.size(1), tiles);
      if (scale.defined()) backward(chunk, weight, tiles, matrix(result.d_x).from(begin));
    }
    if (scale.defined()) result.d_x = result.d_x.to(x.dtype());
    return result;
  }

 private:
  void forward(const Chunk& chunk, const Matrix& weight, int64_t dim, Tiles& tiles) const {
    const Gemm gemm{simd_, chunk.x.type};
    std::vector<int64_t> work(tiles.count);
    for (int64_t i = 0; i < tiles.count; ++i) work[i] = tiles.words(i).size();
    parallel_uneven(work, [&](int64_t index) {
      const Range words = tiles.words(index);
      thread_local Scratch storage;
      const Packed packed = gemm.pack(weight.from(words.begin).t(), dim, words.size(), storage);
      parallel_blocks(chunk.tokens, block_tokens, [&](Range block) {
        thread_local Scratch logits;
        float* row = logits.reserve(block_tokens * tile_width);
        const Matrix powers = tiles.tile(index);
        gemm.multiply(chunk.x.from(block.begin), packed, dense(row, tile_width),
                      {block.size(), words.size(), dim});
        for (int64_t token = block.begin; token < block.end; ++token, row += tile_width) {
          const int64_t target = chunk.targets[token] - words.begin;
          if (chunk.cap > 0) simd_.cap_logits(row, words.size(), chunk.cap);
          if (target >= 0 && target < words.size()) tiles.target_logits[token] = row[target];
          const int64_t at = index * tiles.tokens + token;
          tiles.sums[at] = simd_.exponentiate(row, words.size(), powers.row(token), powers.type,
                                              &tiles.maxima[at]);
          if (chunk.cap > 0 && chunk.scales)
            simd_.cap_logits_backward(row, words.size(), chunk.cap, powers.row(token), powers.type);
        }
      });
    });
    parallel_blocks(chunk.tokens, 64, [&](Range block) {
      for (int64_t token = block.begin; token < block.end; ++token) {
        tiles.log_sums[token] =
            log_sum_of_tiles(&tiles.maxima[token], &tiles.sums[token], tiles.count, tiles.tokens);
        chunk.losses[token] = tiles.log_sums[token] - tiles.target_logits[token];
      }
    });
  }

  // Turns one tile's powers into the gradient of its logits.
  void differentiate(const Chunk& chunk, const Tiles& tiles, int64_t index) const {
    const Range words = tiles.words(index);
    const Matrix d_logits = tiles.tile(index);
    for (int64_t token = 0; token < chunk.tokens; ++token) {
      const float scale = chunk.scales[token * chunk.scale_stride];
      const float maximum = tiles.maxima[index * tiles.tokens + token];
      simd_.scale(d_logits.row(token), d_logits.type, words.size(),
                  scale * std::exp(maximum - tiles.log_sums[token]));
      const int64_t target = chunk.targets[token] - words.begin;
      if (target < 0 || target >= words.size()) continue;
      const float share = chunk.cap > 0 ? tiles.target_logits[token] / chunk.cap : 0;
      // From the loss, since a rounded probability near 1 would leave nothing of p - 1.
      set(d_logits.from(token, target),
          scale * std::expm1(-chunk.losses[token]) * (1 - share * share));
    }
  }

  // Takes a group of tiles at a time. Threads share out its tiles for the weight's gradient, and
  // then the tokens for `d_x`, which gets the tiles' terms in order whatever the group's size.
  void backward(const Chunk& chunk, const Weight& weight, const Tiles& tiles,
                const Matrix& d_x) const {
    const Gemm gemm{simd_, chunk.x.type};
    const int64_t dim = d_x.stride;
    thread_local Scratch storage;
    const Packed x = weight.is_trained() ? gemm.pack(chunk.x, chunk.tokens, dim, storage)
                                         : Packed{.precision = gemm.precision};
    const int64_t group = std::min(most_group_tiles, 4 * available_threads());
    thread_local std::vector<Scratch> own_storage;
    own_storage.resize(group);
    const std::span<Scratch> weight_storage = own_storage;
    std::vector<Packed> weights(group);
    for (int64_t first = 0; first < tiles.count; first += group) {
      const int64_t count = std::min(group, tiles.count - first);
      std::vector<int64_t> work(count);
      for (int64_t i = 0; i < count; ++i) work[i] = tiles.words(first + i).size();
      parallel_uneven(work, [&](int64_t i) {
        const Range words = tiles.words(first + i);
        differentiate(chunk, tiles, first + i);
        parallel_blocks(weight.is_trained() ? words.size() : 0,
                        std::min(task_words, ceil_div(words.size(), available_threads())),
                        [&](Range block) {
                          gemm.multiply(tiles.tile(first + i).t().from(block.begin), x,
                                        matrix(weight.grad).from(words.begin + block.begin),
                                        {block.size(), dim, chunk.tokens}, Write::add);
                        });
        weights[i] =
            gemm.pack(matrix(weight).from(words.begin), words.size(), dim, weight_storage[i]);
      });
      const int64_t across = ceil_div(dim, block_columns);
      parallel_tasks(ceil_div(chunk.tokens, task_tokens) * across, [&](int64_t task) {
        const int64_t token = task / across * task_tokens;
        const int64_t column = task % across * block_columns;
        const int64_t tokens = std::min(task_tokens, chunk.tokens - token);
        for (int64_t i = 0; i < count; ++i) {
          gemm.multiply(
              tiles.tile(first + i).from(token), gemm.from(weights[i], 0, column),
              d_x.from(token, column),
              {tokens, std::min(block_columns, dim - column), tiles.words(first + i).size()},
              first + i == 0 ? Write::replace : Write::add);
        }
      });
    }
  }

  const Routines& simd_;
};

}  // namespace

std::shared_ptr<const HeadKernel> make_head(const Routines& simd) {
  return std::make_shared<Head>(simd);
}

}  // namespace conclave::cpu
