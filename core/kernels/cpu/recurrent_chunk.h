#pragma once

// What the forward and backward scans share: a chunk's inputs, and its effect on a state.
//
// Within a chunk, with a row for each token, and S the state before it:
//   U  = strength·(V − from_start·K·S) + corrections·U      for Mamba, strength·V
//   O  = from_start·Q·S + reads·U
//   S' = from_start[last]·S + Kᵀ·(to_end·U)

#include <array>
#include <cmath>

#include "core/kernels/cpu/recurrent_scan.h"

namespace conclave::cpu {

class ChunkScan {
 public:
  ChunkScan(const ChunkScan&) = delete;
  ChunkScan& operator=(const ChunkScan&) = delete;

 protected:
  using ByToken = std::array<float, scan_chunk>;
  static constexpr int64_t square = scan_chunk * scan_chunk;

  // `history` may be empty.
  ChunkScan(const ScanTask& task, const Matrix& history);
  ~ChunkScan() = default;

  // Working memory, which this thread's next scan reuses.
  float* take(int64_t floats);

  // Moves to the chunk that starts at this token of the document, and loads its keys.
  void load_keys(int64_t begin);
  void load_queries();
  void find_scores();
  // These take a head's number in the layer.
  void load_values(int64_t head);
  void load_scalars(int64_t head);

  // after = S', from the U in writes_.
  void advance(const float* before, float* after);
  // `right` has the extent's depth in rows.
  void multiply(const Matrix& left, const Matrix& right, const Matrix& out, const GemmShape& extent,
                Write write = Write::replace) const;

  // The chunk's rows of a matrix that has all tokens, from this column on.
  [[nodiscard]] Matrix in_chunk(const Matrix& all, int64_t column) const {
    return all.from(task_.tokens.begin + chunk_.begin, column);
  }
  // Where the state before this token of the document is saved. No two documents' slots coincide,
  // since none is saved in a document's first interval.
  [[nodiscard]] float* saved_state(const ScanRecord& record, int64_t token) const {
    const int64_t slot = (task_.tokens.begin + token) / saved_state_interval - 1;
    return record.states + (slot * shape_.heads + task_.heads.begin) * state_size_;
  }
  [[nodiscard]] int64_t count() const { return chunk_.size(); }
  // The rows that read the state: the queries, and under the delta rule the keys that follow them.
  [[nodiscard]] int64_t readers() const { return (shape_.is_delta() ? 2 : 1) * count(); }
  [[nodiscard]] float* keys() const { return queries_ + count() * key_dim_; }
  [[nodiscard]] float query_length() const { return 1 / std::sqrt(static_cast<float>(key_dim_)); }
  // Without scores, only from_start_ and to_end_ are found.
  [[nodiscard]] ChunkWeights weights(bool has_scores = true);

  static ByToken all(float value) {
    ByToken values;
    values.fill(value);
    return values;
  }

  const ScanTask task_;
  const Routines& simd_ = task_.simd;
  const RecurrentRoutines& loops_ = *simd_.recurrent;
  const RecurrentShape shape_ = task_.call.shape;
  const int64_t key_dim_ = shape_.key_dim;
  const int64_t value_dim_ = shape_.value_dim;
  const int64_t state_size_ = key_dim_ * value_dim_;
  const int64_t length_ = task_.tokens.size();
  const int64_t key_column_ = task_.heads.begin / (shape_.heads / shape_.key_heads) * key_dim_;
  // Work within a chunk grows with its size, so it is the smallest that suits the products' tiles.
  const int64_t chunk_size_ = std::clamp(simd_.panel_width, scan_chunk / 2, scan_chunk);
  const Gemm gemm_{simd_, simd_.multiplies_bf16 ? task_.projected.type : Type::fp32};
  size_t buffers_taken_ = 0;

  Range chunk_{};
  float* const queries_ = take(2 * scan_chunk * key_dim_);  // and then the keys
  float* const scores_ = take(2 * square);
  ByToken query_factors_{}, key_factors_{};

  // Of one head.
  float* const values_ = take(scan_chunk * value_dim_);
  float* const writes_ = take(scan_chunk * value_dim_);
  float* const faded_writes_ = take(scan_chunk * value_dim_);
  float* const decays_ = take(square);
  float* const reads_ = take(square);
  float* const corrections_ = take(square);
  float rate_ = 0;
  ByToken steps_{}, log_fades_{}, fades_{}, strengths_{}, from_start_{}, to_end_{};

 private:
  Convolution query_conv_{}, key_conv_{};
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): each is set before it is read.
  std::array<Convolution, heads_per_scan> value_convs_{};
};

}  // namespace conclave::cpu
