#include "core/model/batch.h"

#include <ATen/ops/empty.h>

#include "core/kernels/device.h"
#include "core/model/token_share.h"

namespace conclave {

Batch Batch::of(const Documents& given, const Device& device) {
  const auto on_device = at::device(device.location()).dtype(at::kInt);
  const int64_t tokens = std::ssize(given.inputs);
  if (tokens == 0) return {at::empty({0, 1}, on_device), at::empty({0, 1}, on_device)};
  const auto upload = [&](const std::vector<int32_t>& values) { return device.copy_of(values); };

  std::vector<int32_t> targets;
  std::vector<int32_t> trained;
  std::vector<int32_t> slots(tokens, -1);
  for (int32_t i = 0; i < tokens; ++i) {
    if (given.targets[i] < 0) continue;
    slots[i] = static_cast<int32_t>(trained.size());
    trained.push_back(i);
    targets.push_back(given.targets[i]);
  }
  std::vector<int32_t> all;
  std::vector<int64_t> sizes;
  for (const std::vector<int32_t>& part : {given.inputs, targets, trained, slots}) {
    all.insert(all.end(), part.begin(), part.end());
    sizes.push_back(std::ssize(part));
  }
  const std::vector<Tensor> parts = upload(all).unsqueeze(1).split_with_sizes(sizes);
  Batch batch{parts[0].view({1, -1}), parts[1].view({1, -1}),
              std::make_shared<DocumentLayout>(given.lengths, upload)};
  batch.positions = batch.documents->positions;
  if (std::ssize(trained) < tokens) {
    batch.trained_on_host = std::make_shared<std::vector<int32_t>>(std::move(trained));
    batch.trained_tokens = parts[2];
    batch.target_slots = parts[3];
  }
  return batch;
}

Batch Batch::continuing(std::vector<SequenceRun> runs, const Device& device) {
  if (runs.empty()) return of({}, device);
  std::vector<int32_t> all;  // the tokens, their positions, and then each run's last token
  std::vector<int32_t> positions;
  std::vector<int32_t> lasts;
  std::vector<int64_t> prompts;
  for (const auto& [sequence, tokens] : runs) {
    all.insert(all.end(), tokens.begin(), tokens.end());
    for (int64_t i = 0; i < std::ssize(tokens); ++i)
      positions.push_back(static_cast<int32_t>(sequence->length + i));
    lasts.push_back(static_cast<int32_t>(all.size() - 1));
    if (sequence->length == 0) prompts.push_back(std::ssize(tokens));
  }
  all.insert(all.end(), positions.begin(), positions.end());
  all.insert(all.end(), lasts.begin(), lasts.end());
  const auto upload = [&](const std::vector<int32_t>& values) { return device.copy_of(values); };
  const std::vector<Tensor> parts = upload(all).split(std::ssize(positions));
  return {
      .inputs = parts[0].unsqueeze(0),
      .documents = prompts.empty() ? nullptr : std::make_shared<DocumentLayout>(prompts, upload),
      .trained_tokens = parts[2].unsqueeze(1),
      .positions = parts[1],
      .continued = std::move(runs),
      .device = &device};
}

Tensor Batch::target_documents() const {
  const Tensor of_tokens = positions.eq(0).cumsum(0).sub_(1);
  return trained_tokens.defined() ? of_tokens.index_select(0, trained_tokens.flatten()) : of_tokens;
}

int64_t Batch::length() const {
  return documents ? documents->longest() : (share ? share->whole : *this).inputs.size(1);
}

int64_t Batch::targets_before(int64_t token) const {
  if (!trained_on_host) return token;
  return std::ranges::lower_bound(*trained_on_host, token) - trained_on_host->begin();
}

}  // namespace conclave
