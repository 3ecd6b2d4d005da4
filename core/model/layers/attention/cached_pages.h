#pragma once

#include "core/kernels/ops/attention.h"
#include "core/model/batch.h"

namespace conclave {

// An attention layer's cache of one sequence. Forks share their pages, and a page is copied only
// when one of them adds to it. Pages that the window has left are freed.
class CachedPages : public MixerState {
 public:
  explicit CachedPages(int64_t window) : window_(window) {}

  [[nodiscard]] std::unique_ptr<MixerState> fork() const override {
    return std::make_unique<CachedPages>(*this);
  }
  [[nodiscard]] bool rewind(int64_t length) override;

  // Makes room for the runs' tokens, in pages like `like` that suit `spec`. The runs' states must
  // be of this class.
  static KeyValueCache open(std::span<const MixerRun> runs, const Batch& batch, const Tensor& like,
                            const AttentionSpec& spec, int64_t value_column);
  // Call it once those tokens have attended.
  static void close(std::span<const MixerRun> runs);

 private:
  [[nodiscard]] int64_t first_page_for(int64_t position) const {
    return first_seen(position, window_) / page_tokens;
  }

  int64_t window_;
  std::vector<Tensor> pages_;
};

}  // namespace conclave
