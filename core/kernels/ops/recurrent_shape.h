#pragma once

// The sizes of a recurrent layer, and the columns of its input projection. Kernels take this struct
// by value on any device.

#include <cstdint>

#include "core/util/portable.h"

namespace conclave {

// How a token changes a head's state. recurrent.h has the formulas.
enum class Recurrence : std::uint8_t { delta, mamba };

struct RecurrentShape {
  Recurrence rule;
  int64_t heads;      // H: each has a state, a value and a decay
  int64_t key_heads;  // G, which divides H: head h uses the query and key of h / (H / G)
  int64_t key_dim;    // Mamba's state size
  int64_t value_dim;
  int64_t taps;  // of the convolution

  bool operator==(const RecurrentShape&) const = default;

  [[nodiscard]] CONCLAVE_PORTABLE bool is_delta() const { return rule == Recurrence::delta; }
  [[nodiscard]] CONCLAVE_PORTABLE int64_t key_width() const { return key_heads * key_dim; }
  [[nodiscard]] CONCLAVE_PORTABLE int64_t value_width() const { return heads * value_dim; }
  // C: the queries, keys and values together, which pass through the convolution.
  [[nodiscard]] CONCLAVE_PORTABLE int64_t channels() const {
    return 2 * key_width() + value_width();
  }
  // The output is normalised in groups of this size.
  [[nodiscard]] CONCLAVE_PORTABLE int64_t norm_group() const {
    return is_delta() ? value_dim : value_width() / key_heads;
  }

  // A projected row is in the published order:
  //   delta  queries, keys, values, gate, strength, decay
  //   mamba  gate, values, keys, queries, decay      which its authors call z, x, B, C and dt
  [[nodiscard]] CONCLAVE_PORTABLE int64_t projected_width() const { return decay_column() + heads; }
  [[nodiscard]] CONCLAVE_PORTABLE int64_t channels_column() const {
    return is_delta() ? 0 : value_width();
  }
  [[nodiscard]] CONCLAVE_PORTABLE int64_t gate_column() const {
    return is_delta() ? channels() : 0;
  }
  [[nodiscard]] CONCLAVE_PORTABLE int64_t strength_column() const {
    return channels() + value_width();
  }
  [[nodiscard]] CONCLAVE_PORTABLE int64_t decay_column() const {
    return strength_column() + (is_delta() ? heads : 0);
  }

  // Where each part begins among the channels.
  [[nodiscard]] CONCLAVE_PORTABLE int64_t query_channel() const {
    return is_delta() ? 0 : value_width() + key_width();
  }
  [[nodiscard]] CONCLAVE_PORTABLE int64_t key_channel() const {
    return is_delta() ? key_width() : value_width();
  }
  [[nodiscard]] CONCLAVE_PORTABLE int64_t value_channel() const {
    return is_delta() ? 2 * key_width() : 0;
  }
};

// The tuned scans take a document this many tokens at a time, counted from its start.
constexpr int64_t scan_chunk = 64;

// A CPU's forward pass saves the states at this interval within a document. The backward pass
// recomputes those between, so a thread's working memory does not grow with the context.
constexpr int64_t saved_state_interval = 512;

// The delta rule divides each query and key by √(Σx² + this).
constexpr float unit_length_eps = 1e-6F;

// The limits of the settings, which the kernels may rely on.
constexpr int64_t most_taps = 8;
constexpr int64_t most_recurrent_dim = 256;

}  // namespace conclave
