// CPU attention, in the manner of FlashAttention. Each task handles one key-value head of one
// sequence or document. It takes a block of queries through blocks of keys, so that the scores stay
// in the cache, and skips the keys that are in the future or before the window. Scores, outputs and
// the queries' gradients are computed transposed, with a column for each query.

#include "core/kernels/cpu/cached_attention.h"
#include "core/kernels/cpu/head_group.h"

namespace conclave::cpu {
namespace {

constexpr int64_t key_block = page_tokens;

// The first token of each sequence or document, and then the number of tokens.
std::vector<int64_t> starts_of(const AttentionSpec& spec, int64_t tokens) {
  std::vector<int64_t> starts{0};
  for (size_t i = 0; starts.back() < tokens; ++i) {
    starts.push_back(starts.back() + (spec.documents ? spec.documents->lengths[i] : spec.length));
  }
  return starts;
}

// One thread's working memory.
struct Workspace {
  Scratch prepared, keys, values, transposed;  // for a whole sequence, as are the gradients
  Scratch d_keys, d_values;
  Scratch queries_t, queries, d_output_t, d_output, sums_t, d_queries;  // for a block of queries
  Scratch scores, d_weights, weights, d_scores, packed;                 // for a block of keys
};

Workspace& workspace() {
  thread_local Workspace memory;
  return memory;
}

// Calls task(keys) for each block of the keys that any of `queries` sees.
template <class Task>
void for_each_key_block(Range queries, int64_t window, Task task) {
  for (int64_t begin = first_seen(queries.begin, window) / 16 * 16; begin < queries.end;) {
    const Range keys{begin, std::min(queries.end, round_up(begin + 1, key_block))};
    task(keys);
    begin = keys.end;
  }
}

class Attention final : public AttentionKernel {
 public:
  explicit Attention(const Routines& simd) : simd_(simd) {}

