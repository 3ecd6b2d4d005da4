// The forward scan, for training and for generation.

#include <utility>

#include "core/kernels/cpu/recurrent_chunk.h"

namespace conclave::cpu {
namespace {

// Up to this many tokens, a pass over the state for each is faster than a chunk's products.
constexpr int64_t most_single_steps = 8;

class ForwardScan : ChunkScan {
 public:
  ForwardScan(const ScanTask& task, const Matrix& history) : ChunkScan(task, history) {}

  void train(const ScanRecord& record) {
    const int64_t size = task_.heads.size() * state_size_;
    float* states = take(size);
    std::fill_n(states, size, 0.0F);
    for (int64_t begin = 0; begin < length_; begin += chunk_size_) {
      if (begin > 0 && begin % saved_state_interval == 0)
        std::copy_n(states, size, saved_state(record, begin));
      for_each_head(begin, states, record.raw, [&](int64_t head, float* state) {
        read(begin > 0 ? state : nullptr);
        if (chunk_.end < length_) advance(state, state);
        if (shape_.is_delta()) keep(writes_, record.writes, head);
      });
    }
  }

  void generate(float* memory, const Matrix& raw) {
    float* states = memory + task_.heads.begin * state_size_;
    for (int64_t begin = 0; begin < length_; begin += chunk_size_) {
      for_each_head(begin, states, raw, [&](int64_t /*head*/, float* state) {
        if (count() <= most_single_steps && !task_.call.is_chunked) return step_through(state);
        read(state);
        advance(state, state);
      });
    }
  }

 private:
  // Loads a chunk, and has visit(head, state) find each head's O, which it finishes and stores.
  template <class Visit>
  void for_each_head(int64_t begin, float* states, const Matrix& raw, Visit visit) {
    load_keys(begin);
    load_queries();
    has_scores_ = false;
    for (int64_t head = task_.heads.begin; head < task_.heads.end; ++head, states += state_size_) {
      load_values(head);
      load_scalars(head);
      visit(head, states);
      if (const float* skip = pointer<float>(task_.call.skip.value)) {
        loops_.combine({outputs_, all(1).data()}, {values_, all(skip[head]).data()}, outputs_,
                       count(), value_dim_);
      }
      keep(outputs_, raw, head);
    }
  }

  // Finds U and O. A null state is zero.
  void read(float* state) {
    if (!std::exchange(has_scores_, true)) find_scores();
    loops_.weigh_chunk(weights());
    if (state) {
      multiply(dense(queries_, key_dim_), dense(state, value_dim_), dense(outputs_, value_dim_),
               {readers(), value_dim_, key_dim_});
      loops_.combine({outputs_, from_start_.data()}, {}, outputs_, count(), value_dim_);
    } else {
      std::fill_n(outputs_, count() * value_dim_, 0.0F);
    }
    ByToken erased;
    for (int64_t t = 0; t < count(); ++t) erased[t] = -strengths_[t] * from_start_[t];
    const float* recalled = state && shape_.is_delta() ? outputs_ + count() * value_dim_ : nullptr;
    loops_.combine({values_, strengths_.data()}, {recalled, erased.data()}, writes_, count(),
                   value_dim_);
    if (shape_.is_delta())
      loops_.add_triangular(corrections_, Reach::earlier, writes_, writes_, count(), value_dim_);
    loops_.add_triangular(reads_, Reach::earlier, writes_, outputs_, count(), value_dim_);
  }

  void step_through(float* state) {
    for (int64_t t = 0; t < count(); ++t) {
      loops_.step({shape_, queries_ + t * key_dim_, keys() + t * key_dim_, values_ + t * value_dim_,
                   fades_[t], strengths_[t]},
                  state, outputs_ + t * value_dim_);
    }
  }

  void keep(float* rows, const Matrix& target, int64_t head) const {
    simd_.copy(dense(rows, value_dim_), in_chunk(target, head * value_dim_), count(), value_dim_);
  }

  float* const outputs_ = take(2 * scan_chunk * value_dim_);  // and then K·S
  bool has_scores_ = false;
};

}  // namespace

void scan_forward(const ScanTask& task, const ScanRecord& record) {
  ForwardScan(task, {}).train(record);
}

void scan_onward(const ScanTask& task, const RecurrentState& state, const Matrix& raw) {
  ForwardScan(task, matrix(state.history)).generate(pointer<float>(state.memory), raw);
}

}  // namespace conclave::cpu
