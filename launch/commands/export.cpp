#include "core/formats/export.h"

#include "core/model/base_format.h"
#include "core/tokenizer/files/tokenizer_files.h"
#include "core/tokenizer/pattern.h"
#include "launch/commands/commands.h"
#include "launch/export/adapter.h"
#include "launch/export/check.h"
#include "launch/export/model_card.h"
#include "launch/export/source.h"
#include "launch/job/log.h"
#include "launch/run/adapter_base.h"

namespace conclave {
namespace {

bool engines_agree(const std::string& pattern) try {
  return translate_pattern(pattern, "") == untranslated_pattern(pattern);
} catch (const InputError&) {
  return false;
}

void warn_of_older_patterns(const Vocabulary& vocabulary) {
  if (vocabulary.version > 1) return;
  for (const std::string& pattern : vocabulary.patterns) {
    if (engines_agree(pattern)) continue;
    log::warn(concat("this model was trained with PCRE2's reading of the split pattern ", pattern,
                     ", so the tokenizers library may give other ids for some texts"));
  }
}

// The family that --family names must hold the model. The model's own may give way to another.
const Family& choose_family(const Config& config, ExportFormat format, bool is_demanded) {
  const std::string& wanted = config.model.family;
  if (wanted.empty()) return family_for(config, format);
  const Family* own = find_family(wanted);
  if (!own) reject("--family is \"", wanted, "\"; expected one of ", published_families());
  const std::string obstacle = obstacle_to_export(*own, config, format);
  if (obstacle.empty()) return *own;
  if (is_demanded) reject("--family is ", wanted, ", but ", obstacle);
  const Family& other = family_for(config, format);
  log::warn(concat("exporting as ", other.model_type, ", because ", obstacle));
  return other;
}

const ElementFormat& named_type(const ExportOptions& options) {
  return format_named(options.type == "q4_k_m" ? "q4_k" : options.type);
}

// Collective. A LoRA run is as it was trained, with its adapters apart from its base.
StoredModel open_run(const Job& job, const ExportOptions& options,
                     std::optional<AdapterAndBase>& adapter) {
  const bool is_adapter = options.format == "peft";
  if (!is_adapter && options.reader) throw AgreedError("--reader is for --format peft");
  if (options.adapter && options.format != "gguf")
    throw AgreedError("--adapter is for --format gguf. For transformers, use --format peft");
  if (is_quantised(named_type(options).type) && (options.format != "gguf" || options.adapter))
    throw AgreedError(concat("--dtype ", options.type, " is for a whole model in --format gguf"));
  const StoredModel stored = open_without_base(
      job, options.model, is_adapter ? HubFiles::settings : HubFiles::everything, options.base);
  if (!options.base.empty() && stored.base.location.empty())
    throw AgreedError(
        concat("--base is for a fine-tune or an adapter, which ", options.model, " is not"));
  // If a LoRA run's base is a checkpoint that has not moved, --base is for the model before that.
  const bool has_base = !on_any_rank(
      *job.world(), !std::filesystem::exists(Path(stored.base.location) / "manifest.json"));
  if ((is_adapter || options.adapter) && !stored.config.lora.is_on()) {
    throw AgreedError(concat(is_adapter ? "--format peft" : "--adapter",
                             " is for a run with lora.rank, which ", options.model, " is not"));
  }
  if (!is_adapter) {
    StoredModel run = with_base(job, stored, has_base ? "" : options.base, "--base");
    if (options.adapter)
      expect_only_adapted(run.config,
                          open_model(job, run.base.location, HubFiles::settings).config);
    return run;
  }
  const bool fits = broadcast_text(*job.world(), why_too_large(stored.config)).empty();
  adapter.emplace(job, stored, options.base, options.checks && fits);
  if (!options.family.empty() && lower_case(options.family) != adapter->family().model_type)
    throw AgreedError(concat("--family is ", options.family, ", but an adapter has its base's, ",
                             adapter->family().model_type));
  return adapter->run;
}

// An adapter is small, and PEFT keeps it in fp32.
const ElementFormat& choose_type(const ExportOptions& options, const Provenance& source) {
  if (options.type != "auto") return named_type(options);
  return format_named(options.format == "peft" || options.adapter ? "fp32" : source.dtype);
}

// Collective. What the model was trained from, where that may lie on a quantised grid: a LoRA run's
// frozen weights, or a published model that came quantised. Otherwise it is null.
std::shared_ptr<const TensorSource> open_starting_point(const Job& job, const StoredModel& run) {
  Config config = run.config;
  config.train.precision = Precision::fp32;
  if (config.lora.is_on()) return as_held(run.weights(config), config);
  if (config.lora.published) return run.weights(config);
  try {
    const std::string& place = run.base.location;
    if (!place.empty() && open_without_base(job, place, HubFiles::settings).config.lora.published) {
      const StoredModel base = open_without_base(job, place, HubFiles::everything);
      if (base.config.moe.num_experts == config.moe.num_experts &&
          base.config.model.vocab_size == config.model.vocab_size)
        return base.weights(config);
    }
  } catch (const AgreedError& error) {
    log::warn(concat("the model that this one began as cannot be opened (", error.what(),
                     "). If it came quantised, rounding may undo the training"));
  }
  return nullptr;
}

// The class that a source came in holds only its own family of text model.
const Wrapper* choose_wrapper(const nlohmann::json& source, const Family& family) {
  const Wrapper* wrapper = wrapper_of(source);
  if (wrapper && !family.model_type.starts_with(wrapper->text_type)) {
    reject("this model came within ", wrapper->class_name,
           ", which cannot hold a text model of the family ", family.model_type,
           ". --trained-only writes the text model alone");
  }
  return wrapper;
}

void write_adapter(const StoredModel& run, const ExportedModel& exported,
                   const AdapterTarget& target, const Path& folder) {
  write_peft(exported, target, folder);
  write_file(folder / "README.md", model_card(run, exported, &target));
  if (!target.revision.empty()) return;
  log::info(concat("adapter_config.json names the base by its path here, ", target.base,
                   ". To publish the adapter, give the base's name on the Hub as --base"));
}

}  // namespace

void export_model(Job& job, const ExportOptions& options) {
  std::optional<AdapterAndBase> adapter;
  const StoredModel run = open_run(job, options, adapter);
  const StoredModel stored = adapter || options.adapter ? run : with_adapters_merged(run);
  const ExportFormat format =
      options.format == "gguf" ? ExportFormat::gguf : ExportFormat::hugging_face;
  Config config = stored.config;
  config.train.precision = Precision::fp32;
  if (!options.family.empty()) config.model.family = lower_case(options.family);
  if (stored.tokenizer->is_bytes() && config.model.vocab_size != stored.tokenizer->size()) {
    log::warn(concat("the model has ", plural(config.model.vocab_size, "token"),
                     ", but names no tokenizer other than bytes"));
  }
  warn_of_older_patterns(stored.tokenizer->vocabulary());
  const Family* family = nullptr;
  std::optional<AtomicOutput> draft;
  job.run_on_all_ranks([&] {
    if (job.is_leader()) draft.emplace(options.output, "--output");
    family = adapter ? &adapter->family() : &choose_family(config, format, !options.family.empty());
  });

  using Wanted = ExportSource::Wanted;
  const ExportSource source(job, stored,
                            format == ExportFormat::gguf      ? Wanted::record
                            : adapter || options.trained_only ? Wanted::files
                                                              : Wanted::files_and_tensors,
                            options.base);
  const ElementFormat& type = choose_type(options, source.record);
  const auto base = is_quantised(type.type) ? open_starting_point(job, run) : nullptr;
  const Wrapper* wrapper = nullptr;
  job.run_on_all_ranks([&] {
    if (format == ExportFormat::gguf || (!adapter && options.trained_only)) return;
    wrapper = choose_wrapper(
        adapter ? Provenance::of(*adapter->base.tokenizer).config : source.record.config, *family);
  });
  std::optional<ExportCheck> check;
  if (options.checks) check.emplace(job, run);
  job.run_with_heartbeat([&] {
    if (!draft) return;
    const auto weights = stored.weights(config);
    const ExportedModel exported{
        .config = config,
        .family = *family,
        .weights = *weights,
        .tokenizer = within_vocabulary(stored.tokenizer, config.model.vocab_size),
        .step = stored.step,
        .type = type.type,
        .is_trained = stored.step > 0 || stored.is_merged,
        .source = source.record,
        .untrained = source.untrained,
        .wrapper = wrapper,
        .base = base.get()};
    const Path& path = draft->path();
    if (options.adapter) {
      write_gguf_adapter(exported, path);
      if (check) check->check_gguf_adapter(exported, path);
    } else if (format == ExportFormat::gguf) {
      std::ranges::for_each(write_gguf(exported, path), log::warn);
      if (check) check->check_gguf(exported, path);
    } else if (adapter) {
      write_adapter(run, exported,
                    adapter->target(options.reader.value_or(AdapterReader::transformers)), path);
      if (check) check->check_adapter(exported, adapter->base, path);
    } else {
      write_hugging_face(exported, path, options.shard_bytes);
      write_file(path / "README.md", model_card(run, exported, nullptr));
      if (check) check->check_hugging_face(exported, path);
    }
    if (format != ExportFormat::gguf) source.copy_files(*exported.tokenizer, path);
    draft->publish();
  });
  if (!job.is_leader()) return;
  const bool own_code = family->modelling_file != nullptr;
  const Json result = {{"output", options.output},
                       {"format", options.format},
                       {"dtype", options.type == "auto" ? type.name : options.type},
                       {"step", stored.step},
                       {"family", family->model_type},
                       {"trust_remote_code", own_code},
                       {"check", check ? check->result() : Json()}};
  job.print(options.json ? to_line(result) + "\n"
                         : concat("wrote ", options.output,
                                  own_code ? "; load it with trust_remote_code=True" : "", "\n",
                                  check ? check->in_words() : ""));
}

}  // namespace conclave
