#include "core/model/new_rows.h"

#include <map>

namespace conclave {
namespace {

class NewRows final : public TensorSource {
 public:
  NewRows(std::shared_ptr<const TensorSource> known, const ModelConfig& model)
      : known_(std::move(known)), rows_(model.vocab_size), width_(model.emb_dim) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    if (!has_token_rows(name)) return known_->read(name, start, out);
    const int64_t old = std::clamp<int64_t>(rows_ * width_ - start, 0, std::ssize(out));
    if (old > 0) known_->read(name, start, out.first(old));
    if (old == std::ssize(out)) return;
    const std::vector<double>& sums = sums_of(name);
    for (int64_t i = old; i < std::ssize(out); ++i)
      out[i] = static_cast<float>(sums[(start + i) % width_] / static_cast<double>(rows_));
  }

  bool read_blocks(const std::string& name, ElementType format, int64_t start,
                   std::span<char> out) const override {
    return !has_token_rows(name) && known_->read_blocks(name, format, start, out);
  }

 private:
  static bool has_token_rows(const std::string& name) {
    return name == "token_embedding" || name == "head";
  }

  const std::vector<double>& sums_of(const std::string& name) const {
    const auto [found, is_new] = sums_.try_emplace(name, width_);
    std::vector<float> piece;
    for (int64_t first = 0; is_new && first < rows_; first += 256) {
      piece.resize(std::min<int64_t>(256, rows_ - first) * width_);
      known_->read(name, first * width_, piece);
      for (int64_t row = 0; row < std::ssize(piece); row += width_) {
        for (int64_t i = 0; i < width_; ++i) found->second[i] += piece[row + i];
      }
    }
    return found->second;
  }

  std::shared_ptr<const TensorSource> known_;
  int64_t rows_;
  int64_t width_;
  mutable std::map<std::string, std::vector<double>> sums_;
};

}  // namespace

std::shared_ptr<const TensorSource> with_new_rows(std::shared_ptr<const TensorSource> weights,
                                                  const ModelConfig& model) {
  return std::make_shared<NewRows>(std::move(weights), model);
}

}  // namespace conclave
