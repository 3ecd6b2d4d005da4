#include "core/model/catalogue.h"

#include <algorithm>
#include <numeric>

#include "core/util/error.h"
#include "core/util/random.h"

namespace conclave {

int64_t ParameterInfo::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

const ParameterInfo& find_parameter(const Catalogue& catalogue, const std::string& name) {
  const auto found = std::ranges::find(catalogue, name, &ParameterInfo::name);
  if (found == catalogue.end()) fail("the model has no parameter ", name);
  return *found;
}

ParameterInfo& Declarer::matrix(const std::string& name, std::vector<int64_t> shape,
                                std::vector<ParameterPart> parts, ParameterKind kind) const {
  if (parts.empty()) parts = {{"", shape[shape.size() - 2]}};
  ParameterInfo& info = catalogue.emplace_back(
      ParameterInfo{prefix + name, std::move(shape), kind, kind == ParameterKind::router ? 0 : unit,
                    std::move(parts)});
  info.random_count = info.size();
  info.used_in = unit;
  return info;
}

ParameterInfo& Declarer::vector(const std::string& name, int64_t size, float value,
                                std::vector<ParameterPart> parts) const {
  if (parts.empty()) parts = {{"", size}};
  ParameterInfo& info = catalogue.emplace_back(
      ParameterInfo{prefix + name, {size}, ParameterKind::vector, 0, std::move(parts), 0, value});
  info.used_in = unit;
  return info;
}

void RandomWeights::read(const std::string& name, int64_t start, std::span<float> out) const {
  constexpr float deviation = 0.02F;
  const ParameterInfo& info = find_parameter(catalogue_, name);
  const uint64_t key = hash_text(random_key(seed_, RandomUse::weights), name);
  const int64_t count = std::ssize(out);
#pragma omp parallel for default(none) shared(out, info, key, start, count, deviation)
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = start + i;
    if (index >= info.random_count) {
      out[i] = info.constant;
    } else if (info.uniform_bound > 0) {
      out[i] = info.uniform_bound * (2 * to_uniform(random_bits(key, index)) - 1);
    } else {
      out[i] = deviation * random_normal(key, index);
    }
  }
}

}  // namespace conclave
