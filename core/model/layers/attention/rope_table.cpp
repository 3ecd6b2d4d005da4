#include "core/model/layers/attention/rope_table.h"

#include <ATen/ops/empty.h>

namespace conclave {

Tensor RopeTables::first(const RopeSpec& spec, int64_t length) {
  Tensor& kept = tables_[spec];
  const int64_t known = kept.defined() ? kept.size(0) : 0;
  if (spec.frequencies.empty() || length <= known) return kept;
  const int64_t half = std::ssize(spec.frequencies);
  const Tensor table = at::empty({std::max(length, 2 * known), 2 * half}, at::kFloat);
  auto* row = pointer<float>(table);
  for (int64_t position = 0; position < table.size(0); ++position, row += 2 * half) {
    for (int64_t i = 0; i < half; ++i) {
      const double angle = spec.frequencies[i] * static_cast<double>(position);
      row[i] = static_cast<float>(spec.magnitude * std::cos(angle));
      row[half + i] = static_cast<float>(spec.magnitude * std::sin(angle));
    }
  }
  return kept = table.to(device_);
}

}  // namespace conclave
