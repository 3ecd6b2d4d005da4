#include "core/model/lora/adapter_spec.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/model/spec.h"
#include "core/util/random.h"
#include "core/util/text.h"

namespace conclave {
namespace {

// A stored tensor has no role, only its name.
class Adapted final : public TensorSource {
 public:
  Adapted(std::shared_ptr<const TensorSource> base, std::shared_ptr<const TensorSource> adapters)
      : base_(std::move(base)), adapters_(std::move(adapters)) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    const bool is_trained =
        name.ends_with(a_suffix) || name.ends_with(b_suffix) || name.ends_with(rows_suffix);
    (is_trained ? adapters_ : base_)->read(name, start, out);
  }

  bool read_blocks(const std::string& name, ElementType format, int64_t start,
                   std::span<char> out) const override {
    return base_->read_blocks(name, format, start, out);
  }

 private:
  std::shared_ptr<const TensorSource> base_;
  std::shared_ptr<const TensorSource> adapters_;
};

// Calls task(the matrix's row, the column, the piece of `out`) for each row that a read touches.
void for_each_row(int64_t start, std::span<float> out, int64_t width,
                  const std::function<void(int64_t, int64_t, std::span<float>)>& task) {
  while (!out.empty()) {
    const std::span<float> piece = out.first(std::min(std::ssize(out), width - start % width));
    task(start / width, start % width, piece);
    start += std::ssize(piece);
    out = out.subspan(piece.size());
  }
}

class NewAdapters final : public TensorSource {
 public:
  NewAdapters(std::shared_ptr<const TensorSource> base, const Config& config)
      : base_(std::move(base)),
        random_(initial_weights(config)),
        tokens_(config.lora.tokens),
        width_(config.model.emb_dim) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    if (!name.ends_with(rows_suffix)) return random_.read(name, start, out);
    const std::string matrix = name.substr(0, name.size() - rows_suffix.size());
    for_each_row(start, out, width_, [&](int64_t row, int64_t column, std::span<float> piece) {
      base_->read(matrix, tokens_[row] * width_ + column, piece);
    });
  }

 private:
  std::shared_ptr<const TensorSource> base_;
  RandomWeights random_;
  std::vector<int64_t> tokens_;
  int64_t width_;
};

class Merged final : public TensorSource {
 public:
  Merged(std::shared_ptr<const TensorSource> adapted, const Config& config)
      : adapted_(std::move(adapted)), spec_(config), lora_(config.lora) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    adapted_->read(name, start, out);
    const ParameterInfo& info = find_parameter(spec_.parameters, name);
    const int64_t width = info.shape.back();
    if (const std::vector<int64_t>& tokens = info.trained_rows; !tokens.empty()) {
      for_each_row(start, out, width, [&](int64_t token, int64_t column, std::span<float> piece) {
        const auto found = std::ranges::lower_bound(tokens, token);
        if (found == tokens.end() || *found != token) return;
        adapted_->read(concat(name, rows_suffix), (found - tokens.begin()) * width + column, piece);
      });
    }
    if (!info.has_adapter()) return;
    const int64_t height = info.shape[info.shape.size() - 2];
    const std::vector<int64_t> parts = adapter_rows(info);
    for_each_row(start, out, width, [&](int64_t in_stack, int64_t column, std::span<float> piece) {
      load(info, in_stack / height);
      const int64_t row = in_stack % height;
      int64_t part = 0;
      for (int64_t end = parts[0]; end <= row;) end += parts[++part];
      for (int64_t j = 0; j < lora_.rank; ++j) {
        const float factor = lora_.scale() * b_[row * lora_.rank + j];
        const float* a = &a_[(part * lora_.rank + j) * width + column];
        for (size_t i = 0; i < piece.size(); ++i) piece[i] += factor * a[i];
      }
    });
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

// As in PEFT, A starts uniform within ±1/√in, and B at zero.
void declare_adapter(const ParameterInfo& matrix, int64_t rank, const Declarer& add) {
  std::vector<ParameterPart> parts{{"", rank}};
  if (matrix.has_adapter_per_part) {
    parts = matrix.parts;
    for (ParameterPart& part : parts) part.rows = rank;
  }
  std::vector<int64_t> shape = matrix.shape;
  shape[shape.size() - 2] = std::ssize(parts) * rank;
  ParameterInfo& a = add.matrix(std::string(a_suffix), shape, parts, matrix.kind);
  a.role = ParameterRole::adapter_a;
  a.is_projection = true;
  a.initial = [bound = 1 / std::sqrt(static_cast<float>(shape.back()))](uint64_t key,
                                                                        int64_t index) {
    return bound * (2 * to_uniform(random_bits(key, index)) - 1);
  };

  shape = matrix.shape;
  shape.back() = rank;
  ParameterInfo& b = add.matrix(std::string(b_suffix), shape, matrix.parts, matrix.kind);
  b.role = ParameterRole::adapter_b;
  b.is_projection = true;
  b.initial = filled_with(0);
}

}  // namespace

std::vector<int64_t> adapter_rows(const ParameterInfo& matrix) {
  if (!matrix.has_adapter_per_part) return {matrix.shape[matrix.shape.size() - 2]};
  std::vector<int64_t> rows(matrix.parts.size());
  std::ranges::transform(matrix.parts, rows.begin(), &ParameterPart::rows);
  return rows;
}

int64_t adapter_of_row(const ParameterInfo& matrix, int64_t row) {
  int64_t adapter = 0;
  for (int64_t end = 0; const int64_t rows : adapter_rows(matrix))
    adapter += (end += rows) <= row ? 1 : 0;
  return adapter;
}

void add_adapters(const LoraConfig& lora, Catalogue& catalogue) {
  if (!lora.is_on()) return;
  Catalogue adapters;
  for (ParameterInfo& info : catalogue) {
    info.is_frozen = true;
    const Declarer add{adapters, info.name, info.unit};
    if (!lora.tokens.empty() && (info.name == "token_embedding" || info.name == "head")) {
      info.trained_rows = lora.tokens;
      add.matrix(std::string(rows_suffix), {std::ssize(lora.tokens), info.shape.back()}).role =
          ParameterRole::token_rows;
    }
    if (lora.adapts(info.lora_target)) {
      info.adapter_scale = lora.scale();
      declare_adapter(info, lora.rank, add);
    }
  }
  catalogue.insert(catalogue.end(), adapters.begin(), adapters.end());
}

std::shared_ptr<const TensorSource> with_adapters(std::shared_ptr<const TensorSource> base,
                                                  std::shared_ptr<const TensorSource> adapters) {
  return std::make_shared<Adapted>(std::move(base), std::move(adapters));
}

std::shared_ptr<const TensorSource> with_new_adapters(
    const std::shared_ptr<const TensorSource>& base, const Config& config) {
  return with_adapters(base, std::make_shared<NewAdapters>(base, config));
}

std::shared_ptr<const TensorSource> merge_adapters(std::shared_ptr<const TensorSource> adapted,
                                                   const Config& config) {
  return std::make_shared<Merged>(std::move(adapted), config);
}

}  // namespace conclave
