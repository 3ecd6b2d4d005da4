#include "launch/run/published_model.h"

#include "core/formats/peft/read.h"
#include "core/formats/rounding.h"
#include "core/tokenizer/files/tokenizer_files.h"
#include "launch/config/print.h"
#include "launch/job/log.h"
#include "launch/run/adapter_base.h"
#include "launch/run/provenance.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

Config checked(Config config, const Path& file) {
  config.train.micro_batch_size = 1;  // contexts are long
  Config resolved = resolve(parse_settings(to_json(config), file));
  resolved.lora.published = config.lora.published;
  return resolved;
}

StoredModel open_whole(const Path& folder, const std::string& pinned_name, HubFiles files) {
  const HuggingFaceSettings settings(folder / "config.json");
  StoredModel model{.path = folder,
                    .origin = Origin::imported,
                    .config = checked(settings.config, folder / "config.json"),
                    .step = settings.step,
                    .tokenizer = load_model_tokenizer(folder),
                    .has_no_router = settings.family->hugging_face[0].is_dense,
                    .folder = folder};
  std::shared_ptr<const HuggingFaceModel> imported;
  if (files == HubFiles::everything) {
    imported = std::make_shared<const HuggingFaceModel>(folder, settings);
    std::ranges::for_each(settings.warnings, log::warn);
    model.weight_files = list_weight_files(folder);
    model.untrained = imported->untrained;
    model.config.lora.published = imported->weights.formats();
    if (imported->weights.type_of("token_embedding") == ElementType::fp32)
      model.config.train.precision = Precision::fp32;
    model.weights = with_growth(model.config, [imported](const Config& wanted) {
      return imported->weights.with(std::make_shared<RandomWeights>(initial_weights(wanted)));
    });
  }
  HfMetadata hf_metadata = HfMetadata::of(*model.tokenizer);
  hf_metadata.source = read_provenance(folder, pinned_name, imported.get());
  model.tokenizer = hf_metadata.attach_to(*model.tokenizer);
  return model;
}

// Collective. The base may not be an adapter too, or one could name itself.
StoredModel open_named_base(const Job& job, const Path& adapter, const std::string& location,
                            HubFiles files) try {
  if (location.empty()) throw AgreedError("base_model_name_or_path is not set");
  return with_adapters_merged(
      with_base(job, open_without_base(job, location, files, {}), "", "--base"));
} catch (const AgreedError& error) {
  throw AgreedError(concat("the adapter in ", adapter.string(),
                           " needs its base model, which cannot be opened (", error.what(),
                           "). Say where it is with --base, or in its ", adapter_config_file));
}

// The adapter's own tokenizer and generation settings, or else its base's.
SharedTokenizer tokenizer_of_adapter(const Path& folder, const StoredModel& base) {
  const SharedTokenizer tokenizer = holds_tokenizer(folder)
                                        ? inherit(load_tokenizer(folder), *base.tokenizer, 0)
                                        : base.tokenizer;
  HfMetadata hf_metadata = HfMetadata::of(*tokenizer);
  HfMetadata own;
  own.read_model(folder);
  hf_metadata.generation.update(own.generation);
  hf_metadata.source = with_licence_of(folder, Provenance::of(*tokenizer));
  return hf_metadata.attach_to(*tokenizer);
}

// Collective.
StoredModel open_adapter(const Job& job, const Path& folder, HubFiles files,
                         const std::string& moved) {
  std::optional<PeftSettings> settings;
  job.run_on_all_ranks([&] { settings.emplace(folder / adapter_config_file); });
  const std::string location = moved.empty() ? settings->base : moved;
  const StoredModel base = open_named_base(job, folder, location, files);
  StoredModel model = base;
  model.path = folder;
  model.step = 0;
  model.is_merged = true;
  model.config.lora.published = nullptr;
  model.digest = model.pinned_name = "";
  model.base = {location};
  model.config.data = {.tokenizer = base.config.data.tokenizer};
  job.run_with_heartbeat([&] {
    model.tokenizer = tokenizer_of_adapter(folder, base);
    // As in AutoPeftModel, the vocabulary grows to hold the adapter's new tokens.
    int64_t& vocab_size = model.config.model.vocab_size;
    if (model.tokenizer->size() > base.tokenizer->size())
      vocab_size = std::max(vocab_size, model.tokenizer->size());
    if (files == HubFiles::settings && !fs::exists(folder / adapter_weights_file)) return;
    const Family* named = find_family(base.config.model.family);
    const auto adapter = std::make_shared<const PeftAdapter>(
        folder, *settings, model.config,
        named ? *named : family_for(base.config, ExportFormat::hugging_face));
    model.config = adapter->config();
    if (!base.weights) return;
    if (!base.digest.empty()) model.weight_files = {base.path / "manifest.json"};
    model.weight_files.insert(model.weight_files.end(),
                              {folder / adapter_config_file, folder / adapter_weights_file});
    model.weights = with_growth(model.config, [adapter, base](const Config& wanted) {
      Config of_base = wanted;
      of_base.train.precision = Precision::fp32;
      of_base.model.tie_embeddings = base.config.model.tie_embeddings;
      const std::shared_ptr<const TensorSource> frozen = base.weights(of_base);
      return rounded_for(wanted, adapter->merge(frozen), frozen);
    });
  });
  return model;
}

// Collective.
StoredModel open_folder(const Job& job, const Path& folder, const std::string& pinned_name,
                        HubFiles files, const AdapterBase& base) {
  bool is_adapter = false;
  job.run_on_all_ranks([&] { is_adapter = holds_adapter(folder); });
  std::optional<StoredModel> model;
  if (on_any_rank(*job.world(), is_adapter)) {
    if (!base) throw AgreedError(concat(folder.string(), " is itself an adapter"));
    model = open_adapter(job, folder, files, *base);
  } else {
    job.run_with_heartbeat([&] { model = open_whole(folder, pinned_name, files); });
  }
  if (holds_tokenizer(folder)) model->config.data.tokenizer = fs::absolute(folder);
  return *model;
}

}  // namespace

bool holds_published_model(const Path& folder) {
  return fs::exists(folder / "config.json") || fs::exists(folder / adapter_config_file);
}

StoredModel open_published(const Job& job, const Path& folder, HubFiles files,
                           const AdapterBase& base) {
  return open_folder(job, folder, "", files, base);
}

StoredModel open_from_hub(const Job& job, const std::string& name, HubFiles files,
                          const AdapterBase& base) {
  const Path folder = fetch_hub_model(job, name, files, [](const Path& file) {
    if (file.filename() == adapter_config_file) return void(PeftSettings(file));
    checked(HuggingFaceSettings(file).config, file);
  });
  // Hosts may have their caches in different places, and the ranks' settings must be the same.
  const std::string pinned_name =
      concat(name.substr(0, name.find('@')), "@", folder.filename().string());
  StoredModel model = open_folder(job, folder, pinned_name, files, base);
  model.path = name;
  model.pinned_name = pinned_name;
  if (holds_tokenizer(folder)) model.config.data.tokenizer = name;
  return model;
}

}  // namespace conclave
