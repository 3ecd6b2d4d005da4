#include "core/model/lora/adapter_spec.h"

#include <algorithm>
#include <cmath>

#include "core/model/spec.h"
#include "core/util/text.h"

namespace conclave {
namespace {

class Adapted final : public TensorSource {
 public:
  Adapted(std::shared_ptr<const TensorSource> base, std::shared_ptr<const TensorSource> adapters)
      : base_(std::move(base)), adapters_(std::move(adapters)) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    (name.ends_with(a_suffix) || name.ends_with(b_suffix) ? adapters_ : base_)
        ->read(name, start, out);
  }

 private:
  std::shared_ptr<const TensorSource> base_;
  std::shared_ptr<const TensorSource> adapters_;
};

class Merged final : public TensorSource {
 public:
  Merged(std::shared_ptr<const TensorSource> adapted, const Config& config)
      : adapted_(std::move(adapted)), spec_(config), lora_(config.lora) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    adapted_->read(name, start, out);
    const ParameterInfo& info = find_parameter(spec_.parameters, name);
    if (!lora_.adapts(info.lora_target)) return;
    const int64_t width = info.shape.back();
    const int64_t height = info.shape[info.shape.size() - 2];
    const std::vector<int64_t> parts = adapter_rows(info);
    while (!out.empty()) {
      load(info, start / width / height);
      const int64_t row = start / width % height;
      int64_t part = 0;
      for (int64_t end = parts[0]; end <= row;) end += parts[++part];
      const std::span<float> piece = out.first(std::min(std::ssize(out), width - start % width));
      for (int64_t j = 0; j < lora_.rank; ++j) {
        const float factor = lora_.scale() * b_[row * lora_.rank + j];
        const float* a = &a_[(part * lora_.rank + j) * width + start % width];
        for (size_t i = 0; i < piece.size(); ++i) piece[i] += factor * a[i];
      }
      start += std::ssize(piece);
      out = out.subspan(piece.size());
    }
  }

 private:
  // Reads one matrix's A and B, unless they are the last that were read.
  void load(const ParameterInfo& info, int64_t expert) const {
    if (loaded_ == std::pair(&info, expert)) return;
    a_.resize(std::ssize(adapter_rows(info)) * lora_.rank * info.shape.back());
    b_.resize(info.shape[info.shape.size() - 2] * lora_.rank);
    adapted_->read(concat(info.name, a_suffix), expert * std::ssize(a_), a_);
    adapted_->read(concat(info.name, b_suffix), expert * std::ssize(b_), b_);
    loaded_ = {&info, expert};
  }

  std::shared_ptr<const TensorSource> adapted_;
  ModelSpec spec_;
  LoraConfig lora_;
  mutable std::pair<const ParameterInfo*, int64_t> loaded_;
  mutable std::vector<float> a_;
  mutable std::vector<float> b_;
};

}  // namespace

std::vector<int64_t> adapter_rows(const ParameterInfo& matrix) {
  if (!matrix.has_adapter_per_part) return {matrix.shape[matrix.shape.size() - 2]};
  std::vector<int64_t> rows(matrix.parts.size());
  std::ranges::transform(matrix.parts, rows.begin(), &ParameterPart::rows);
  return rows;
}

// As in PEFT, A starts uniform within ±1/√in, and B at zero.
void add_adapters(const LoraConfig& lora, Catalogue& catalogue) {
  Catalogue adapters;
  for (ParameterInfo& info : catalogue) {
    info.is_frozen = true;
    if (!lora.adapts(info.lora_target)) continue;
    const Declarer add{adapters, info.name, info.unit};
    std::vector<int64_t> shape = info.shape;
    shape[shape.size() - 2] = std::ssize(adapter_rows(info)) * lora.rank;
    add.matrix(std::string(a_suffix), shape, {}, info.kind).uniform_bound =
        1 / std::sqrt(static_cast<float>(shape.back()));
    shape = info.shape;
    shape.back() = lora.rank;
    add.matrix(std::string(b_suffix), shape, info.parts, info.kind).random_count = 0;
  }
  catalogue.insert(catalogue.end(), adapters.begin(), adapters.end());
}

std::shared_ptr<const TensorSource> with_adapters(std::shared_ptr<const TensorSource> base,
                                                  std::shared_ptr<const TensorSource> adapters) {
  return std::make_shared<Adapted>(std::move(base), std::move(adapters));
}

std::shared_ptr<const TensorSource> merge_adapters(std::shared_ptr<const TensorSource> adapted,
                                                   const Config& config) {
  return std::make_shared<Merged>(std::move(adapted), config);
}

}  // namespace conclave
