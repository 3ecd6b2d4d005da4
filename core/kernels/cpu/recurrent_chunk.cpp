#include "core/kernels/cpu/recurrent_chunk.h"

#include <deque>

namespace conclave::cpu {

Convolution convolution_of(const RecurrentCall& call, Range channels, const Matrix& projected,
                           Range tokens, float* weights) {
  const int64_t taps = call.shape.taps;
  const int64_t width = channels.size();
  const float* by_channel = pointer<float>(call.conv.value) + channels.begin * taps;
  for (int64_t tap = 0; tap < taps; ++tap) {
    for (int64_t i = 0; i < width; ++i) weights[tap * width + i] = by_channel[i * taps + tap];
  }
  if (const float* bias = pointer<float>(call.conv_bias.value)) {
    std::copy_n(bias + channels.begin, width, weights + taps * width);
  } else {
    std::fill_n(weights + taps * width, width, 0.0F);
  }
  return {weights, taps, width, tokens.size(),
          projected.from(tokens.begin, call.shape.channels_column() + channels.begin)};
}

ChunkScan::ChunkScan(const ScanTask& task, const Matrix& history) : task_(task) {
  const int64_t rows = shape_.taps + 1;
  float* room = take(rows * (2 * key_dim_ + heads_per_scan * value_dim_));
  const auto convolution = [&](int64_t first, int64_t width) {
    Convolution conv =
        convolution_of(task.call, {first, first + width}, task.projected, task.tokens, room);
    if (history.data) conv.history = history.from(0, first);
    room += rows * width;
    return conv;
  };
  query_conv_ = convolution(shape_.query_channel() + key_column_, key_dim_);
  key_conv_ = convolution(shape_.key_channel() + key_column_, key_dim_);
  for (int64_t i = 0; i < task.heads.size(); ++i) {
    value_convs_[i] =
        convolution(shape_.value_channel() + (task.heads.begin + i) * value_dim_, value_dim_);
  }
}

float* ChunkScan::take(int64_t floats) {
  thread_local std::deque<Scratch> buffers;
  if (buffers_taken_ == buffers.size()) buffers.emplace_back();
  return buffers[buffers_taken_++].reserve(floats);
}

void ChunkScan::load_keys(int64_t begin) {
  chunk_ = {begin, std::min(length_, begin + chunk_size_)};
  loops_.convolve(key_conv_, chunk_, keys());
  if (shape_.is_delta()) loops_.set_length(keys(), count(), key_dim_, 1, key_factors_.data());
}

void ChunkScan::load_queries() {
  loops_.convolve(query_conv_, chunk_, queries_);
  if (shape_.is_delta())
    loops_.set_length(queries_, count(), key_dim_, query_length(), query_factors_.data());
}

void ChunkScan::find_scores() {
  multiply(dense(queries_, key_dim_), dense(keys(), key_dim_).t(), dense(scores_, scan_chunk),
           {readers(), count(), key_dim_});
}

void ChunkScan::load_values(int64_t head) {
  loops_.convolve(value_convs_[head - task_.heads.begin], chunk_, values_);
}

void ChunkScan::load_scalars(int64_t head) {
  const auto load = [&](int64_t column, ByToken& target) {
    simd_.copy(in_chunk(task_.projected, column + head), dense(target.data(), 1), count(), 1);
  };
  load(shape_.decay_column(), steps_);
  if (shape_.is_delta()) load(shape_.strength_column(), strengths_);
  // The bounds keep every product finite, and change no fade that fp32 could add to anything.
  rate_ = std::exp(std::min(pointer<float>(task_.call.log_rate.value)[head], 88.0F));
  const float bias = pointer<float>(task_.call.decay_bias.value)[head];
  for (int64_t t = 0; t < count(); ++t) {
    const float x = steps_[t] + bias;
    steps_[t] = x > 20 ? x : std::log1p(std::exp(x));
    log_fades_[t] = std::max(-steps_[t] * rate_, -44.0F);
    fades_[t] = std::exp(log_fades_[t]);
    strengths_[t] = shape_.is_delta() ? 1 / (1 + std::exp(-strengths_[t])) : steps_[t];
  }
}

ChunkWeights ChunkScan::weights(bool has_scores) {
  return {.tokens = count(),
          .fades = fades_.data(),
          .strengths = shape_.is_delta() ? strengths_.data() : nullptr,
          .scores = has_scores ? scores_ : nullptr,
          .decays = decays_,
          .reads = reads_,
          .corrections = corrections_,
          .from_start = from_start_.data(),
          .to_end = to_end_.data()};
}

void ChunkScan::advance(const float* before, float* after) {
  loops_.combine({writes_, to_end_.data()}, {}, faded_writes_, count(), value_dim_);
  loops_.fade(before, from_start_[count() - 1], after, state_size_);
  multiply(dense(keys(), key_dim_).t(), dense(faded_writes_, value_dim_), dense(after, value_dim_),
           {key_dim_, value_dim_, count()}, Write::add);
}

void ChunkScan::multiply(const Matrix& left, const Matrix& right, const Matrix& out,
                         const GemmShape& extent, Write write) const {
  thread_local Scratch packed;
  gemm_.multiply(left, gemm_.pack(right, extent.depth, extent.columns, packed), out, extent, write);
}

}  // namespace conclave::cpu
