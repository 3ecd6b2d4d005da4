// The backward scan. It takes a document's intervals from the last to the first. In each it
// recomputes the chunks' states from the saved one, and then goes back through the chunks.

#include <numeric>

#include "core/kernels/cpu/recurrent_chunk.h"

namespace conclave::cpu {
namespace {

class BackwardScan : ChunkScan {
 public:
  BackwardScan(const ScanTask& task, const ScanRecord& record, const ScanGradients& gradients)
      : ChunkScan(task, {}), record_(record), gradients_(gradients) {}

  void run() {
    std::fill_n(d_states_, all_states_, 0.0F);
    for (int64_t end = length_; end > 0;) {
      const int64_t first = (end - 1) / saved_state_interval * saved_state_interval;
      const int64_t last = (end - 1) / chunk_size_ * chunk_size_;
      recompute_states(first, last);
      for (int64_t begin = last; begin >= first; begin -= chunk_size_) pass_chunk(begin);
      end = first;
    }
  }

 private:
  // A head's state before the chunk that starts at `token`.
  [[nodiscard]] float* state_at(int64_t token, int64_t head) const {
    return states_ + token % saved_state_interval / chunk_size_ * all_states_ +
           (head - task_.heads.begin) * state_size_;
  }

  void recompute_states(int64_t first, int64_t last) {
    if (first > 0) {
      std::copy_n(saved_state(record_, first), all_states_, states_);
    } else {
      std::fill_n(states_, all_states_, 0.0F);
    }
    for (int64_t begin = first; begin < last; begin += chunk_size_) {
      load_keys(begin);
      for (int64_t head = task_.heads.begin; head < task_.heads.end; ++head) {
        load_writes(head);
        loops_.weigh_chunk(weights(/*has_scores=*/false));
        advance(state_at(begin, head), state_at(chunk_.end, head));
      }
    }
  }

  // With the scalars, and for Mamba the values.
  void load_writes(int64_t head) {
    load_scalars(head);
    if (shape_.is_delta()) {
      simd_.copy(in_chunk(record_.writes, head * value_dim_), by_value(writes_), count(),
                 value_dim_);
    } else {
      load_values(head);
      loops_.combine({values_, strengths_.data()}, {}, writes_, count(), value_dim_);
    }
  }

  void pass_chunk(int64_t begin) {
    load_keys(begin);
    load_queries();
    find_scores();
    std::fill_n(d_queries_, 2 * count() * key_dim_, 0.0F);
    std::fill_n(d_scores_, readers() * scan_chunk, 0.0F);
    for (int64_t head = task_.heads.begin; head < task_.heads.end; ++head) pass_head(head);

    const auto add = [&](const float* d_square, Reach reach, const float* rows, float* target) {
      loops_.add_triangular(d_square, reach, rows, target, count(), key_dim_);
    };
    add(d_scores_, Reach::earlier, keys(), d_queries_);
    add(d_scores_, Reach::later, queries_, d_keys());
    if (shape_.is_delta()) {
      for (const Reach reach : {Reach::earlier, Reach::later})
        add(d_scores_ + count() * scan_chunk, reach, keys(), d_keys());
      loops_.set_length_backward({queries_, query_factors_.data()}, count(), key_dim_,
                                 query_length(), d_queries_);
      loops_.set_length_backward({keys(), key_factors_.data()}, count(), key_dim_, 1, d_keys());
    }
    simd_.copy(by_key(d_queries_), in_chunk(gradients_.queries, key_column_), count(), key_dim_);
    simd_.copy(by_key(d_keys()), in_chunk(gradients_.keys, key_column_), count(), key_dim_);
  }

  void pass_head(int64_t head) {
    float* d_state = d_states_ + (head - task_.heads.begin) * state_size_;
    const Matrix in_place =
        in_chunk(gradients_.projected,
                 shape_.channels_column() + shape_.value_channel() + head * value_dim_);
    simd_.copy(in_place, by_value(d_outputs_), count(), value_dim_);
    load_writes(head);
    loops_.weigh_chunk(weights());

    ByToken d_to_end{};
    if (chunk_.end < length_) {
      pass_advance(d_state, d_to_end);
    } else {
      std::fill_n(d_writes(), count() * value_dim_, 0.0F);
    }
    loops_.add_triangular(reads_, Reach::later, d_outputs_, d_writes(), count(), value_dim_);
    if (shape_.is_delta()) {
      loops_.add_triangular(corrections_, Reach::later, d_writes(), d_writes(), count(),
                            value_dim_);
    }
    multiply(by_value(d_outputs_), by_value(writes_).t(), dense(d_weights_, scan_chunk),
             {readers(), count(), value_dim_});
    ByToken d_log_fades{};
    loops_.weigh_chunk_backward(weights(),
                                {d_weights_, d_to_end.data(), d_scores_, d_log_fades.data()});

    ByToken d_strengths = dots(d_writes(), shape_.is_delta() ? writes_ : values_, value_dim_);
    pass_values(head, in_place);
    if (chunk_.begin > 0) pass_reading(state_at(chunk_.begin, head), d_state, d_log_fades);
    pass_scalars(head, d_log_fades, d_strengths);
  }

