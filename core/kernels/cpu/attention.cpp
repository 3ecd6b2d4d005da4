// CPU attention. Each task handles one key-value head of one sequence or document, one block of
// queries at a time. So a block's scores stay in cache, and the keys that are in the future or
// before the window are skipped.

#include "core/kernels/cpu/kernels.h"

namespace conclave::cpu {
namespace {

constexpr int64_t query_block = 48;  // a multiple of the GEMM's tile_rows

// The first token of each sequence or document, and then the number of tokens.
std::vector<int64_t> starts_of(const AttentionSpec& spec, int64_t tokens) {
  std::vector<int64_t> starts{0};
  for (size_t i = 0; starts.back() < tokens; ++i) {
    starts.push_back(starts.back() + (spec.documents ? spec.documents->lengths[i] : spec.length));
  }
  return starts;
}

// Locates one task's key-value head and its query heads within tensors of shape [N, heads·h].
class HeadGroup {
 public:
  HeadGroup(const AttentionSpec& spec, const std::vector<int64_t>& starts, int64_t task)
      : spec_(spec),
        sequence_(task / spec.kv_heads),
        kv_head_(task % spec.kv_heads),
        start_(starts[sequence_]) {
    spec_.length = starts[sequence_ + 1] - start_;
  }

  // With this sequence's own length.
  [[nodiscard]] const AttentionSpec& spec() const { return spec_; }

  [[nodiscard]] Range query_heads() const {
    const int64_t count = spec_.heads / spec_.kv_heads;
    return {kv_head_ * count, (kv_head_ + 1) * count};
  }

  [[nodiscard]] Matrix queries(const Tensor& qkv, int64_t head) const {
    return from_column(qkv, head * spec_.head_dim);
  }

  [[nodiscard]] Matrix keys(const Tensor& qkv) const {
    return queries(qkv, spec_.heads + kv_head_);
  }

  [[nodiscard]] Matrix values(const Tensor& qkv) const {
    return from_column(
        qkv, (spec_.heads + spec_.kv_heads) * spec_.head_dim + kv_head_ * spec_.value_dim);
  }

  [[nodiscard]] Matrix output(const Tensor& all, int64_t head) const {
    return from_column(all, head * spec_.value_dim);
  }

  // `all` is [sequences, H].
  [[nodiscard]] float& d_sink(const Tensor& all, int64_t head) const {
    return pointer<float>(all)[sequence_ * spec_.heads + head];
  }

  // log_sums has [H, length] for each sequence.
  [[nodiscard]] float* log_sums(const Tensor& log_sums, int64_t index) const {
    return pointer<float>(log_sums) + start_ * spec_.heads + index * spec_.length;
  }

 private:
  [[nodiscard]] Matrix from_column(const Tensor& tensor, int64_t column) const {
    return matrix(tensor).from(start_, column);
  }

  AttentionSpec spec_;
  int64_t sequence_;
  int64_t kv_head_;
  int64_t start_;
};

// One thread's working memory.
struct Workspace {
  Scratch queries, keys, scores, d_scores, d_queries, d_keys, d_values;
  Scratch packed_keys_t, packed_keys, packed_values;
};

Workspace& workspace() {
  thread_local Workspace memory;
  return memory;
}

HeadArgs head_args(const AttentionSpec& spec, const Weight& norm, float scale) {
  return {spec.length,
          spec.head_dim,
          pointer<float>(norm.value),
          pointer<float>(spec.rope),
          spec.eps,
          scale,
          spec.rope.defined() ? spec.rope.size(1) : 0};
}

// The scores' factor is folded into the queries.
HeadArgs query_args(const AttentionSpec& spec) {
  const auto size = static_cast<float>(spec.head_dim);
  const bool is_usual = spec.scale == 1 / std::sqrt(static_cast<double>(size));
  // The usual factor is worked out in fp32, which keeps the bits of stored reproducible runs.
  return head_args(spec, spec.query_norm,
                   is_usual ? 1 / std::sqrt(size) : static_cast<float>(spec.scale));
}

int64_t score_stride(int64_t length) { return round_up(length, 32) + 16; }

class Attention final : public AttentionKernel {
 public:
  explicit Attention(const Routines& simd) : simd_(simd) {}

