#include "core/kernels/ops/attention.h"

#include <ATen/ops/cat.h>

#include "core/kernels/reference/formulas.h"

namespace conclave {
namespace {

reference::Heads heads_of_run(const Tensor& qkv, int64_t first, const CachedRun& run,
                              AttentionSpec spec) {
  spec.length = run.count;
  if (spec.rope.defined()) spec.rope = spec.rope.narrow(0, run.position, run.count);
  return reference::split_heads(qkv.narrow(0, first, run.count), spec);
}

}  // namespace

void AttentionKernel::append(const Tensor& qkv, const AttentionSpec& spec,
                             const KeyValueCache& cache) const {
  for (int64_t first = 0; const CachedRun& run : cache.runs) {
    const reference::Heads heads = heads_of_run(qkv, first, run, spec);
    for (int64_t done = 0, count = 0; done < run.count; done += count) {
      const int64_t row = (run.position + done) % page_tokens;
      count = std::min(run.count - done, page_tokens - row);
      const Tensor& page = run.pages[(run.position + done) / page_tokens];
      if (!page.defined()) continue;
      const Tensor rows = page.narrow(1, row, count);
      rows.narrow(2, 0, spec.head_dim).copy_(heads.keys[0].narrow(1, done, count));
      rows.slice(2, cache.value_column).copy_(heads.values[0].narrow(1, done, count));
    }
    first += run.count;
  }
}

Tensor AttentionKernel::attend(const Tensor& qkv, const AttentionSpec& spec,
                               const KeyValueCache& cache) const {
  std::vector<Tensor> outputs;
  for (int64_t first = 0; const CachedRun& run : cache.runs) {
    const int64_t begin = first_seen(run.position, spec.window);
    const std::span pages = run.pages.subspan(begin / page_tokens);
    const Tensor rows = at::cat(at::TensorList(pages.data(), pages.size()), 1)
                            .narrow(1, begin % page_tokens, run.position + run.count - begin)
                            .unsqueeze(0);
    outputs.push_back(
        reference::attend({heads_of_run(qkv, first, run, spec).queries,
                           rows.narrow(3, 0, spec.head_dim), rows.slice(3, cache.value_column)},
                          spec));
    first += run.count;
  }
  return at::cat(outputs);
}

}  // namespace conclave
