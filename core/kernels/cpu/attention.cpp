// CPU attention. Each task handles one key-value head of one sequence, one block of queries at a
// time. So a block's scores stay in cache, and the causally masked half is skipped.

#include "core/kernels/cpu/kernels.h"

namespace conclave::cpu {
namespace {

constexpr int64_t query_block = 48;  // a multiple of the GEMM's tile_rows

// Locates one task's key-value head and its query heads within tensors of shape [N, heads·h].
class HeadGroup {
 public:
  HeadGroup(const AttentionSpec& spec, int64_t task)
      : spec_(spec), sequence_(task / spec.kv_heads), kv_head_(task % spec.kv_heads) {}

  [[nodiscard]] Range query_heads() const {
    const int64_t count = spec_.heads / spec_.kv_heads;
    return {kv_head_ * count, (kv_head_ + 1) * count};
  }

  [[nodiscard]] Matrix head(const Tensor& tensor, int64_t index) const {
    return matrix(tensor).from(sequence_ * spec_.length, index * spec_.head_dim);
  }

  [[nodiscard]] Matrix keys(const Tensor& qkv) const { return head(qkv, spec_.heads + kv_head_); }

  [[nodiscard]] Matrix values(const Tensor& qkv) const {
    return head(qkv, spec_.heads + spec_.kv_heads + kv_head_);
  }

  // log_sums is [sequences, H, T].
  [[nodiscard]] float* log_sums(const Tensor& log_sums, int64_t index) const {
    return pointer<float>(log_sums) + (sequence_ * spec_.heads + index) * spec_.length;
  }

 private:
  const AttentionSpec& spec_;
  int64_t sequence_;
  int64_t kv_head_;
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
  return {spec.length, spec.head_dim, pointer<float>(norm.value), pointer<float>(spec.rope),
          spec.eps,    scale};
}

// The scores' factor of 1 / sqrt(h) is folded into the queries.
HeadArgs query_args(const AttentionSpec& spec) {
  return head_args(spec, spec.query_norm, 1.0F / std::sqrt(static_cast<float>(spec.head_dim)));
}

int64_t score_stride(int64_t length) { return round_up(length, 32) + 16; }

class Attention final : public AttentionKernel {
 public:
  explicit Attention(const Routines& simd) : simd_(simd) {}

  AttentionOutput forward(const Tensor& qkv, const AttentionSpec& spec) const override {
    const int64_t sequences = qkv.size(0) / spec.length;
    AttentionOutput attended{qkv.new_empty({qkv.size(0), spec.heads * spec.head_dim}),
                             {allocate(qkv, {sequences, spec.heads, spec.length}, at::kFloat)}};
    parallel_tasks(sequences * spec.kv_heads,
                   [&](int64_t task) { forward_group({spec, task}, qkv, attended, spec); });
    return attended;
  }

  Tensor backward(const Tensor& d_output, const Tensor& qkv, const AttentionOutput& attended,
                  const AttentionSpec& spec) const override {
    const int64_t tasks = qkv.size(0) / spec.length * spec.kv_heads;
    const Gradients gradients{d_output, qkv.new_empty(qkv.sizes()),
                              qkv.new_zeros({tasks, spec.head_dim}, at::kFloat),
                              qkv.new_zeros({tasks, spec.head_dim}, at::kFloat)};
    parallel_tasks(tasks,
                   [&](int64_t task) { backward_group(task, qkv, attended, spec, gradients); });
    if (spec.query_norm.defined()) add_rows(simd_, gradients.query_norms, spec.query_norm.grad);
    if (spec.key_norm.defined()) add_rows(simd_, gradients.key_norms, spec.key_norm.grad);
    return gradients.qkv;
  }

 private:
  struct Gradients {
    Tensor output;
    Tensor qkv;
    Tensor query_norms;  // [tasks, h]
    Tensor key_norms;
  };

  Matrix prepare(const HeadArgs& args, const Matrix& head, Scratch& storage) const {
    float* prepared = storage.reserve(args.length * args.head_dim);
    simd_.prepare_head(args, head, prepared);
    return dense(prepared, args.head_dim);
  }

