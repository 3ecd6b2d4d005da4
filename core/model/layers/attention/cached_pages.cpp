#include "core/model/layers/attention/cached_pages.h"

namespace conclave {

bool CachedPages::rewind(int64_t length) {
  pages_.resize(ceil_div(length, page_tokens));
  const int64_t first = first_page_for(length);
  return first >= std::ssize(pages_) || pages_[first].defined();
}

KeyValueCache CachedPages::open(std::span<const MixerRun> runs, const Batch& batch,
                                const Tensor& like, const AttentionSpec& spec,
                                int64_t value_column) {
  KeyValueCache cache{*batch.device, {}, batch.positions, value_column};
  for (const auto& [state, position, count] : runs) {
    auto& own = static_cast<CachedPages&>(*state);
    own.pages_.resize(ceil_div(position + count, page_tokens));
    // A prompt attends without its cache, so it needs only what the next token will see.
    const int64_t first = position == 0 ? own.first_page_for(count) : position / page_tokens;
    for (Tensor& page : std::span(own.pages_).subspan(first)) {
      if (!page.defined()) {
        page = like.new_empty({spec.kv_heads, page_tokens, value_column + spec.value_dim});
      } else if (page.use_count() > 1) {
        page = page.clone();
      }
    }
    cache.runs.push_back({position, count, own.pages_});
  }
  return cache;
}

void CachedPages::close(std::span<const MixerRun> runs) {
  for (const auto& [state, position, count] : runs) {
    auto& own = static_cast<CachedPages&>(*state);
    for (int64_t i = own.first_page_for(position); i < own.first_page_for(position + count); ++i)
      own.pages_[i].reset();
  }
}

}  // namespace conclave
