#include "core/model/layers/attention/rope_table.h"

#include <ATen/ops/empty.h>

#include "core/model/layers/attention/rope_spec.h"

namespace conclave {

RopeTable::RopeTable(const ModelConfig& model, at::Device device)
    : frequencies_(rope_frequencies(model)),
      magnitude_(rope_magnitude(model.rope)),
      device_(device) {}

Tensor RopeTable::first(int64_t length) {
  const int64_t known = table_.defined() ? table_.size(0) : 0;
  if (frequencies_.empty() || length <= known) return table_;
  const int64_t half = std::ssize(frequencies_);
  const Tensor table = at::empty({std::max(length, 2 * known), 2 * half}, at::kFloat);
  auto* row = pointer<float>(table);
  for (int64_t position = 0; position < table.size(0); ++position, row += 2 * half) {
    for (int64_t i = 0; i < half; ++i) {
      const double angle = frequencies_[i] * static_cast<double>(position);
      row[i] = static_cast<float>(magnitude_ * std::cos(angle));
      row[half + i] = static_cast<float>(magnitude_ * std::sin(angle));
    }
  }
  return table_ = table.to(device_);
}

}  // namespace conclave
