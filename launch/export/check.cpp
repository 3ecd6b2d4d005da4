#include "launch/export/check.h"

#include "core/chat/date.h"
#include "core/formats/gguf/adapter.h"
#include "core/formats/gguf/gguf.h"
#include "core/formats/hugging_face/import.h"
#include "core/formats/peft/read.h"
#include "core/formats/rounding.h"
#include "core/model/base_format.h"
#include "core/model/lora/adapter_spec.h"
#include "launch/data/datasets.h"
#include "parallel/train/evaluation.h"

namespace conclave {
namespace {

constexpr int64_t checked_tokens = 2048;

class Zeros final : public TensorSource {
 public:
  void read(const std::string& /*name*/, int64_t /*start*/, std::span<float> out) const override {
    std::ranges::fill(out, 0.0F);
  }
};

Config without_adapters(Config config) {
  config.lora = {};
  return config;
}

// Collective. A run that held nothing out is checked on its training data.
std::optional<Sequences> sample_of_data(const Job& job, const StoredModel& run) {
  DataConfig source = run.config.data;
  if (source.validation.empty() && source.validation_fraction == 0)
    source.validation = source.train;
  if (!source.validation.empty()) source.train.clear();
  if (source.validation.empty() && source.train.empty()) return {};
  source.validation_names.clear();
  source.packing = false;
  if (source.row_use == RowUse::prompts) source.row_use = RowUse::conversations;
  if (source.date.empty()) source.date = broadcast_text(*job.world(), today());
  Datasets data(job, source, run.tokenizer);
  ModelConfig read_as = run.config.model;
  if (!data.has_conversations())
    read_as.context_length = std::min(read_as.context_length, checked_tokens / 4);
  std::vector<ValidationSet> sets;
  job.run_on_all_ranks([&] { sets = data.validation_sets(read_as, checked_tokens); });
  if (sets.empty()) return {};
  return sets[0].sequences;
}

// In fp32, so that the only rounding is the export's.
double loss_on(const Sequences& sequences, Config config, const TensorSource& weights) {
  config.parallel = {};
  config.train.micro_batch_size = 1;
  const std::unique_ptr<Device> device = open_cpu();
  const Mesh alone{single_rank(), 1};
  const ShardedModel model(config, {config, *device, alone, at::kFloat},
                           ShardedModel::Use::inference);
  model.parameters().load(weights);
  return evaluate(model, sequences).loss;
}

// Rounding may send a token to another expert, which counts for more among few tokens.
double allowed_gap(double loss, int64_t tokens, ElementType type) {
  return format_of(type).loss_gap * (1 + loss) *
         std::sqrt(std::max(1.0, 512.0 / static_cast<double>(tokens)));
}

// Regresses what the export changes in the base's matrices on what training did. Returns the slope,
// unless the rounding's noise hides it.
std::optional<double> expect_training_kept(const ExportedModel& exported,
                                           const TensorSource& read) {
  double trained = 0;
  double kept = 0;
  double noise = 0;
  std::array<std::vector<float>, 3> values;
  auto& [base, ours, theirs] = values;
  for (const ModelSpec spec(exported.config); const ParameterInfo& info : spec.parameters) {
    for (int64_t start = 0; info.is_projection && start < info.size(); start += std::ssize(base)) {
      for (std::vector<float>& piece : values)
        piece.resize(std::min<int64_t>(1 << 20, info.size() - start));
      exported.base->read(info.name, start, base);
      exported.weights.read(info.name, start, ours);
      read.read(info.name, start, theirs);
      for (size_t i = 0; i < base.size(); ++i) {
        const double change = ours[i] - base[i];
        const double lost = change * (theirs[i] - ours[i]);
        trained += change * change;
        kept += change * change + lost;
        noise += lost * lost;
      }
    }
  }
  const double doubt = 4 * std::sqrt(noise);
  if (kept + doubt < 0.8 * trained) {
    reject("the export was not kept: rounding to ", format_of(exported.type).name, " keeps only ",
           fixed(100 * std::max(0.0, kept / trained), 0),
           "% of what training changed. Choose a --dtype with more bits, or ",
           "for a LoRA run --adapter; --no-check writes it all the same");
  }
  return doubt < 0.2 * trained ? std::optional(kept / trained) : std::nullopt;
}

class SumOfWeights final : public TensorSource {
 public:
  SumOfWeights(const TensorSource& first, const TensorSource& second)
      : first_(first), second_(second) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    std::vector<float> terms(out.size());
    first_.read(name, start, terms);
    second_.read(name, start, out);
    std::ranges::transform(terms, out, out.begin(), std::plus());
  }

