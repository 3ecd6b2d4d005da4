#include "parallel/train/evaluation.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "core/kernels/support/gradients.h"
#include "parallel/train/run_schedule.h"

namespace conclave {
namespace {

constexpr int64_t batches_at_once = 64;

// Adds the length of its targets' text to `bytes`.
Batch read_batch(const Sequences& data, const MicroBatch& range, const Device& device,
                 std::span<const int64_t> token_bytes, int64_t& bytes) {
  const auto count = [&](std::span<const int32_t> targets) {
    for (const int32_t target : targets)
      bytes += target >= 0 && target < std::ssize(token_bytes) ? token_bytes[target] : 0;
  };
  if (data.is_ragged()) {
    const Documents documents = data.read_documents(range.first, range.size);
    count(documents.targets);
    return Batch::of(documents, device);
  }
  Tensor tokens = at::empty({2, range.size, data.length()}, at::kInt);
  data.read(range.first, range.size, pointer<int32_t>(tokens[0]), pointer<int32_t>(tokens[1]));
  count(std::span(pointer<int32_t>(tokens[1]), tokens[1].numel()));
  tokens = tokens.to(device.location());
  return {.inputs = tokens[0], .targets = tokens[1]};
}

void run_forward(const ShardedModel& model, const std::vector<Batch>& batches,
                 const Totals& totals) {
  run_schedule(model.schedule(std::ssize(batches), /*is_training=*/false), model, batches,
               {.totals = &totals});
}

// Consecutive documents, as many as fit in `tokens` each, and at least one.
std::vector<Documents> cut_into_batches(const Documents& all, int64_t tokens) {
  std::vector<Documents> batches;
  for (int64_t first = 0; const int64_t length : all.lengths) {
    if (batches.empty() || std::ssize(batches.back().inputs) + length > tokens)
      batches.emplace_back();
    Documents& batch = batches.back();
    std::copy_n(all.inputs.begin() + first, length, std::back_inserter(batch.inputs));
    std::copy_n(all.targets.begin() + first, length, std::back_inserter(batch.targets));
    batch.lengths.push_back(length);
    first += length;
  }
  return batches;
}

int64_t count_targets(std::span<const int32_t> targets) {
  return std::ssize(targets) - std::ranges::count(targets, -1);
}

}  // namespace

void Evaluation::add(const Evaluation& other) {
  tokens += other.tokens;
  bytes += other.bytes;
  loss += (other.loss - loss) * (static_cast<double>(other.tokens) / static_cast<double>(tokens));
  expert_tokens.resize(other.expert_tokens.size());
  for (size_t layer = 0; layer < expert_tokens.size(); ++layer) {
    std::vector<int64_t>& counts = expert_tokens[layer];
    counts.resize(other.expert_tokens[layer].size());
    std::ranges::transform(counts, other.expert_tokens[layer], counts.begin(), std::plus<>());
  }
}

Evaluation evaluate(const ShardedModel& model, const Sequences& data,
                    std::span<const int64_t> token_bytes, const TokenRouting* routing) {
  const Mesh& mesh = model.runtime().mesh;
  Totals totals = model.make_totals();
  totals.by_token = routing;
  const std::vector<MicroBatch> share =
      share_of_batch(data.per_epoch(), model.config().train.micro_batch_size,
                     mesh.data_parallel->rank(), mesh.data_parallel->size());
  std::vector<Batch> batches;
  int64_t bytes = 0;
  for (const MicroBatch& range : share) {
    batches.push_back(read_batch(data, range, model.runtime().device, token_bytes, bytes));
    if (std::ssize(batches) == batches_at_once || &range == &share.back())
      run_forward(model, std::exchange(batches, {}), totals);
  }
  mesh.world->all_reduce(totals.all)->wait();
  const bool counts_bytes = mesh.stage_index == 0 && mesh.context_group->rank() == 0;
  const Tensor all_bytes = totals.all.new_full({1}, counts_bytes ? bytes : 0);
  mesh.world->all_reduce(all_bytes)->wait();
  const int64_t tokens = data.epoch_tokens().trained;
  return {totals.cross_entropy.item<double>() / static_cast<double>(tokens), tokens,
          all_bytes.item<int64_t>(), model.spec().of_moe_layers(totals.read_expert_tokens())};
}

Tensor all_logits(const ShardedModel& model, const Tensor& inputs) {
  Tensor logits;
  const std::array batches{Batch{.inputs = inputs, .logits = &logits}};
  run_schedule(model.schedule(1, /*is_training=*/false), model, batches, {});
  return logits;
}

// The batches do not depend on the layout. Each target's loss is written by one rank alone, so the
// sum over ranks is exact.
std::vector<double> log_likelihoods(const ShardedModel& model, const Documents& documents,
                                    const std::function<bool(double share_done)>& goes_on) {
  constexpr int64_t most_tokens = 2048;
  const Runtime& runtime = model.runtime();
  const int64_t ranks = runtime.mesh.data_parallel->size();
  std::vector<Documents> all =
      cut_into_batches(documents, std::min(most_tokens, model.micro_batch_tokens()));
  all.resize(round_up(std::ssize(all), ranks));
  const Totals totals = model.make_totals();
  const Tensor losses = totals.all.new_zeros({count_targets(documents.targets)}, at::kFloat);
  const int64_t at_once = 4 * int64_t{runtime.mesh.pipeline->size()};
  std::vector<Batch> batches;
  for (int64_t i = 0, first = 0; i < std::ssize(all); ++i) {
    const int64_t targets = count_targets(all[i].targets);
    if (i % ranks == runtime.mesh.data_parallel->rank())
      batches.emplace_back(Batch::of(all[i], runtime.device)).losses =
          losses.narrow(0, first, targets);
    first += targets;
    if (std::ssize(batches) < at_once && i + 1 < std::ssize(all)) continue;
    if ((i + 1) % ranks != 0) continue;
    if (!goes_on(static_cast<double>(i) / static_cast<double>(all.size()))) return {};
    run_forward(model, std::exchange(batches, {}), totals);
  }
  runtime.mesh.world->all_reduce(losses)->wait();

  const Tensor on_host = in_units(losses.cpu(), loss_unit);
  const double* next = pointer<double>(on_host);
  std::vector<double> sums;
  sums.reserve(documents.lengths.size());
  for (std::span targets(documents.targets); const int64_t length : documents.lengths) {
    const double* first = std::exchange(next, next + count_targets(targets.first(length)));
    sums.push_back(-std::accumulate(first, next, 0.0));
    targets = targets.subspan(length);
  }
  return sums;
}

}  // namespace conclave
