// A token's query heads are the rows of both products, so the cache is read once. Every sum has the
// terms and the order that it has in attention.cpp.

#include "core/kernels/cpu/cached_attention.h"

#include "core/kernels/cpu/head_group.h"

namespace conclave::cpu {
namespace {

struct NewToken {
  int64_t position;
  std::span<const Tensor> pages;
};

std::vector<NewToken> new_tokens(const KeyValueCache& cache) {
  std::vector<NewToken> tokens;
  for (const CachedRun& run : cache.runs) {
    for (int64_t i = 0; i < run.count; ++i) tokens.push_back({run.position + i, run.pages});
  }
  return tokens;
}

// One head of a page, from this position on.
Matrix cached_rows(const Tensor& page, int64_t head, int64_t position) {
  return matrix(page).from(head * page_tokens + position % page_tokens);
}

HeadArgs at_position(HeadArgs args, int64_t position) {
  if (args.rope) args.rope += position * args.rope_dim;
  args.length = 1;
  return args;
}

void attend_token(const Gemm& gemm, const AttentionSpec& spec, const NewToken& token,
                  int64_t kv_head, int64_t value_column, const Matrix& qkv, const Matrix& output) {
  const Routines& simd = gemm.simd;
  const int64_t heads = spec.heads / spec.kv_heads;
  const int64_t dim = spec.head_dim;
  const int64_t value_dim = spec.value_dim;
  thread_local Scratch storage;
  thread_local Scratch packed;
  float* scores = storage.reserve(heads * (page_tokens + dim + value_dim + 2));
  float* queries = scores + heads * page_tokens;
  float* mixed = queries + heads * dim;
  float* maxima = mixed + heads * value_dim;
  float* sums = maxima + heads;
  for (int64_t i = 0; i < heads; ++i) {
    const int64_t head = kv_head * heads + i;
    simd.prepare_head(at_position(query_args(spec), token.position), {0, 1},
                      qkv.from(0, head * dim), queries + i * dim);
    maxima[i] = std::max(sink_of(spec, head), -1e30F);
    sums[i] = spec.sinks.defined() ? 1 : 0;
  }

  // Products take bf16 keys in pairs, which start at even positions.
  const int64_t first = first_seen(token.position, spec.window);
  Write write = Write::replace;
  for (int64_t begin = first / 2 * 2, count = 0; begin <= token.position; begin += count) {
    count = std::min(token.position + 1 - begin, page_tokens - begin % page_tokens);
    const Matrix rows = cached_rows(token.pages[begin / page_tokens], kv_head, begin);
    gemm.multiply(dense(queries, dim), gemm.pack(rows.t(), dim, count, packed),
                  dense(scores, page_tokens), {heads, count, dim});
    for (int64_t i = 0; i < heads; ++i) {
      float* row = scores + i * page_tokens;
      if (begin < first) row[0] = -INFINITY;
      float factor = 0;
      simd.softmax_row(row, count, gemm.precision, {maxima + i, sums + i, &factor});
      if (write == Write::add) simd.scale(mixed + i * value_dim, Type::fp32, value_dim, factor);
    }
    gemm.multiply(
        dense(scores, page_tokens), gemm.pack(rows.from(0, value_column), count, value_dim, packed),
        dense(mixed, value_dim), {heads, value_dim, count}, std::exchange(write, Write::add));
  }
  for (int64_t i = 0; i < heads; ++i)
    simd.scale(mixed + i * value_dim, Type::fp32, value_dim, 1 / sums[i]);
  simd.copy(dense(mixed, heads * value_dim), output.from(0, kv_head * heads * value_dim), 1,
            heads * value_dim);
}

}  // namespace

void append_to_cache(const Routines& simd, const Tensor& qkv, const AttentionSpec& spec,
                     const KeyValueCache& cache) {
  const std::vector<NewToken> tokens = new_tokens(cache);
  const int64_t dim = spec.head_dim;
  const Matrix keys = matrix(qkv).from(0, spec.heads * dim);
  const Matrix values = keys.from(0, spec.kv_heads * dim);
  parallel_blocks(std::ssize(tokens), 16, [&](Range block) {
    thread_local Scratch storage;
    float* key = storage.reserve(dim);
    for (int64_t i = block.begin; i < block.end; ++i) {
      const auto [position, pages] = tokens[i];
      const Tensor& page = pages[position / page_tokens];
      for (int64_t head = 0; page.defined() && head < spec.kv_heads; ++head) {
        const Matrix row = cached_rows(page, head, position);
        simd.prepare_head(at_position(head_args(spec, spec.key_norm, 1), position), {0, 1},
                          keys.from(i, head * dim), key);
        simd.copy(dense(key, dim), row, 1, dim);
        simd.copy(values.from(i, head * spec.value_dim), row.from(0, cache.value_column), 1,
                  spec.value_dim);
      }
    }
  });
}

Tensor attend_to_cache(const Routines& simd, const Tensor& qkv, const AttentionSpec& spec,
                       const KeyValueCache& cache) {
  const std::vector<NewToken> tokens = new_tokens(cache);
  Tensor output = qkv.new_empty({qkv.size(0), spec.heads * spec.value_dim});
  const Matrix inputs = matrix(qkv);
  const Matrix outputs = matrix(output);
  // Sequences that share pages are neighbours, and so find them in the processor's cache.
  parallel_tasks(spec.kv_heads * qkv.size(0), [&](int64_t task) {
    const int64_t i = task % std::ssize(tokens);
    attend_token({simd, inputs.type}, spec, tokens[i], task / std::ssize(tokens),
                 cache.value_column, inputs.from(i), outputs.from(i));
  });
  return output;
}

}  // namespace conclave::cpu
