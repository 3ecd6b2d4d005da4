#pragma once

// Attention on the pages of a key-value cache, for the new tokens of many sequences.

#include <cfloat>

#include "core/kernels/ops/page_size.h"
#include "core/kernels/warp/pack.h"

namespace conclave::warp {

struct Pages {
  const int32_t* positions;  // [N]
  // For each token, the index in this table of its sequence's page 0. Then the pages' addresses.
  const int64_t* table;
  bool is_bf16;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t value_dim;
  int64_t value_column;

  [[nodiscard]] CONCLAVE_PORTABLE int64_t width() const { return value_column + value_dim; }

  // It does not exist if the page is undefined.
  [[nodiscard]] CONCLAVE_PORTABLE Array page(int64_t token, int64_t index) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<const void*>(table[table[token] + index]), is_bf16};
  }
};

// There is one warp per token and key-value head.
struct AppendToPages : Pages {
  Array keys;
  int64_t key_stride;  // between tokens, as is the next
  Array values;
  int64_t value_stride;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t token = warp / kv_heads;
    const int64_t head = warp % kv_heads;
    const Array own = page(token, positions[token] / page_tokens);
    if (!own.exists()) return;
    const Array row = own.from((head * page_tokens + positions[token] % page_tokens) * width());
    for_each_pack(head_dim, lanes, [&](int64_t at, int64_t count) {
      row.store(at, count, keys.load(token * key_stride + head * head_dim + at, count));
    });
    if (value_column < head_dim) return;
    for_each_pack(value_dim, lanes, [&](int64_t at, int64_t count) {
      row.store(value_column + at, count,
                values.load(token * value_stride + head * value_dim + at, count));
    });
  }
};

// Each query head deals its pages out to `splits` warps by their index, so its sums do not depend
// on the batch. A warp's record is its highest score, its sum, a page's scores and its output.
struct PageRecords : Pages {
  static constexpr int64_t splits = 16;
  static constexpr int64_t first_score = pack_size;
  static constexpr int64_t first_output = first_score + page_tokens;

  int64_t heads;
  int64_t window;
  float* records;

  [[nodiscard]] CONCLAVE_PORTABLE int64_t record_size() const {
    return first_output + round_up(value_dim, pack_size);
  }
};

// There is one warp per token, head and split.
struct AttendToPages : PageRecords {
  Array queries;
  int64_t query_stride;
  float scale;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const int64_t token = warp / splits / heads;
    const int64_t head = warp / splits % heads;
    const int64_t end = positions[token] + 1;
    const int64_t first = window > 0 && end > window ? end - window : 0;
    const Array query = queries.from(token * query_stride + head * head_dim);
    float* record = records + warp * record_size();
    float* scores = record + first_score;
    const Array mixed(record + first_output);
    float highest = -FLT_MAX;
    float sum = 0;
    for (int64_t index = warp % splits; index * page_tokens < end; index += splits) {
      const int64_t skipped = first > index * page_tokens ? first - index * page_tokens : 0;
      const int64_t keys = smaller(page_tokens, end - index * page_tokens) - skipped;
      if (keys <= 0) continue;
      const Array rows =
          page(token, index).from((head / (heads / kv_heads) * page_tokens + skipped) * width());
      const float before = highest;
      for (int64_t key = lanes.index(); key < keys; key += Lanes::count) {
        float score = 0;
        for (int64_t at = 0; at < head_dim; at += pack_size)
          score +=
              sum_of(query.load(at, head_dim - at) * rows.load(key * width() + at, head_dim - at));
        scores[key] = score *= scale;
        highest = score > highest ? score : highest;
      }
      highest = lanes.max(highest);
      float own = 0;
      for (int64_t key = lanes.index(); key < keys; key += Lanes::count)
        own += scores[key] = expf(scores[key] - highest);
      const float factor = expf(before - highest);
      const bool has_terms = sum > 0;
      sum = sum * factor + lanes.sum(own);
      lanes.sync();
      for_each_pack(value_dim, lanes, [&](int64_t at, int64_t count) {
        Pack total = has_terms ? mixed.load_aligned(at) * factor : Pack{};
        for (int64_t key = 0; key < keys; ++key)
          total = total + rows.load(key * width() + value_column + at, count) * scores[key];
        mixed.store_aligned(at, total);
      });
      lanes.sync();
    }
    if (lanes.index() != 0) return;
    record[0] = highest;
    record[1] = sum;
  }
};

// There is one warp per token and head.
struct JoinSplits : PageRecords {
  const float* sinks;  // may be null
  Array output;

  template <class Lanes>
  CONCLAVE_PORTABLE void operator()(int64_t warp, Lanes lanes) const {
    const float* first = records + warp * splits * record_size();
    const float* end = first + splits * record_size();
    float highest = sinks ? sinks[warp % heads] : -FLT_MAX;
    for (const float* record = first; record < end; record += record_size())
      highest = record[0] > highest ? record[0] : highest;
    for_each_pack(value_dim, lanes, [&](int64_t at, int64_t count) {
      float sum = sinks ? expf(sinks[warp % heads] - highest) : 0;
      Pack total{};
      for (const float* record = first; record < end; record += record_size()) {
        if (record[1] == 0) continue;
        const float factor = expf(record[0] - highest);
        sum += record[1] * factor;
        total = total + Array(record + first_output).load_aligned(at) * factor;
      }
      output.store(warp * value_dim + at, count, total * fast_inverse(sum));
    });
  }
};

}  // namespace conclave::warp
