#include "parallel/train/guides.h"

#include "core/kernels/support/gradients.h"
#include "parallel/train/evaluation.h"
#include "parallel/train/run_schedule.h"

namespace conclave {
namespace {

class WithoutAdapters {
 public:
  explicit WithoutAdapters(const ShardedModel& model)
      : switch_(model.parameters().adapter_switch()) {
    switch_.is_off = true;
  }
  WithoutAdapters(const WithoutAdapters&) = delete;
  WithoutAdapters& operator=(const WithoutAdapters&) = delete;
  ~WithoutAdapters() { switch_.is_off = false; }

 private:
  AdapterSwitch& switch_;
};

// `ask` says what is wanted of a copy of a batch.
void run_copies(const ShardedModel& model, std::span<Batch> batches,
                const std::function<void(Batch& original, Batch& copy)>& ask) {
  std::vector<Batch> copies(batches.begin(), batches.end());
  for (size_t i = 0; i < copies.size(); ++i) {
    copies[i].step_key = nullptr;
    ask(batches[i], copies[i]);
  }
  const Totals unused = model.make_totals();
  run_schedule(model.schedule(std::ssize(copies), /*is_training=*/false), model, copies,
               {.totals = &unused});
}

// A sharded head is gathered for each batch, and one copy of it is enough.
void ask_teacher(const ShardedModel& teacher, std::span<Batch> batches) {
  const int64_t at_once = teacher.runtime().mesh.pipeline->size();
  Weight head;
  for (size_t first = 0; first < batches.size(); first += at_once) {
    const std::span some =
        batches.subspan(first, std::min<size_t>(at_once, batches.size() - first));
    run_copies(teacher, some, [](Batch& original, Batch& copy) {
      original.teacher = {};
      copy.head_inputs = &original.teacher;
    });
    for (Batch& batch : some) {
      if (!head.defined()) head = batch.teacher.matrix;
      batch.teacher.matrix = head;
    }
  }
}

void ask_reference(const ShardedModel& reference, std::span<Batch> batches) {
  const WithoutAdapters base(reference);
  run_copies(reference, batches, [](Batch& original, Batch& copy) {
    original.reference = copy.losses = copy.inputs.new_zeros({copy.targets.numel()}, at::kFloat);
  });
  for (Batch& batch : batches) {
    if (batch.reference.numel() > 0)
      reference.runtime().mesh.context_group->all_reduce(batch.reference)->wait();
    batch.reference = in_units(batch.reference.neg_(), loss_unit);
  }
}

// Each document's first target gets its sum.
std::vector<double> look_up(const ReferenceTable& table, const Documents& documents) {
  std::vector<double> values;
  const std::vector<uint64_t> keys = document_keys(documents);
  auto target = documents.targets.begin();
  for (size_t i = 0; i < keys.size(); ++i) {
    double sum = table.at(keys[i]);
    for (const auto end = target + documents.lengths[i]; target != end; ++target) {
      if (*target >= 0) values.push_back(std::exchange(sum, 0));
    }
  }
  return values;
}

}  // namespace

std::vector<uint64_t> document_keys(const Documents& documents) {
  std::vector<uint64_t> keys;
  for (int64_t at = 0; const int64_t length : documents.lengths) {
    uint64_t& key = keys.emplace_back();
    for (const int64_t end = at + length; at < end; ++at)
      key = random_bits(random_bits(key, documents.inputs[at]), documents.targets[at] + 1);
  }
  return keys;
}

void consult_guides(const Guides& guides, const ShardedModel& model,
                    std::span<const Documents> documents, std::span<Batch> batches) {
  if (guides.teacher) ask_teacher(*guides.teacher, batches);
  if (!model.config().uses_reference()) return;
  if (!guides.table) return ask_reference(guides.reference ? *guides.reference : model, batches);
  for (size_t i = 0; i < batches.size(); ++i) {
    if (documents[i].lengths.empty()) continue;
    batches[i].reference = model.runtime().device.copy_of(look_up(*guides.table, documents[i]));
  }
}

std::vector<double> reference_likelihoods(const Guides& guides, const ShardedModel& model,
                                          const Documents& documents,
                                          const std::function<bool(double share_done)>& goes_on) {
  if (!guides.table) {
    const WithoutAdapters base(model);
    return log_likelihoods(model, documents, goes_on);
  }
  std::vector<double> sums;
  for (const uint64_t key : document_keys(documents)) sums.push_back(guides.table->at(key));
  return sums;
}

}  // namespace conclave
