#include "core/model/batch.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "core/kernels/device.h"

namespace conclave {

// All the indices go to the device in one copy.
Batch Batch::of(const Documents& given, const Device& device) {
  const auto on_device = at::device(device.location()).dtype(at::kInt);
  const int64_t tokens = std::ssize(given.inputs);
  if (tokens == 0) return {at::empty({0, 1}, on_device), at::empty({0, 1}, on_device)};
  const auto layout = std::make_shared<DocumentLayout>(DocumentLayout{given.lengths});
  std::vector<int32_t> positions;
  for (const int64_t length : given.lengths) {
    for (int32_t i = 0; i < length; ++i) positions.push_back(i);
  }
  std::vector<int32_t> targets;
  std::vector<int32_t> trained;
  std::vector<int32_t> slots(tokens, -1);
  for (int32_t i = 0; i < tokens; ++i) {
    if (given.targets[i] < 0) continue;
    slots[i] = static_cast<int32_t>(trained.size());
    trained.push_back(i);
    targets.push_back(given.targets[i]);
  }
  const std::vector<int32_t> padding = layout->form_groups();
  std::vector<int32_t> all;
  std::vector<int64_t> sizes;
  for (const std::vector<int32_t>& part :
       {given.inputs, targets, positions, trained, slots, padding}) {
    all.insert(all.end(), part.begin(), part.end());
    sizes.push_back(std::ssize(part));
  }
  const Tensor uploaded = at::empty({std::ssize(all)}, on_device);
  device.upload(at::tensor(all, at::kInt), uploaded);
  const std::vector<Tensor> parts = uploaded.unsqueeze(1).split_with_sizes(sizes);
  layout->to_padded = parts[5].slice(0, 0, -tokens);
  layout->from_padded = parts[5].slice(0, -tokens);
  Batch batch{parts[0].view({1, -1}), parts[1].view({1, -1}), layout, parts[2]};
  if (std::ssize(trained) < tokens) {
    batch.trained_tokens = parts[3];
    batch.target_slots = parts[4];
  }
  return batch;
}

}  // namespace conclave
