#include "core/kernels/device.h"
#include "core/kernels/gpu/heads.h"
#include "core/kernels/gpu/kernels.h"

namespace conclave::gpu {
namespace {

// As warp::Pages describes it.
Tensor table_of_pages(const KeyValueCache& cache, int64_t window) {
  std::vector<int64_t> table(cache.positions.numel());
  for (int64_t token = 0; const CachedRun& run : cache.runs) {
    const int64_t first = first_seen(run.position, window) / page_tokens;
    std::fill_n(table.begin() + token, run.count, std::ssize(table) - first);
    for (const Tensor& page : run.pages.subspan(first))
      table.push_back(page.defined() ? reinterpret_cast<int64_t>(page.data_ptr()) : 0);
    token += run.count;
  }
  return cache.device.copy_of(table);
}

warp::Pages pages_of(const Tensor& qkv, const AttentionSpec& spec, const KeyValueCache& cache,
                     const Tensor& table) {
  return {.positions = pointer<int32_t>(cache.positions),
          .table = pointer<int64_t>(table),
          .is_bf16 = array(qkv).is_bf16(),
          .kv_heads = spec.kv_heads,
          .head_dim = spec.head_dim,
          .value_dim = spec.value_dim,
          .value_column = cache.value_column};
}

}  // namespace

void append_to_pages(const Runner& runner, const Tensor& qkv, const AttentionSpec& spec,
                     const KeyValueCache& cache) {
  const Heads heads(runner, qkv, spec, cache.positions);
  const Tensor keys = heads.keys().heads;
  const Tensor table = table_of_pages(cache, spec.window);
  runner.run(warp::AppendToPages{pages_of(qkv, spec, cache, table), array(keys), keys.stride(0),
                                 array(heads.values()), qkv.stride(0)},
             qkv.size(0) * spec.kv_heads);
}

Tensor attend_to_pages(const Runner& runner, const Tensor& qkv, const AttentionSpec& spec,
                       const KeyValueCache& cache) {
  const Tensor queries = Heads(runner, qkv, spec, cache.positions).queries().heads;
  const Tensor table = table_of_pages(cache, spec.window);
  const int64_t heads = qkv.size(0) * spec.heads;
  warp::PageRecords split{pages_of(qkv, spec, cache, table), spec.heads, spec.window};
  const Tensor records =
      allocate(qkv, {heads * warp::PageRecords::splits, split.record_size()}, at::kFloat);
  split.records = pointer<float>(records);
  runner.run(
      warp::AttendToPages{split, array(queries), queries.stride(0), static_cast<float>(spec.scale)},
      records.size(0));
  Tensor output = qkv.new_empty({qkv.size(0), spec.heads * spec.value_dim});
  runner.run(warp::JoinSplits{split, pointer<float>(spec.sinks.value), array(output)}, heads);
  return output;
}

}  // namespace conclave::gpu
