#pragma once

// What the kernels of the recurrent layers share. ops/recurrent.h has the formulas for one token.
// Within a chunk, let G be the running sum of the logarithms of the fades, D[i][j] = exp(G[i] −
// G[j]) for j ≤ i, β the strength or Δ, and S the state that the chunk starts with. Then
//
//   P = Q·Kᵀ ∘ D                 L = β ∘ K·Kᵀ ∘ D, below the diagonal
//   U = β ∘ V for Mamba          U = (I + L)⁻¹·(β ∘ (V − exp(G) ∘ K·S)) under the delta rule
//   O = exp(G) ∘ Q·S + P·U       the next S = exp(G[last])·S + Kᵀ·(exp(G[last] − G) ∘ U)
//
// Only U and S have to go through a document in order. All else is done for all chunks at once.

#include "core/kernels/ops/recurrent_shape.h"
#include "core/kernels/warp/matrix_product.h"

namespace conclave::warp {

static_assert(scan_chunk == square);

struct ScanChunk {
  int64_t first_token;
  int tokens;  // 0 for a chunk that no document uses
};

// The fp32 values that each head has for each token of a chunk.
enum class Scalar : std::uint8_t {
  log_fade,
  total,       // G
  strength,    // β
  from_start,  // exp(G)
  to_end,      // exp(G[last] − G)
  d_total,     // these two are for the backward pass
  d_to_end,
  count,
};

// Chunked tensors are padded with zeros to 64 tokens, and to multiples of 64 columns.
struct Scan {
  RecurrentShape shape;
  int32_t key_stride;
  int32_t value_stride;
  int32_t tokens;
  int32_t documents;
  const int32_t* starts;     // as in DocumentLayout; both are null for sequences of one length
  const int32_t* positions;  // of each token

  Array projected;
  const float* log_rate;
  const float* decay_bias;
  const float* skip;

  Array channels;  // [N, C]: after the convolution, and before SiLU
  Array mixed;     // [N, H·value_dim]: O
  Array q, k;      // [chunks, G, 64, key_stride]
  Array v, u;      // [chunks, H, 64, value_stride], as is the next
  Array faded_u;   // exp(G[last] − G) ∘ U
  Array p;         // [chunks, H, 64, 64], as are the next two
  Array inverse;   // (I + L)⁻¹
  float* lower;    // L
  Array states;    // [chunks, H, key_stride, value_stride]
  float* running;  // [documents, H, key_stride, value_stride]
  float* scalars;  // [chunks, H, Scalar::count, 64]

  [[nodiscard]] CONCLAVE_PORTABLE int32_t length() const { return tokens / documents; }
  [[nodiscard]] CONCLAVE_PORTABLE int32_t position(int64_t token) const {
    return positions ? positions[token] : static_cast<int32_t>(token) % length();
  }
  [[nodiscard]] CONCLAVE_PORTABLE int32_t start(int32_t document) const {
    return starts ? starts[document] : document * length();
  }
  // Each packed document has room for one more chunk, so that no sum over the others is needed.
  [[nodiscard]] CONCLAVE_PORTABLE int32_t first_chunk(int32_t document) const {
    return starts ? starts[document] / square + document : document * chunks_in(0);
  }
  [[nodiscard]] CONCLAVE_PORTABLE int32_t chunks_in(int32_t document) const {
    return (start(document + 1) - start(document) + square - 1) / square;
  }

  [[nodiscard]] CONCLAVE_PORTABLE ScanChunk chunk(int32_t index) const {
    int32_t document = 0;
    for (int32_t end = documents; end - document > 1;) {
      const int32_t middle = (document + end) / 2;
      (first_chunk(middle) <= index ? document : end) = middle;
    }
    const int32_t first = start(document) + (index - first_chunk(document)) * square;
    const int32_t left = start(document + 1) - first;
    return {first, left < 0 ? 0 : static_cast<int>(smaller(left, square))};
  }

  // `unit` is chunk · H + head.
  [[nodiscard]] CONCLAVE_PORTABLE Matrix keys(const Array& all, int32_t unit) const {
    return own_keys(all, unit / static_cast<int32_t>(shape.heads / shape.key_heads));
  }
  [[nodiscard]] CONCLAVE_PORTABLE Matrix own_keys(const Array& all, int64_t index) const {
    return {all.from(index * square * key_stride), key_stride};
  }
  [[nodiscard]] CONCLAVE_PORTABLE Matrix values(const Array& all, int64_t unit) const {
    return {all.from(unit * square * value_stride), value_stride};
  }
  [[nodiscard]] CONCLAVE_PORTABLE static Matrix pairs(const Array& all, int64_t unit) {
    return {all.from(unit * square * square), square};
  }
  [[nodiscard]] CONCLAVE_PORTABLE Matrix state(const Array& all, int64_t index) const {
    return {all.from(index * key_stride * value_stride), value_stride};
  }
  [[nodiscard]] CONCLAVE_PORTABLE float* scalar(Scalar which, int64_t unit) const {
    return scalars + (unit * static_cast<int>(Scalar::count) + static_cast<int>(which)) * square;
  }

  // Eight columns of a row of D, which has ones on its diagonal unless it `is_strict`.
  [[nodiscard]] CONCLAVE_PORTABLE Pack decays(int32_t unit, int row, int column,
                                              bool is_strict) const {
    const float* total = scalar(Scalar::total, unit);
    const Pack earlier = Array(total).load_aligned(column);
    const float own = total[row];
    return make_pack([&](int i) {
      return column + i < row + (is_strict ? 0 : 1) ? fast_exp(own - earlier[i]) : 0.0F;
    });
  }

  // What softplus turns into Δ.
  [[nodiscard]] CONCLAVE_PORTABLE float decay_logit(int64_t token, int head) const {
    return projected.at(token * shape.projected_width() + shape.decay_column() + head) +
           decay_bias[head];
  }

  // The kernels that go through a document have a warp for each head and 64 of its values.
  struct Strand {
    int32_t index;  // document · H + head
    int32_t first_unit;
    int32_t last_unit;
    int32_t column;
  };
  [[nodiscard]] CONCLAVE_PORTABLE int64_t strands() const {
    return documents * shape.heads * (value_stride / square);
  }
  [[nodiscard]] CONCLAVE_PORTABLE Strand strand(int64_t warp) const {
    const auto heads = static_cast<int32_t>(shape.heads);
    const int32_t tiles = value_stride / square;
    const int32_t index = static_cast<int32_t>(warp) / tiles;
    const int32_t first = first_chunk(index / heads) * heads + index % heads;
    return {index, first, first + (chunks_in(index / heads) - 1) * heads,
            static_cast<int32_t>(warp) % tiles * square};
  }
};

}  // namespace conclave::warp
