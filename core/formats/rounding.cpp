#include "core/formats/rounding.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "core/elements/codecs.h"
#include "core/util/error.h"
#include "core/util/random.h"

namespace conclave {
namespace {

// The distance between the grid's values around one of this magnitude.
double step_at(double magnitude, const FloatGrid& grid) {
  const int exponent = static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023;
  const int power = std::max(exponent, grid.least_exponent) - grid.fraction_bits;
  return std::bit_cast<double>(static_cast<uint64_t>(power + 1023) << 52);
}

class RoundedMatrices final : public TensorSource {
 public:
  RoundedMatrices(const Config& config, std::shared_ptr<const TensorSource> exact,
                  std::shared_ptr<const TensorSource> base)
      : exact_(std::move(exact)), base_(std::move(base)) {
    if (config.train.precision != Precision::bf16) return;
    for (const ModelSpec spec(config); const ParameterInfo& info : spec.parameters) {
      if (info.kind == ParameterKind::matrix || info.kind == ParameterKind::expert)
        matrices_.insert(info.name);
    }
  }

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    exact_->read(name, start, out);
    if (matrices_.contains(name)) round_without_bias(out, ElementType::bf16, name, start);
  }

  bool read_blocks(const std::string& name, ElementType format, int64_t start,
                   std::span<char> out) const override {
    if (!base_->read_blocks(name, format, start, out)) return false;
    std::vector<float> values(elements_in(format, std::ssize(out)));
    exact_->read(name, start, values);
    round_onto_blocks(values, format, name, start, out.data());
    return true;
  }

 private:
  std::shared_ptr<const TensorSource> exact_;
  std::shared_ptr<const TensorSource> base_;
  std::set<std::string> matrices_;
};

}  // namespace

void round_without_bias(std::span<float> values, ElementType type, const std::string& name,
                        int64_t start) {
  const std::optional<FloatGrid> grid = format_of(type).grid;
  if (!grid) return;
  const uint64_t key = hash_text(random_key(0, RandomUse::rounding), name);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (!std::isfinite(values[i])) continue;
    const double magnitude = std::abs(values[i]);
    if (magnitude > grid->largest) {
      reject(name, " has the value ", values[i], ", and this type ends at ", grid->largest,
             ". Choose another --dtype");
    }
    const double step = step_at(magnitude, *grid);
    const auto steps =
        static_cast<int32_t>(magnitude / step + to_uniform(random_bits(key, start + i)));
    values[i] = std::copysign(static_cast<float>(steps * step), values[i]);
  }
}

void round_onto_blocks(std::span<const float> values, ElementType type, const std::string& name,
                       int64_t start, char* blocks) {
  // A change this many times the format's own error keeps 95% of itself when rounded to nearest.
  const double far = 1.5 * format_of(type).error;
  const uint64_t key = hash_text(random_key(0, RandomUse::rounding), name);
  with_block(type, [&]<class Block>(BlockTag<Block>) {
    for (size_t at = 0; at < values.size(); at += Block::size, blocks += sizeof(Block)) {
      const std::span<const float> own = values.subspan(at, Block::size);
      std::array<float, Block::size> held{};
      decode_elements(blocks, type, held);
      double moved = 0;
      double size = 0;
      for (int i = 0; i < Block::size; ++i) {
        moved += double{own[i] - held[i]} * (own[i] - held[i]);
        size += double{held[i]} * held[i];
      }
      if (moved == 0) continue;
      if constexpr (requires(Block block) { nudge_codes(nullptr, nullptr, block); }) {
        if (moved < far * far * size) {
          std::array<float, Block::size> draws{};
          for (int i = 0; i < Block::size; ++i)
            draws[i] = to_uniform(random_bits(key, start + at + i));
          Block block;
          std::memcpy(&block, blocks, sizeof block);
          nudge_codes(own.data(), draws.data(), block);
          std::memcpy(blocks, &block, sizeof block);
          continue;
        }
      }
      encode_elements(own, type, blocks);
    }
  });
}

std::shared_ptr<const TensorSource> rounded_for(const Config& config,
                                                std::shared_ptr<const TensorSource> merged,
                                                std::shared_ptr<const TensorSource> base) {
  return std::make_shared<RoundedMatrices>(config, std::move(merged), std::move(base));
}

double largest_rounding(double magnitude, ElementType type) {
  const std::optional<FloatGrid>& grid = format_of(type).grid;
  return grid ? step_at(magnitude, *grid) : 5 * format_of(type).error * magnitude;
}

}  // namespace conclave
