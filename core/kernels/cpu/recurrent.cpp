// Gated DeltaNet and Mamba-2 on the CPU. No task spans two documents, and the tasks depend only on
// the shapes. It saves o, the delta rule's u, and a few states.

#include <array>
#include <cstring>

#include "core/kernels/cpu/recurrent_scan.h"

namespace conclave::cpu {
namespace {

constexpr int64_t normed_rows = 64;
constexpr int64_t convolved_channels = 128;

// The tokens of each sequence or document, the longest first.
std::vector<Range> documents_of(const RecurrentCall& call, int64_t tokens) {
  std::vector<Range> documents;
  for (int64_t begin = 0; begin < tokens; begin = documents.back().end) {
    const int64_t length = call.documents ? call.documents->lengths[documents.size()] : call.length;
    documents.push_back({begin, begin + length});
  }
  std::ranges::stable_sort(documents, std::greater{}, [](Range own) { return own.size(); });
  return documents;
}

// The heads that share a query and a key are divided among this many scans.
int64_t scans_per_key(const RecurrentShape& shape) {
  return ceil_div(shape.heads / shape.key_heads, heads_per_scan);
}

class Recurrent final : public RecurrentKernel {
 public:
  explicit Recurrent(const Routines& simd) : simd_(simd), loops_(*simd.recurrent) {}

  RecurrentOutput forward(const Tensor& projected, const RecurrentCall& call) const override {
    const RecurrentShape& shape = call.shape;
    const int64_t tokens = projected.size(0);
    const int64_t states = std::max<int64_t>(0, tokens - 1) / saved_state_interval;
    RecurrentOutput result{
        projected.new_empty({tokens, shape.value_width()}),
        {projected.new_empty({tokens, shape.value_width()}),
         projected.new_empty({shape.is_delta() ? tokens : 0, shape.value_width()}),
         allocate(projected, {states, shape.heads, shape.key_dim, shape.value_dim}, at::kFloat)}};
    const ScanRecord record = record_of(result);
    for_each_scan(projected, call, documents_of(call, tokens),
                  [&](const ScanTask& task, int64_t, int64_t) { scan_forward(task, record); });
    normalise(record.raw, projected, call, result.output);
    return result;
  }

  // Each stage leaves its gradient in `d_projected`, where the next replaces it.
  Tensor backward(const Tensor& d_output, const Tensor& projected, const RecurrentOutput& result,
                  const RecurrentCall& call) const override {
    const std::vector<Range> documents = documents_of(call, projected.size(0));
    const ScanRecord record = record_of(result);
    Tensor d_projected = projected.new_empty(projected.sizes());
    normalise_backward(d_output, record.raw, projected, call, matrix(d_projected));
    scans_backward(record, projected, call, documents, matrix(d_projected));
    convolve_backward(matrix(projected), call, documents, matrix(d_projected));
    return d_projected;
  }

  Tensor extend(const Tensor& projected, const RecurrentCall& call,
                const RecurrentState& state) const override {
    const RecurrentShape& shape = call.shape;
    const int64_t tokens = projected.size(0);
    TORCH_CHECK(state.history.is_contiguous() && state.memory.is_contiguous() &&
                    state.history.dtype() == projected.dtype(),
                "a recurrent state must be contiguous, with a history in the compute type");
    Tensor output = projected.new_empty({tokens, shape.value_width()});
    const Matrix raw = matrix(output);
    for_each_scan(projected, call, {{0, tokens}},
                  [&](const ScanTask& task, int64_t, int64_t) { scan_onward(task, state, raw); });
    normalise(raw, projected, call, output);

    const Matrix history = matrix(state.history);
    const Matrix inputs = matrix(projected).from(0, shape.channels_column());
    for (int64_t row = 0, kept = shape.taps - 1; row < kept; ++row) {
      const int64_t source = row + tokens;
      std::memmove(history.row(row),
                   source < kept ? history.row(source) : inputs.row(source - kept),
                   shape.channels() * size_of(history.type));
    }
    return output;
  }

 private:
  static ScanRecord record_of(const RecurrentOutput& result) {
    return {matrix(result.saved[0]), matrix(result.saved[1]), pointer<float>(result.saved[2])};
  }

  // Calls scan(task, the document's index, the task's index among those with its keys).
  template <class Scan>
  void for_each_scan(const Tensor& projected, const RecurrentCall& call,
                     const std::vector<Range>& documents, Scan scan) const {
    const int64_t sharing = call.shape.heads / call.shape.key_heads;
    const int64_t parts = scans_per_key(call.shape);
    const int64_t per_document = call.shape.key_heads * parts;
    const Matrix rows = matrix(projected);
    parallel_tasks(std::ssize(documents) * per_document, [&](int64_t task) {
      const int64_t document = task / per_document;
      const int64_t first = task % per_document / parts * sharing;
      const int64_t part = task % parts;
      const Range heads{first + sharing * part / parts, first + sharing * (part + 1) / parts};
      scan({simd_, call, rows, documents[document], heads}, document, part);
    });
  }

  // For the calling thread.
  static GatedNorm norm_of(const Matrix& raw, const Tensor& projected, const RecurrentCall& call) {
    thread_local Scratch scratch;
    return {.shape = call.shape,
            .gamma = pointer<float>(call.norm.value),
            .eps = call.eps,
            .raw = raw,
            .gate = matrix(projected).from(0, call.shape.gate_column()),
            .scratch = scratch.reserve(call.shape.norm_group())};
  }

