#include "core/formats/gguf/adapter.h"

#include <utility>

#include "core/formats/gguf/gguf.h"
#include "core/model/lora/adapter_spec.h"
#include "core/util/error.h"

namespace conclave {
namespace {

void expect_applied(const ModelSpec& spec) {
  const LoraConfig& lora = spec.lora;
  const char* cure = ". Leave out --adapter, to write the whole model";
  if (!lora.tokens.empty())
    reject("llama.cpp reads no embeddings (lora.tokens) from an adapter", cure);
  if (spec.model.kv_rank > 0 && lora.adapts(LoraTarget::attention))
    reject("llama.cpp applies no adapter to latent attention (model.kv_rank)", cure);
  if (spec.moe(spec.moe_layers.at(0)).latent_dim > 0 && lora.adapts(LoraTarget::experts))
    reject("llama.cpp applies no adapter around latent experts (moe.latent_dim)", cure);
}

// A's columns are in the order of the matrix's, and B's rows in that of its rows.
std::array<ForeignTensor, 2> factors_of(const ForeignTensor& matrix, const ModelSpec& spec) {
  const ParameterInfo& info = *matrix.parameter;
  const int64_t rank = spec.lora.rank;
  const int64_t width = info.shape.back();
  const int64_t height = info.shape[info.shape.size() - 2];
  const auto factor = [&](std::string_view suffix, int64_t side_from_end) {
    ForeignTensor own{{concat(matrix.stored.name, suffix), matrix.stored.shape},
                      &find_parameter(spec.parameters, concat(info.name, suffix))};
    own.stored.shape.end()[-side_from_end] = rank;
    return own;
  };
  ForeignTensor a = factor(a_suffix, 2);
  ForeignTensor b = factor(b_suffix, 1);
  const int64_t stacked = a.stored.size() / (rank * width);
  const int64_t adapter = adapter_of_row(info, matrix.runs[0].start / width % height);
  a.runs = {{adapter * rank * width, stacked * rank * width}};
  for (const auto& [start, size] : matrix.runs)
    b.runs.push_back({start / width * rank, size / width * rank});
  if (matrix.reordering.is_within_rows) {
    a.reordering = matrix.reordering;
  } else {
    b.reordering = {matrix.reordering.rows, rank, matrix.reordering.pairs};
  }
  return {a, b};
}

// Elements of scale · B·A.
void read_product(const WeightTensor& a, const WeightTensor& b, float scale, int64_t start,
                  std::span<float> out) {
  const int64_t rank = b.shape.back();
  const int64_t width = a.shape.back();
  const int64_t height = b.shape[b.shape.size() - 2];
  std::vector<float> left(rank);
  std::vector<float> right(rank * width);
  for (int64_t kept = -1; !out.empty();) {
    const int64_t row = start / width;
    if (std::exchange(kept, row / height) != row / height) a.read(kept * rank * width, right);
    b.read(row * rank, left);
    const std::span<float> own = out.first(std::min(std::ssize(out), width - start % width));
    std::ranges::fill(own, 0.0F);
    for (int64_t j = 0; j < rank; ++j) {
      const float* from = &right[j * width + start % width];
      for (size_t i = 0; i < own.size(); ++i) own[i] += scale * left[j] * from[i];
    }
    start += std::ssize(own);
    out = out.subspan(own.size());
  }
}

}  // namespace

std::vector<ForeignTensor> list_gguf_factors(const ModelSpec& spec, const TensorNames& names) {
  expect_applied(spec);
  std::vector<ForeignTensor> factors;
  for (const ForeignTensor& tensor : list_foreign_tensors(spec, names)) {
    if (tensor.parameter->has_adapter())
      std::ranges::copy(factors_of(tensor, spec), std::back_inserter(factors));
  }
  return factors;
}

ForeignWeights read_gguf_changes(const Path& path, const ModelSpec& plain, const TensorNames& names,
                                 float scale) {
  const WeightTensors factors = open_gguf_tensors(path);
  WeightTensors changes;
  for (const ForeignTensor& tensor : list_foreign_tensors(plain, names)) {
    const std::string& name = tensor.stored.name;
    WeightTensor& change = changes[name] = {path, tensor.stored.shape, ElementType::fp32};
    if (const auto a = factors.find(concat(name, a_suffix)); a != factors.end()) {
      change.read =
          std::bind_front(read_product, a->second, factors.at(concat(name, b_suffix)), scale);
    } else {
      change.read = [coding = tensor.coding](int64_t /*start*/, std::span<float> out) {
        std::ranges::fill(out, 0.0F);
        to_foreign_values(coding, out);
      };
    }
  }
  return {changes, plain, names, path};
}

}  // namespace conclave