  AttentionOutput forward(const Tensor& qkv, const AttentionSpec& spec) const override {
    const std::vector<int64_t> starts = starts_of(spec, qkv.size(0));
    const int64_t sequences = std::ssize(starts) - 1;
    AttentionOutput attended{qkv.new_empty({qkv.size(0), spec.heads * spec.value_dim}),
                             {allocate(qkv, {qkv.size(0) * spec.heads}, at::kFloat)}};
    // With few heads for the threads, several tasks share a head's blocks of queries.
    const int64_t groups = sequences * spec.kv_heads;
    const int64_t parts = std::min(ceil_div(4 * (available_threads() - 1) + 1, groups),
                                   ceil_div(spec.length, 4 * query_block));
    parallel_tasks(groups * parts, [&](int64_t task) {
      forward_group({spec, starts, task / parts}, task % parts, parts, qkv, attended);
    });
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

  void append(const Tensor& qkv, const AttentionSpec& spec,
              const KeyValueCache& cache) const override {
    append_to_cache(simd_, qkv, spec, cache);
  }

  Tensor attend(const Tensor& qkv, const AttentionSpec& spec,
                const KeyValueCache& cache) const override {
    return attend_to_cache(simd_, qkv, spec, cache);
  }

 private:
  struct Gradients {
    Tensor output;
    Tensor qkv;
    Tensor query_norms;  // [tasks, h]
    Tensor key_norms;
    Tensor sinks;  // [sequences, H]
  };

  // The result lasts until this thread's next call.
  Matrix prepare(const HeadArgs& args, Range rows, const Matrix& head) const {
    float* prepared = workspace().prepared.reserve(rows.size() * args.head_dim);
    simd_.prepare_head(args, rows, head, prepared);
    return dense(prepared, args.head_dim);
  }

  // A copy in `type`, which a GEMM reads in place. Long rows start in different cache sets.
  Matrix compact(const Matrix& source, int64_t rows, int64_t columns, Type type,
                 Scratch& storage) const {
    const int64_t stride = source.transposed ? round_up(columns, 64) + 32 : columns;
    const Matrix copy{storage.reserve(ceil_div(rows * stride, values_per_word(type))), type,
                      stride};
    simd_.copy(source, copy, rows, columns);
    return copy;
  }

  [[nodiscard]] Packed packed_block(Type type) const {
    return {workspace().packed.reserve(key_block * query_block),
            key_block / values_per_word(type) * simd_.panel_width, type};
  }

  // Takes the blocks of queries whose number is `part`, modulo `parts`.
  void forward_group(const HeadGroup& group, int64_t part, int64_t parts, const Tensor& qkv,
                     const AttentionOutput& attended) const {
    const AttentionSpec& spec = group.spec();
    const Type type = type_of(qkv);
    const Gemm gemm{simd_, type};
    const int64_t dim = spec.head_dim;
    Workspace& memory = workspace();
    const Matrix keys =
        compact(prepare(head_args(spec, spec.key_norm, 1), {0, spec.length}, group.keys(qkv)),
                spec.length, dim, type, memory.keys);
    const Matrix values_t =
        compact(group.values(qkv).t(), spec.value_dim, spec.length, type, memory.transposed);
    float* scores = memory.scores.reserve(key_block * query_block);
    float* output_t = memory.sums_t.reserve(spec.value_dim * query_block);
    const Packed powers = packed_block(type);
    std::array<float, query_block> maxima{};
    std::array<float, query_block> sums{};
    std::array<float, query_block> factors{};

    for (int64_t head = group.query_heads().begin; head < group.query_heads().end; ++head) {
      float* log_sums = group.log_sums(attended.saved[0], head);
      for (int64_t begin = part * query_block; begin < spec.length; begin += parts * query_block) {
        const Range block{begin, std::min(spec.length, begin + query_block)};
        const Matrix queries = prepare(query_args(spec), block, group.queries(qkv, head));
        const Packed queries_t = gemm.pack(queries.t(), dim, block.size(), memory.queries_t);
        // A maximum stays finite even while a query has seen no key.
        maxima.fill(std::max(sink_of(spec, head), -1e30F));
        sums.fill(spec.sinks.defined() ? 1 : 0);
        Write write = Write::replace;
        for_each_key_block(block, spec.window, [&](Range seen) {
          gemm.multiply(keys.from(seen.begin), queries_t, dense(scores, query_block),
                        {seen.size(), block.size(), dim});
          simd_.softmax({scores, seen, block, spec.window},
                        {maxima.data(), sums.data(), factors.data()}, powers);
          if (write == Write::add) simd_.scale_queries(output_t, spec.value_dim, factors.data());
          gemm.multiply(values_t.from(0, seen.begin), powers, dense(output_t, query_block),
                        {spec.value_dim, block.size(), seen.size()},
                        std::exchange(write, Write::add));
        });
        for (int64_t i = 0; i < block.size(); ++i) {
          log_sums[begin + i] = maxima[i] + std::log(sums[i]);
          factors[i] = 1 / sums[i];
        }
        simd_.scale_queries(output_t, spec.value_dim, factors.data());
        simd_.copy(dense(output_t, query_block).t(),
                   group.output(attended.output, head).from(begin), block.size(), spec.value_dim);
      }
    }
  }

  // One key-value head in the compute type, and its fp32 gradients.
  struct KeysAndValues {
    Matrix keys;
    Matrix keys_t;
    Matrix values;
    Matrix d_keys;
    Matrix d_values;
  };

  // One block of a head's queries. Each matrix and array starts at the block.
  struct QueryBlock {
    Range positions;
    Matrix queries;
    Matrix d_output;
    const float* log_sums;
    const float* means;
    Matrix d_queries;
  };

  void backward_block(const AttentionSpec& spec, const KeysAndValues& head,
                      const QueryBlock& block) const {
    const Type type = head.keys.type;
    const Gemm gemm{simd_, type};
    const int64_t dim = spec.head_dim;
    const int64_t value_dim = spec.value_dim;
    const int64_t count = block.positions.size();
    Workspace& memory = workspace();
    const Packed queries_t = gemm.pack(block.queries.t(), dim, count, memory.queries_t);
    const Packed queries = gemm.pack(block.queries, count, dim, memory.queries);
    const Packed d_output_t = gemm.pack(block.d_output.t(), value_dim, count, memory.d_output_t);
    const Packed d_output = gemm.pack(block.d_output, count, value_dim, memory.d_output);
    constexpr int64_t size = key_block * query_block;
    float* scores = memory.scores.reserve(size);
    float* d_weights = memory.d_weights.reserve(size);
    const SoftmaxGradients found{block.log_sums,
                                 block.means,
                                 d_weights,
                                 memory.weights.reserve(size),
                                 memory.d_scores.reserve(size),
                                 packed_block(type)};
    const Matrix d_queries_t = dense(memory.sums_t.reserve(dim * query_block), query_block);
    Write write = Write::replace;
    for_each_key_block(block.positions, spec.window, [&](Range seen) {
      const int64_t keys = seen.size();
      gemm.multiply(head.keys.from(seen.begin), queries_t, dense(scores, query_block),
                    {keys, count, dim});
      gemm.multiply(head.values.from(seen.begin), d_output_t, dense(d_weights, query_block),
                    {keys, count, value_dim});
      simd_.softmax_backward({scores, seen, block.positions, spec.window}, found);
      gemm.multiply(head.keys_t.from(0, seen.begin), found.packed, d_queries_t, {dim, count, keys},
                    std::exchange(write, Write::add));
      gemm.multiply({found.d_scores, type, query_block}, queries, head.d_keys.from(seen.begin),
                    {keys, dim, count}, Write::add);
      gemm.multiply({found.weights, type, query_block}, d_output, head.d_values.from(seen.begin),
                    {keys, value_dim, count}, Write::add);
    });
    simd_.copy(d_queries_t.t(), block.d_queries, count, dim);
  }

  void backward_group(int64_t task, const HeadGroup& group, const Tensor& qkv,
                      const AttentionOutput& attended, const Gradients& gradients) const {
    const AttentionSpec& spec = group.spec();
    const Type type = type_of(qkv);
    const int64_t length = spec.length;
    const int64_t dim = spec.head_dim;
    const int64_t value_dim = spec.value_dim;
    Workspace& memory = workspace();
    const HeadArgs key_args = head_args(spec, spec.key_norm, 1);
    const Matrix keys = prepare(key_args, {0, length}, group.keys(qkv));
    float* d_queries = memory.d_queries.reserve(query_block * dim);
    float* d_keys = memory.d_keys.reserve(length * dim);
    float* d_values = memory.d_values.reserve(length * value_dim);
    std::fill_n(d_keys, length * dim, 0.0F);
    std::fill_n(d_values, length * value_dim, 0.0F);
    const KeysAndValues shared{compact(keys, length, dim, type, memory.keys),
                               compact(keys.t(), dim, length, type, memory.transposed),
                               compact(group.values(qkv), length, value_dim, type, memory.values),
                               dense(d_keys, dim), dense(d_values, value_dim)};
    std::array<float, query_block> means{};

    for (int64_t head = group.query_heads().begin; head < group.query_heads().end; ++head) {
      for (int64_t begin = 0; begin < length; begin += query_block) {
        const Range block{begin, std::min(length, begin + query_block)};
        const Matrix d_output = group.output(gradients.output, head).from(begin);
        const float* log_sums = group.log_sums(attended.saved[0], head) + begin;
        simd_.dot_rows(d_output, group.output(attended.output, head).from(begin), block.size(),
                       value_dim, means.data());
        const Matrix queries = prepare(query_args(spec), block, group.queries(qkv, head));
        backward_block(spec, shared,
                       {block, queries, d_output, log_sums, means.data(), dense(d_queries, dim)});
        simd_.prepare_head_backward(query_args(spec), block, group.queries(qkv, head), d_queries,
                                    group.queries(gradients.qkv, head),
                                    pointer<float>(gradients.query_norms) + task * dim);
        for (int64_t i = 0; spec.sinks.is_trained() && i < block.size(); ++i) {
          group.d_sink(gradients.sinks, head) -=
              std::exp(sink_of(spec, head) - log_sums[i]) * means[i];
        }
      }
    }
    simd_.prepare_head_backward(key_args, {0, length}, group.keys(qkv), d_keys,
                                group.keys(gradients.qkv),
                                pointer<float>(gradients.key_norms) + task * dim);
    const HeadArgs unchanged{length, value_dim, nullptr, nullptr, 0, 1, 0};
    simd_.prepare_head_backward(unchanged, {0, length}, group.values(qkv), d_values,
                                group.values(gradients.qkv), nullptr);
  }

  const Routines& simd_;
};

}  // namespace

std::shared_ptr<const AttentionKernel> make_attention(const Routines& simd) {
  return std::make_shared<Attention>(simd);
}

}  // namespace conclave::cpu