 private:
  const TensorSource& first_;
  const TensorSource& second_;
};

void expect_no_difference(const std::string& tensor) {
  if (!tensor.empty())
    fail("the export was not kept: read back, its ", tensor, " is not the model's");
}

}  // namespace

std::string why_too_large(const Config& config) {
  const int64_t bytes = 4 * ModelSpec(config).counts().total;
  const int64_t memory = open_cpu()->memory_bytes();
  if (bytes <= memory / 2) return "";
  return concat("in fp32 the model takes ", as_bytes(bytes), ", over half of this host's ",
                as_bytes(memory));
}

std::string first_difference(const TensorSource& ours, const TensorSource& theirs,
                             const Config& config, const TensorNames& names,
                             const Tolerance& allowed) {
  const ModelSpec spec(config);
  std::vector<float> first;
  std::vector<float> second;
  for (const ForeignTensor& tensor : list_foreign_tensors(spec, names)) {
    for (const auto& [start, size] : tensor.runs) {
      for (int64_t done = 0; done < size; done += std::ssize(first)) {
        first.resize(std::min<int64_t>(1 << 20, size - done));
        second.resize(first.size());
        ours.read(tensor.parameter->name, start + done, first);
        theirs.read(tensor.parameter->name, start + done, second);
        to_foreign_values(tensor.coding, first);  // which may round them
        to_our_values(tensor.coding, first);
        float largest = 0;
        for (const float value : first)
          largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
        const auto is_near = [most = allowed(tensor, largest)](float one, float other) {
          return std::abs(one - other) <= most || one == other ||
                 (std::isnan(one) && std::isnan(other));
        };
        if (!std::ranges::equal(first, second, is_near)) return tensor.stored.name;
      }
    }
  }
  return "";
}

ExportCheck::ExportCheck(const Job& job, const StoredModel& run) : run_(run) {
  why_no_loss_ = broadcast_text(*job.world(), why_too_large(run.config));
  if (!why_no_loss_.empty()) return;
  try {
    sequences_ = sample_of_data(job, run);
    if (!sequences_) why_no_loss_ = "the model has no validation data";
  } catch (const AgreedError& error) {
    why_no_loss_ = concat("its data cannot be read (", error.what(), ")");
  }
}

void ExportCheck::check_hugging_face(const ExportedModel& exported, const Path& path) {
  HuggingFaceSettings settings(path / "config.json");
  const HuggingFaceModel read(path, settings);
  settings.config.model.context_length = exported.config.model.context_length;
  if (const std::string lost = changed_setting(exported.config, settings.config); !lost.empty())
    fail("the export was not kept: ", lost, ", but not in its config.json");
  check_whole(exported, exported.family.hugging_face[0], read.weights,
              [&](const ForeignTensor&, double magnitude) {
                return largest_rounding(magnitude, exported.type);
              });
}

void ExportCheck::check_gguf(const ExportedModel& exported, const Path& path) {
  WeightTensors tensors = open_gguf_tensors(path);
  const TensorNames& names = exported.family.gguf.names;
  std::map<std::string, ElementType> types;
  for (const auto& [name, tensor] : tensors) types[name] = tensor.type;
  check_whole(exported, names, ForeignWeights(tensors, ModelSpec(exported.config), names, path),
              [&](const ForeignTensor& tensor, double magnitude) {
                return largest_rounding(magnitude, types.at(tensor.stored.name));
              });
}