  void forward_group(const HeadGroup& group, const Tensor& qkv, const AttentionOutput& attended,
                     const AttentionSpec& spec) const {
    const Gemm gemm{simd_, type_of(qkv)};
    const int64_t length = spec.length;
    const int64_t dim = spec.head_dim;
    const int64_t stride = score_stride(length);
    Workspace& memory = workspace();
    const Matrix keys = prepare(head_args(spec, spec.key_norm, 1), group.keys(qkv), memory.keys);
    const Packed keys_t = gemm.pack(keys.t(), dim, length, memory.packed_keys_t);
    const Packed values = gemm.pack(group.values(qkv), length, dim, memory.packed_values);
    float* scores = memory.scores.reserve(query_block * stride);

    for (int64_t head = group.query_heads().begin; head < group.query_heads().end; ++head) {
      const Matrix queries = prepare(query_args(spec), group.head(qkv, head), memory.queries);
      const Matrix output = group.head(attended.output, head);
      for (int64_t begin = 0; begin < length; begin += query_block) {
        const int64_t end = std::min(length, begin + query_block);
        gemm.multiply(queries.from(begin), keys_t, dense(scores, stride), {end - begin, end, dim});
        simd_.softmax({scores, stride, {begin, end}}, group.log_sums(attended.saved[0], head));
        gemm.multiply(dense(scores, stride), values, output.from(begin), {end - begin, dim, end});
      }
    }
  }

  void backward_group(int64_t task, const Tensor& qkv, const AttentionOutput& attended,
                      const AttentionSpec& spec, const Gradients& gradients) const {
    const HeadGroup group(spec, task);
    const Gemm gemm{simd_, type_of(qkv)};
    const int64_t length = spec.length;
    const int64_t dim = spec.head_dim;
    const int64_t stride = score_stride(length);
    Workspace& memory = workspace();
    const HeadArgs key_args = head_args(spec, spec.key_norm, 1);
    const Matrix keys = prepare(key_args, group.keys(qkv), memory.keys);
    const Packed keys_t = gemm.pack(keys.t(), dim, length, memory.packed_keys_t);
    const Packed packed_keys = gemm.pack(keys, length, dim, memory.packed_keys);
    const Packed values_t = gemm.pack(group.values(qkv).t(), dim, length, memory.packed_values);
    float* scores = memory.scores.reserve(query_block * stride);
    float* d_scores = memory.d_scores.reserve(query_block * stride);
    float* d_queries = memory.d_queries.reserve(length * dim);
    float* d_keys = memory.d_keys.reserve(length * dim);
    float* d_values = memory.d_values.reserve(length * dim);
    std::fill_n(d_keys, length * dim, 0.0F);
    std::fill_n(d_values, length * dim, 0.0F);

    for (int64_t head = group.query_heads().begin; head < group.query_heads().end; ++head) {
      const Matrix queries = prepare(query_args(spec), group.head(qkv, head), memory.queries);
      const Matrix d_output = group.head(gradients.output, head);
      for (int64_t begin = 0; begin < length; begin += query_block) {
        const int64_t end = std::min(length, begin + query_block);
        const int64_t rows = end - begin;
        gemm.multiply(queries.from(begin), keys_t, dense(scores, stride), {rows, end, dim});
        gemm.multiply(d_output.from(begin), values_t, dense(d_scores, stride), {rows, end, dim});
        simd_.softmax_backward({scores, stride, {begin, end}},
                               group.log_sums(attended.saved[0], head), d_scores);
        gemm.multiply(dense(d_scores, stride), packed_keys, dense(d_queries, dim).from(begin),
                      {rows, dim, end});
        gemm.multiply(dense(d_scores, stride).t(), queries.from(begin), dense(d_keys, dim),
                      {end, dim, rows}, Write::add);
        gemm.multiply(dense(scores, stride).t(), d_output.from(begin), dense(d_values, dim),
                      {end, dim, rows}, Write::add);
      }
      simd_.prepare_head_backward(query_args(spec), group.head(qkv, head), d_queries,
                                  group.head(gradients.qkv, head),
                                  pointer<float>(gradients.query_norms) + task * dim);
    }
    simd_.prepare_head_backward(key_args, group.keys(qkv), d_keys, group.keys(gradients.qkv),
                                pointer<float>(gradients.key_norms) + task * dim);
    const HeadArgs unchanged{length, dim, nullptr, nullptr, 0, 1};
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