  // `output` may be `raw`.
  void normalise(const Matrix& raw, const Tensor& projected, const RecurrentCall& call,
                 const Tensor& output) const {
    parallel_blocks(projected.size(0), normed_rows, [&](Range rows) {
      loops_.gated_norm(norm_of(raw, projected, call), rows, matrix(output));
    });
  }

  void normalise_backward(const Tensor& d_output, const Matrix& raw, const Tensor& projected,
                          const RecurrentCall& call, const Matrix& d_projected) const {
    const RecurrentShape& shape = call.shape;
    const int64_t size = call.norm.value.numel();
    const Tensor d_gammas =
        projected.new_zeros({ceil_div(projected.size(0), normed_rows), size}, at::kFloat);
    const Matrix d_rows = matrix(d_output);
    parallel_blocks(projected.size(0), normed_rows, [&](Range rows) {
      loops_.gated_norm_backward(
          norm_of(raw, projected, call), rows, d_rows,
          d_projected.from(0, shape.channels_column() + shape.value_channel()),
          d_projected.from(0, shape.gate_column()),
          pointer<float>(d_gammas) + rows.begin / normed_rows * size);
    });
    if (call.norm.is_trained()) add_rows(simd_, d_gammas, call.norm.grad);
  }

  void scans_backward(const ScanRecord& record, const Tensor& projected, const RecurrentCall& call,
                      const std::vector<Range>& documents, const Matrix& d_projected) const {
    const RecurrentShape& shape = call.shape;
    const int64_t tokens = projected.size(0);
    // Queries and keys lie side by side. If several scans share them, each has its own gradient.
    const int64_t parts = scans_per_key(shape);
    const int64_t first = std::min(shape.query_channel(), shape.key_channel());
    const int64_t width = 2 * shape.key_width();
    const Matrix d_shared = d_projected.from(0, shape.channels_column() + first);
    const Tensor shares = projected.new_empty({parts > 1 ? parts * tokens : 0, width});
    const Tensor d_scalars =
        projected.new_zeros({3, std::ssize(documents), shape.heads}, at::kFloat);

    const auto scan = [&](const ScanTask& task, int64_t document, int64_t part) {
      const Matrix share = parts > 1 ? matrix(shares).from(part * tokens) : d_shared;
      float* scalars = pointer<float>(d_scalars) + document * shape.heads;
      scan_backward(task, record,
                    {.projected = d_projected,
                     .queries = share.from(0, shape.query_channel() - first),
                     .keys = share.from(0, shape.key_channel() - first),
                     .log_rate = scalars,
                     .decay_bias = scalars + d_scalars.stride(0),
                     .skip = scalars + 2 * d_scalars.stride(0)});
    };
    for_each_scan(projected, call, documents, scan);
    for (int64_t i = 0; const Weight* weight : {&call.log_rate, &call.decay_bias, &call.skip}) {
      if (weight->is_trained()) add_rows(simd_, d_scalars[i], weight->grad);
      ++i;
    }
    if (parts == 1) return;
    parallel_blocks(tokens, normed_rows, [&](Range block) {
      const Matrix all = matrix(shares);
      std::vector<const char*> rows(parts);
      for (int64_t token = block.begin; token < block.end; ++token) {
        for (int64_t part = 0; part < parts; ++part) rows[part] = all.row(part * tokens + token);
        simd_.gather_sum(rows.data(), parts, all.type, width, d_shared.row(token));
      }
    });
  }

  void convolve_backward(const Matrix& projected, const RecurrentCall& call,
                         const std::vector<Range>& documents, const Matrix& d_projected) const {
    const int64_t taps = call.shape.taps;
    const bool is_trained = call.conv.is_trained() || call.conv_bias.is_trained();
    parallel_blocks(call.shape.channels(), convolved_channels, [&](Range channels) {
      using Weights = std::array<float, (most_taps + 1) * convolved_channels>;
      alignas(64) Weights weights;
      alignas(64) Weights d_weights{};
      const int64_t width = channels.size();
      const Convolution all = convolution_of(call, channels, projected, {}, weights.data());
      for (const Range document : documents) {
        Convolution own = all;
        own.input = all.input.from(document.begin);
        own.length = document.size();
        loops_.convolve_backward(
            own, d_projected.from(document.begin, call.shape.channels_column() + channels.begin),
            is_trained ? d_weights.data() : nullptr);
      }
      const Matrix by_tap = dense(d_weights.data(), width);
      if (call.conv.is_trained()) {
        const Matrix by_channel = dense(weights.data(), taps);
        simd_.copy(by_tap.t(), by_channel, width, taps);
        simd_.add(by_channel, matrix(call.conv.grad).from(channels.begin), width * taps);
      }
      if (call.conv_bias.is_trained())
        simd_.add(by_tap.from(taps), matrix(call.conv_bias.grad).from(0, channels.begin), width);
    });
  }

  const Routines& simd_;
  const RecurrentRoutines& loops_;
};

}  // namespace

std::shared_ptr<const RecurrentKernel> make_recurrent(const Routines& simd) {
  return std::make_shared<Recurrent>(simd);
}

}  // namespace conclave::cpu
