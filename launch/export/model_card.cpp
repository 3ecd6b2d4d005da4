#include "launch/export/model_card.h"

#include "core/tokenizer/unicode.h"
#include "launch/config/print.h"
#include "launch/experiments/run_record.h"
#include "launch/hub/hub_data.h"

namespace conclave {
namespace {

// Markdown and HTML give no meaning to what is left.
std::string as_markdown(const std::string& text) {
  std::string escaped;
  for (const char c : Json::parse(to_line(text)).get<std::string>()) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_plain = byte > 127 || std::isalnum(byte) != 0 ||
                          std::string_view(" +,-./").find(c) != std::string::npos;
    escaped += is_plain ? std::string{c} : concat("&#", int{byte}, ";");
  }
  return escaped;
}

std::string last_part(const std::string& path) {
  return is_hub_data(path) ? path : (Path(path) / "").parent_path().filename().string();
}

std::string header(const ExportedModel& exported, const AdapterTarget* adapter) {
  const Provenance& source = exported.source;
  Json fields = {{"library_name", adapter ? "peft" : "transformers"},
                 {"pipeline_tag", "text-generation"},
                 {"tags", {"conclave"}}};
  // The adapter's base may be a later model than the one that the run descends from.
  const std::string base = !adapter ? source.name : adapter->revision.empty() ? "" : adapter->base;
  if (!base.empty()) fields["base_model"] = base;
  for (const auto& [key, value] : source.card) fields[key] = value;
  std::string text = "---\n";
  for (const auto& [key, value] : fields.items()) text += concat(key, ": ", to_line(value), "\n");
  return text + "---\n";
}

std::string origin(const StoredModel& run, const ExportedModel& exported,
                   const AdapterTarget* adapter) {
  const Provenance& source = exported.source;
  const std::string local = adapter ? adapter->base
                            : !source.location.empty()
                                ? from_printable(source.location).value_or("")
                                : run.config.train.init_from;
  const bool is_public = adapter ? !adapter->revision.empty() : !source.name.empty();
  const std::string base =
      is_public ? concat(as_markdown(adapter ? adapter->base : source.name), ", at commit ",
                         as_markdown(adapter ? adapter->revision : source.commit))
                : "a local model, " + as_markdown(last_part(local));
  const std::string what = adapter               ? "A LoRA adapter for " + base
                           : local.empty()       ? "A model trained from scratch"
                           : exported.is_trained ? "A fine-tune of " + base
                                                 : "A conversion of " + base;
  const ParameterCounts counts = ModelSpec(exported.config).counts();
  const auto millions = [](int64_t count) {
    return fixed(static_cast<double>(count) / 1e6, 1) + "M";
  };
  return concat(what, ", made with Conclave. The model has ", millions(counts.total), " parameters",
                counts.active < counts.total
                    ? concat(", of which each token uses ", millions(counts.active))
                    : "",
                ".", source.licences.empty() ? "" : " Its base's licence is in this folder.", "\n");
}

std::string settings(const StoredModel& run) {
  const Config& config = run.config;
  std::string text = concat("\n## Training\n\nThese are the weights after step ",
                            with_commas(run.step), ".\n\n| Key | Value |\n| --- | --- |\n");
  for (const auto& [key, paths] :
       {std::pair{"data.train", config.data.train}, {"data.validation", config.data.validation}}) {
    std::string names;
    for (const std::string& path : paths)
      names += concat(names.empty() ? "" : ", ", as_markdown(last_part(path)));
    if (!names.empty()) text += concat("| `", key, "` | ", names, " |\n");
  }
  std::vector<const char*> keys{"train.objective",
                                "data.packing",
                                "model.context_length",
                                "train.steps",
                                "train.batch_size",
                                "train.precision",
                                "optimizer.name",
                                "optimizer.lr",
                                "optimizer.schedule",
                                "optimizer.warmup_steps",
                                "optimizer.weight_decay",
                                "moe.balance_loss",
                                "seed"};
  if (config.lora.is_on()) keys.insert(keys.end(), {"lora.rank", "lora.alpha", "lora.targets"});
  for (const char* key : keys)
    text += concat("| `", key, "` | `", value_as_yaml(config, key), "` |\n");
  return text;
}

// A checkpoint that has been copied out of its run has none.
std::string scores(const StoredModel& run) try {
  const RunRecord record = read_run((run.path / "").parent_path().parent_path().parent_path());
  std::string rows;
  const auto add = [&](const std::string& name, const Curve& curve) {
    auto last = curve.upper_bound(run.step);
    if (last == curve.begin()) return;
    --last;
    rows +=
        concat("| ", name, " | ", fixed(last->second, 4), " | ", with_commas(last->first), " |\n");
  };
  if (!run.config.trains_by(ObjectiveChoice::grpo)) add("Training loss", record.loss);
  add("Validation loss", record.val_loss);
  add("Validation bits per byte", record.bits_per_byte);
  for (const auto& [name, curve] : record.set_losses)
    add("Loss on " + as_markdown(last_part(name)), curve);
  for (const auto& [name, curve] : record.accuracies)
    add("`acc_norm` on " + as_markdown(name), curve);
  for (const auto& [name, curve] : record.scores) add("Score on " + as_markdown(name), curve);
  return rows.empty()
             ? ""
             : "\n## Scores\n\n| Measure | Value | At step |\n| --- | --- | --- |\n" + rows;
} catch (const InputError&) {
  return "";
}

std::string usage(const ExportedModel& exported, const AdapterTarget* adapter) {
  const char* trust = exported.family.modelling_file ? ", trust_remote_code=True" : "";
  std::string text = "\n## Use\n\n";
  if (adapter &&
      (adapter->reader == AdapterReader::vllm || adapter->reader == AdapterReader::sglang)) {
    return concat(text, "Its tensors are laid out for ",
                  adapter->reader == AdapterReader::vllm ? "vLLM" : "SGLang",
                  ". Serve it with this folder's tokenizer, and stop at the ids ",
                  Json(exported.stop_tokens()), ".\n");
  }
  if (adapter) {
    text += adapter->reader == AdapterReader::transformers4
                ? "Its tensors are laid out for transformers 4.57.\n\n"
                : "Its tensors are laid out for transformers 5.13 or later.\n\n";
  }
  text += concat("```python\n",
                 adapter ? "from peft import AutoPeftModelForCausalLM\nfrom transformers import "
                           "AutoTokenizer, GenerationConfig"
                         : "from transformers import AutoModelForCausalLM, AutoTokenizer",
                 "\n\nname = \".\"  # this folder, or its name on the Hub\n",
                 "tokenizer = AutoTokenizer.from_pretrained(name", trust, ")\n", "model = Auto",
                 adapter ? "Peft" : "", "ModelForCausalLM.from_pretrained(name", trust, ")\n");
  if (adapter)
    text +=
        "model.get_base_model().generation_config = GenerationConfig.from_pretrained(name)  # "
        "where to stop\n";
  return text + "```\n";
}

}  // namespace

std::string model_card(const StoredModel& run, const ExportedModel& exported,
                       const AdapterTarget* adapter) {
  const bool is_run = !run.digest.empty();
  return concat(header(exported, adapter), "\n", origin(run, exported, adapter),
                is_run ? settings(run) + scores(run) : "", usage(exported, adapter));
}

}  // namespace conclave
