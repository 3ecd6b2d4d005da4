#include "launch/export/adapter.h"

#include "core/model/lora/adapter_spec.h"
#include "launch/export/check.h"
#include "launch/run/adapter_base.h"

namespace conclave {
namespace {

StoredModel open_base(const Job& job, const StoredModel& run, const std::string& place,
                      HubFiles files) try {
  return open_without_base(job, place, files);
} catch (const AgreedError& error) {
  throw AgreedError(concat("the adapter in ", run.path.string(), " needs its base model, ", place,
                           ", which cannot be opened (", error.what(),
                           "). Restore it, or say where it is with --base"));
}

// Collective. Other files may hold the same weights, as the export of a run does.
void expect_same_weights(const Job& job, const StoredModel& run, const StoredModel& named,
                         const TensorNames& names) {
  if (record_of(job, named).digest == run.base.digest) return;
  const std::string other =
      concat(named.path.string(), " is not the model that this adapter was trained on");
  std::optional<StoredModel> own;
  try {
    own = open_model(job, run.base.location);
  } catch (const AgreedError&) {
    own.reset();
  }
  if (!own || record_of(job, *own).digest != run.base.digest)
    throw AgreedError(
        concat(other, ": its digest is not ", run.base.digest, ". Give that model as --base"));
  job.run_with_heartbeat([&] {
    if (!job.is_leader()) return;
    const StoredModel whole = with_adapters_merged(*own);
    Config exact = whole.config;
    exact.train.precision = Precision::fp32;
    Config theirs = named.config;
    theirs.model.context_length = exact.model.context_length;
    if (const std::string key = changed_setting(exact, theirs); !key.empty())
      reject(other, ", in which ", key);
    const std::string tensor =
        first_difference(*whole.weights(exact), *named.weights(named.config), named.config, names,
                         [](const ForeignTensor&, double) { return 0.0; });
    if (!tensor.empty())
      reject(other, ": its ", tensor, " differs from that of ", run.base.location,
             ". Export that with --dtype fp32, and give the result as --base");
  });
}

}  // namespace

void expect_only_adapted(const Config& run, const Config& base) {
  Config theirs = base;
  theirs.model.context_length = run.model.context_length;
  theirs.model.vocab_size = run.model.vocab_size;
  if (const std::string key = changed_setting(run, theirs); !key.empty()) {
    throw AgreedError(
        concat(key, " in this run, but not in its base, and an adapter cannot carry that. ",
               "Use --format hf or gguf, which hold the whole model"));
  }
  for (int64_t token = base.model.vocab_size; token < theirs.model.vocab_size; ++token) {
    if (std::ranges::binary_search(run.lora.tokens, token)) continue;
    throw AgreedError(concat("token ", token,
                             " is new, but not in lora.tokens, so an adapter has no embedding for "
                             "it. Use --format hf or gguf"));
  }
}

AdapterAndBase::AdapterAndBase(const Job& job, const StoredModel& checkpoint,
                               const std::string& named, bool runs_model)
    : run(checkpoint) {
  const std::string place = named.empty() ? run.base.location : named;
  const bool is_pinned = named.empty() && !Path(place).is_absolute();
  base = open_base(job, run, place,
                   is_pinned && !runs_model ? HubFiles::settings : HubFiles::everything);
  if (base.origin != Origin::imported || base.is_merged) {
    throw AgreedError(concat("PEFT cannot load this adapter's base, ", place, ", which is ",
                             base.is_merged ? "an adapter" : "a Conclave checkpoint",
                             ". Export that with --format hf --dtype fp32 and give the result as "
                             "--base, or export this run with --format hf"));
  }
  if (!is_pinned) expect_same_weights(job, run, base, family().hugging_face[0]);
  expect_only_adapted(run.config, base.config);
  run.config.lora.published = base.config.lora.published;
  if (!base.weights) return;
  run.weights = [adapters = checkpoint.weights, frozen = base.weights](const Config& wanted) {
    return with_adapters(frozen(wanted), adapters(wanted));
  };
}

const Family& AdapterAndBase::family() const {
  return *find_family(base.config.model.family.empty() ? "conclave" : base.config.model.family);
}

AdapterTarget AdapterAndBase::target(AdapterReader reader) const {
  const Provenance known = Provenance::of(*base.tokenizer);
  if (!known.name.empty()) return {reader, known.name, known.commit};
  return {reader, std::filesystem::absolute(base.folder)};
}

}  // namespace conclave