  AttentionOutput forward(const Tensor& qkv, const AttentionSpec& spec) const override {
    const std::vector<int64_t> starts = starts_of(spec, qkv.size(0));
    const int64_t sequences = std::ssize(starts) - 1;
    AttentionOutput attended{qkv.new_empty({qkv.size(0), spec.heads * spec.value_dim}),
                             {allocate(qkv, {qkv.size(0) * spec.heads}, at::kFloat)}};
    parallel_tasks(sequences * spec.kv_heads,
                   [&](int64_t task) { forward_group({spec, starts, task}, qkv, attended); });
    return attended;
  }

  Tensor backward(const Tensor& d_output, const Tensor& qkv, const AttentionOutput& attended,
                  const AttentionSpec& spec) const override {
    const std::vector<int64_t> starts = starts_of(spec, qkv.size(0));
    const int64_t sequences = std::ssize(starts) - 1;
    const int64_t tasks = sequences * spec.kv_heads;
    const Gradients gradients{d_output, qkv.new_empty(qkv.sizes()),
                              qkv.new_zeros({tasks, spec.head_dim}, at::kFloat),
                              qkv.new_zeros({tasks, spec.head_dim}, at::kFloat),
                              qkv.new_zeros({sequences, spec.heads}, at::kFloat)};
    parallel_tasks(tasks, [&](int64_t task) {
      backward_group(task, {spec, starts, task}, qkv, attended, gradients);
    });
    if (spec.query_norm.is_trained()) add_rows(simd_, gradients.query_norms, spec.query_norm.grad);
    if (spec.key_norm.is_trained()) add_rows(simd_, gradients.key_norms, spec.key_norm.grad);
    if (spec.sinks.is_trained()) add_rows(simd_, gradients.sinks, spec.sinks.grad);
    return gradients.qkv;
  }

 private:
  struct Gradients {
    Tensor output;
    Tensor qkv;
    Tensor query_norms;  // [tasks, h]
    Tensor key_norms;
    Tensor sinks;  // [sequences, H]
  };

  // The block of scores of the queries from `begin` on. Its first key starts a packed panel.
  [[nodiscard]] ScoreBlock block_at(int64_t begin, int64_t head, float* scores,
                                    const AttentionSpec& spec) const {
    const int64_t earliest = spec.window > 0 ? std::max<int64_t>(0, begin - spec.window + 1) : 0;
    return {scores,
            score_stride(spec.length),
            {begin, std::min(spec.length, begin + query_block)},
            earliest / simd_.panel_width * simd_.panel_width,
            spec.window,
            spec.sinks.defined() ? pointer<float>(spec.sinks.value) + head : nullptr};
  }

  Matrix prepare(const HeadArgs& args, const Matrix& head, Scratch& storage) const {
    float* prepared = storage.reserve(args.length * args.head_dim);
    simd_.prepare_head(args, head, prepared);
    return dense(prepared, args.head_dim);
  }

  void forward_group(const HeadGroup& group, const Tensor& qkv,
                     const AttentionOutput& attended) const {
    const AttentionSpec& spec = group.spec();
    const Gemm gemm{simd_, type_of(qkv)};
    const int64_t length = spec.length;
    const int64_t dim = spec.head_dim;
    const int64_t stride = score_stride(length);
    Workspace& memory = workspace();
    const Matrix keys = prepare(head_args(spec, spec.key_norm, 1), group.keys(qkv), memory.keys);
    const Packed keys_t = gemm.pack(keys.t(), dim, length, memory.packed_keys_t);
    const Packed values =
        gemm.pack(group.values(qkv), length, spec.value_dim, memory.packed_values);
    float* scores = memory.scores.reserve(query_block * stride);

    for (int64_t head = group.query_heads().begin; head < group.query_heads().end; ++head) {
      const Matrix queries = prepare(query_args(spec), group.queries(qkv, head), memory.queries);
      const Matrix output = group.output(attended.output, head);
      for (int64_t begin = 0; begin < length; begin += query_block) {
        const ScoreBlock block = block_at(begin, head, scores, spec);
        const int64_t rows = block.positions.size();
        gemm.multiply(queries.from(begin), gemm.from(keys_t, 0, block.first_key),
                      dense(scores, stride), {rows, block.columns(), dim});
        simd_.softmax(block, group.log_sums(attended.saved[0], head));
        gemm.multiply(dense(scores, stride), gemm.from(values, block.first_key, 0),
                      output.from(begin), {rows, spec.value_dim, block.columns()});
      }
    }
  }