  // From S' to U and K.
  void pass_advance(float* d_state, ByToken& d_to_end) {
    multiply(by_key(keys()), by_value(d_state), by_value(d_writes()),
             {count(), value_dim_, key_dim_});
    loops_.combine({d_writes(), to_end_.data()}, {}, d_writes(), count(), value_dim_);
    d_to_end = dots(d_writes(), writes_, value_dim_);
    loops_.combine({writes_, to_end_.data()}, {}, faded_writes_, count(), value_dim_);
    multiply(by_value(faded_writes_), by_value(d_state).t(), by_key(d_keys()),
             {count(), key_dim_, value_dim_}, Write::add);
  }

  void pass_values(int64_t head, const Matrix& d_values) {
    const float* skip = pointer<float>(task_.call.skip.value);
    if (skip) {
      const ByToken d_skips = dots(d_outputs_, values_, value_dim_);
      gradients_.skip[head] += std::accumulate(d_skips.begin(), d_skips.end(), 0.0F);
    }
    loops_.combine({d_writes(), strengths_.data()},
                   {skip ? d_outputs_ : nullptr, all(skip ? skip[head] : 0).data()}, values_,
                   count(), value_dim_);
    simd_.copy(by_value(values_), d_values, count(), value_dim_);
  }

  // From O, U and S' to the state before the chunk, and to the rows that read it. It overwrites the
  // gradients of O and U.
  void pass_reading(float* state, float* d_state, ByToken& d_log_fades) {
    std::array<float, 2 * scan_chunk> factors;
    for (int64_t t = 0; t < count(); ++t) {
      factors[t] = from_start_[t];
      factors[count() + t] = -strengths_[t] * from_start_[t];
    }
    loops_.combine({d_outputs_, factors.data()}, {}, d_outputs_, readers(), value_dim_);
    multiply(by_value(d_outputs_), by_value(state).t(), by_key(d_readers_),
             {readers(), key_dim_, value_dim_});
    simd_.add(by_key(d_readers_), by_key(d_queries_), readers() * key_dim_);

    std::array<float, most_recurrent_dim> sums;
    simd_.dot_rows(by_value(state), by_value(d_state), key_dim_, value_dim_, sums.data());
    const float kept = from_start_[count() - 1];
    float passing = kept * std::accumulate(sums.begin(), sums.begin() + key_dim_, 0.0F);
    simd_.dot_rows(by_key(d_readers_), by_key(queries_), readers(), key_dim_, sums.data());
    for (int64_t t = count() - 1; t >= 0; --t) {
      passing += sums[t] + (shape_.is_delta() ? sums[count() + t] : 0);
      d_log_fades[t] += passing;
    }

    loops_.fade(d_state, kept, d_state, state_size_);
    multiply(by_key(queries_).t(), by_value(d_outputs_), by_value(d_state),
             {key_dim_, value_dim_, readers()}, Write::add);
  }

  // Under the delta rule, `d_strengths` is of the logarithms. It is overwritten.
  void pass_scalars(int64_t head, const ByToken& d_log_fades, ByToken& d_strengths) const {
    ByToken d_decays;
    float d_log_rate = 0;
    float d_bias = 0;
    for (int64_t t = 0; t < count(); ++t) {
      const float d_step = (shape_.is_delta() ? 0 : d_strengths[t]) - d_log_fades[t] * rate_;
      d_decays[t] = -d_step * std::expm1(-steps_[t]);  // softplus has the slope 1 − exp(−Δ)
      d_bias += d_decays[t];
      d_log_rate += d_log_fades[t] * log_fades_[t];
      d_strengths[t] *= 1 - strengths_[t];
    }
    gradients_.log_rate[head] += d_log_rate;
    gradients_.decay_bias[head] += d_bias;
    const auto keep = [&](ByToken& values, int64_t column) {
      simd_.copy(dense(values.data(), 1), in_chunk(gradients_.projected, column + head), count(),
                 1);
    };
    keep(d_decays, shape_.decay_column());
    if (shape_.is_delta()) keep(d_strengths, shape_.strength_column());
  }

  [[nodiscard]] ByToken dots(float* a, float* b, int64_t width) const {
    ByToken sums{};
    simd_.dot_rows(dense(a, width), dense(b, width), count(), width, sums.data());
    return sums;
  }
  [[nodiscard]] Matrix by_key(float* rows) const { return dense(rows, key_dim_); }
  [[nodiscard]] Matrix by_value(float* rows) const { return dense(rows, value_dim_); }
  [[nodiscard]] float* d_keys() const { return d_queries_ + count() * key_dim_; }
  [[nodiscard]] float* d_writes() const { return d_outputs_ + count() * value_dim_; }

  const ScanRecord record_;
  const ScanGradients gradients_;
  const int64_t all_states_ = task_.heads.size() * state_size_;
  float* const d_outputs_ = take(2 * scan_chunk * value_dim_);  // and then U's
  float* const d_states_ = take(all_states_);
  float* const states_ =
      take(ceil_div(std::min(length_, saved_state_interval), chunk_size_) * all_states_);
  float* const d_queries_ = take(2 * scan_chunk * key_dim_);  // and then the keys'
  float* const d_readers_ = take(2 * scan_chunk * key_dim_);  // one head's share, through its state
  float* const d_scores_ = take(2 * square);
  float* const d_weights_ = take(2 * square);
};

}  // namespace

void scan_backward(const ScanTask& task, const ScanRecord& record, const ScanGradients& gradients) {
  BackwardScan(task, record, gradients).run();
}

}  // namespace conclave::cpu
