#include "core/kernels/cpu/cached_attention.h"

#include "core/kernels/cpu/head_group.h"

namespace conclave::cpu {
namespace {

// One head of a cache, from its first position.
Matrix cached_head(const Tensor& all, int64_t head) {
  return {static_cast<char*>(all.data_ptr()) + head * all.stride(1) * all.element_size(),
          type_of(all), all.size(3)};
}

// The keys and values that one token sees, in one head.
struct Seen {
  Matrix keys;
  Matrix values;
  int64_t count;
};

// The token's query heads are the rows of both products, so the cache is read once.
void attend_token(const Gemm& gemm, const HeadGroup& group, int64_t token, const Seen& seen,
                  const Tensor& qkv, const Tensor& output) {
  const AttentionSpec& spec = group.spec();
  const Range heads = group.query_heads();
  thread_local Scratch storage;
  float* queries = storage.reserve(heads.size() * (spec.head_dim + seen.count));
  float* scores = queries + heads.size() * spec.head_dim;
  for (int64_t i = 0; i < heads.size(); ++i) {
    gemm.simd.prepare_head(query_args(spec), {token, token + 1},
                           group.queries(qkv, heads.begin + i), queries + i * spec.head_dim);
  }
  gemm.multiply(dense(queries, spec.head_dim), seen.keys.t(), dense(scores, seen.count),
                {heads.size(), seen.count, spec.head_dim});
  for (int64_t i = 0; i < heads.size(); ++i) {
    float* row = scores + i * seen.count;
    float maximum = 0;
    const float sum = gemm.simd.exponentiate(row, seen.count, row, Type::fp32, &maximum);
    gemm.simd.scale(row, Type::fp32, seen.count,
                    1 / (sum + std::exp(sink_of(spec, heads.begin + i) - maximum)));
  }
  const Matrix rows{group.output(output, heads.begin).row(token), gemm.precision, spec.value_dim};
  gemm.multiply(dense(scores, seen.count), seen.values, rows,
                {heads.size(), spec.value_dim, seen.count});
}

}  // namespace

void append_to_cache(const Routines& simd, const Tensor& qkv, const AttentionSpec& spec,
                     const KeyValueCache& cache) {
  const std::vector<int64_t> starts{0, spec.length};
  const int64_t first = cache.keys.size(2) - spec.length;
  thread_local Scratch storage;
  float* keys = storage.reserve(spec.length * spec.head_dim);
  for (int64_t head = 0; head < spec.kv_heads; ++head) {
    const HeadGroup group(spec, starts, head);
    simd.prepare_head(head_args(spec, spec.key_norm, 1), {0, spec.length}, group.keys(qkv), keys);
    simd.copy(dense(keys, spec.head_dim), cached_head(cache.keys, head).from(first), spec.length,
              spec.head_dim);
    simd.copy(group.values(qkv), cached_head(cache.values, head).from(first), spec.length,
              spec.value_dim);
  }
}

Tensor attend_to_cache(const Routines& simd, const Tensor& qkv, const AttentionSpec& spec,
                       const KeyValueCache& cache) {
  const std::vector<int64_t> starts{0, spec.length};
  Tensor output = qkv.new_empty({spec.length, spec.heads * spec.value_dim});
  parallel_tasks(spec.kv_heads * spec.length, [&](int64_t task) {
    const int64_t head = task / spec.length;
    const int64_t token = task % spec.length;
    const int64_t end = cache.keys.size(2) - spec.length + token + 1;
    const int64_t count = spec.window > 0 ? std::min(end, spec.window) : end;
    attend_token({simd, type_of(qkv)}, {spec, starts, head}, token,
                 {cached_head(cache.keys, head).from(end - count),
                  cached_head(cache.values, head).from(end - count), count},
                 qkv, output);
  });
  return output;
}

}  // namespace conclave::cpu