  void backward_group(int64_t task, const HeadGroup& group, const Tensor& qkv,
                      const AttentionOutput& attended, const Gradients& gradients) const {
    const AttentionSpec& spec = group.spec();
    const Gemm gemm{simd_, type_of(qkv)};
    const int64_t length = spec.length;
    const int64_t dim = spec.head_dim;
    const int64_t stride = score_stride(length);
    Workspace& memory = workspace();
    const int64_t value_dim = spec.value_dim;
    const HeadArgs key_args = head_args(spec, spec.key_norm, 1);
    const Matrix keys = prepare(key_args, group.keys(qkv), memory.keys);
    const Packed keys_t = gemm.pack(keys.t(), dim, length, memory.packed_keys_t);
    const Packed packed_keys = gemm.pack(keys, length, dim, memory.packed_keys);
    const Packed values_t =
        gemm.pack(group.values(qkv).t(), value_dim, length, memory.packed_values);
    float* scores = memory.scores.reserve(query_block * stride);
    float* d_scores = memory.d_scores.reserve(query_block * stride);
    float* d_queries = memory.d_queries.reserve(length * dim);
    float* d_keys = memory.d_keys.reserve(length * dim);
    float* d_values = memory.d_values.reserve(length * value_dim);
    std::fill_n(d_keys, length * dim, 0.0F);
    std::fill_n(d_values, length * value_dim, 0.0F);

    for (int64_t head = group.query_heads().begin; head < group.query_heads().end; ++head) {
      const Matrix queries = prepare(query_args(spec), group.queries(qkv, head), memory.queries);
      const Matrix d_output = group.output(gradients.output, head);
      for (int64_t begin = 0; begin < length; begin += query_block) {
        const ScoreBlock block = block_at(begin, head, scores, spec);
        const int64_t rows = block.positions.size();
        const int64_t first = block.first_key;
        const int64_t seen = block.columns();
        gemm.multiply(queries.from(begin), gemm.from(keys_t, 0, first), dense(scores, stride),
                      {rows, seen, dim});
        gemm.multiply(d_output.from(begin), gemm.from(values_t, 0, first), dense(d_scores, stride),
                      {rows, seen, value_dim});
        group.d_sink(gradients.sinks, head) +=
            simd_.softmax_backward(block, group.log_sums(attended.saved[0], head), d_scores);
        gemm.multiply(dense(d_scores, stride), gemm.from(packed_keys, first, 0),
                      dense(d_queries, dim).from(begin), {rows, dim, seen});
        gemm.multiply(dense(d_scores, stride).t(), queries.from(begin),
                      dense(d_keys, dim).from(first), {seen, dim, rows}, Write::add);
        gemm.multiply(dense(scores, stride).t(), d_output.from(begin),
                      dense(d_values, value_dim).from(first), {seen, value_dim, rows}, Write::add);
      }
      simd_.prepare_head_backward(query_args(spec), group.queries(qkv, head), d_queries,
                                  group.queries(gradients.qkv, head),
                                  pointer<float>(gradients.query_norms) + task * dim);
    }
    simd_.prepare_head_backward(key_args, group.keys(qkv), d_keys, group.keys(gradients.qkv),
                                pointer<float>(gradients.key_norms) + task * dim);
    const HeadArgs unchanged{length, value_dim, nullptr, nullptr, 0, 1, 0};
    simd_.prepare_head_backward(unchanged, group.values(qkv), d_values, group.values(gradients.qkv),
                                nullptr);
  }

  const Routines& simd_;
};

}  // namespace

std::shared_ptr<const AttentionKernel> make_attention(const Routines& simd) {
  return std::make_shared<Attention>(simd);
}

}  // namespace conclave::cpu