void ExportCheck::check_whole(const ExportedModel& exported, const TensorNames& names,
                              const ForeignWeights& read, const Tolerance& rounding) {
  const auto weights = read.with(std::make_shared<RandomWeights>(initial_weights(exported.config)));
  expect_no_difference(
      first_difference(exported.weights, *weights, exported.config, names, rounding));
  if (exported.base) kept_share_ = expect_training_kept(exported, *weights);
  compare_losses(exported.config, *weights, exported.type);
}

// What the two forms of the adapter add to a base of zeros needs none of the real base's weights.
void ExportCheck::check_changes(const ExportedModel& exported, const TensorNames& names,
                                const TensorSource& read) {
  const auto zeros = std::make_shared<Zeros>();
  const std::shared_ptr<const TensorSource> adapters(zeros, &exported.weights);
  const auto rounding = [&](const ForeignTensor& /*tensor*/, double magnitude) {
    return 1e-4 * magnitude + 16 * largest_rounding(magnitude, exported.type);
  };
  expect_no_difference(
      first_difference(*merge_adapters(with_adapters(zeros, adapters), exported.config), read,
                       without_adapters(exported.config), names, rounding));
}

void ExportCheck::check_adapter(const ExportedModel& exported, const StoredModel& base,
                                const Path& path) {
  const Config plain = without_adapters(exported.config);
  const PeftAdapter read(path, PeftSettings(path / adapter_config_file), plain, exported.family);
  check_changes(exported, exported.family.hugging_face[0], *read.merge(std::make_shared<Zeros>()));
  if (sequences_)
    compare_losses(plain, *read.merge(as_held(base.weights(plain), exported.config)),
                   exported.type);
}

void ExportCheck::check_gguf_adapter(const ExportedModel& exported, const Path& path) {
  const Config plain = without_adapters(exported.config);
  const TensorNames& names = exported.family.gguf.names;
  const auto changes =
      read_gguf_changes(path, ModelSpec(plain), names, exported.config.lora.scale())
          .with(std::make_shared<Zeros>());
  check_changes(exported, names, *changes);
  const auto base = as_held(run_.weights(exported.config), exported.config);
  compare_losses(plain, SumOfWeights(*base, *changes), exported.type);
}

void ExportCheck::compare_losses(const Config& config, const TensorSource& read, ElementType type) {
  if (!sequences_) return;
  Config exact = run_.config;
  exact.train.precision = Precision::fp32;
  run_loss_ = loss_on(*sequences_, exact, *run_.weights(exact));
  export_loss_ = loss_on(*sequences_, without_adapters(config), read);
  const double allowed = allowed_gap(run_loss_, sequences_->epoch_tokens().trained, type);
  if (!std::isfinite(run_loss_) || std::abs(export_loss_ - run_loss_) <= allowed) return;
  fail("the export was not kept: its loss is ", fixed(export_loss_, 4), " and the run's ",
       fixed(run_loss_, 4), ", where rounding explains a gap of ", fixed(allowed, 4), ". ",
       type == ElementType::fp32 ? "--no-check"
       : is_quantised(type)      ? "Choose a --dtype with more bits; or --no-check"
                                 : "Use --dtype fp32; or --no-check",
       " writes it all the same");
}

Json ExportCheck::result() const {
  Json fields = {{"compared", "tensors"}, {"reason", why_no_loss_}};
  if (sequences_) {
    fields = {{"compared", "tensors and loss"},
              {"loss", export_loss_},
              {"run_loss", run_loss_},
              {"gap", export_loss_ - run_loss_},
              {"tokens", sequences_->epoch_tokens().trained}};
  }
  if (kept_share_) fields["kept_share"] = *kept_share_;
  return fields;
}

std::string ExportCheck::in_words() const {
  const std::string end = kept_share_ ? concat("; it keeps ", fixed(100 * *kept_share_, 0),
                                               "% of what training changed\n")
                                      : "\n";
  if (!sequences_)
    return concat("read back in pieces, every tensor matches; the loss was not compared, because ",
                  why_no_loss_, end);
  return concat("read back, every tensor matches, and its loss ", fixed(export_loss_, 4),
                " is beside the run's loss ", fixed(run_loss_, 4), ", over ",
                plural(sequences_->epoch_tokens().trained, "token"), end);
}

}  // namespace conclave
