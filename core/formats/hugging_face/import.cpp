#include "core/formats/hugging_face/import.h"

#include "core/formats/export.h"
#include "core/util/python_json.h"

namespace conclave {
namespace {

using nlohmann::json;

// A field that our exports add to config.json, or zero.
int64_t own_field(const ConfigFile& file, const char* key) {
  return whole_number(file.get("conclave", json::object()).value(key, json(0U)));
}

// Some tied models, Qwen3's small ones among them, store the embedding a second time as the head.
void drop_copy_of_embedding(WeightTensors& tensors, const TensorNames& names) {
  const std::string embedding = names.prefixes.applied_to(std::string(names.rows[0].foreign));
  const std::string head = names.prefixes.applied_to("lm_head.weight");
  if (!tensors.contains(head) || !tensors.contains(embedding)) return;
  const int64_t size = StoredTensor{head, tensors[head].shape}.size();
  bool same = tensors[head].shape == tensors[embedding].shape;
  for (int64_t start = 0; same && start < size; start += 1 << 20) {
    std::vector<float> first(std::min<int64_t>(1 << 20, size - start));
    std::vector<float> second(first.size());
    tensors[head].read(start, first);
    tensors[embedding].read(start, second);
    same = first == second;
  }
  if (!same) {
    reject(tensors[head].file.string(), ": tie_word_embeddings is true, but ", head,
           " differs from ", embedding);
  }
  tensors.erase(head);
}

// Some versions of transformers undo too much of their own renaming when they save.
void respell(WeightTensors& tensors) {
  for (const auto& [saved, published] : std::initializer_list<std::pair<std::string, std::string>>{
           {"backbone.embedding.", "backbone.embeddings."},
           {"language_model.model.blocks.", "language_model.model.layers."}}) {
    for (auto next = tensors.lower_bound(saved);
         next != tensors.end() && next->first.starts_with(saved);) {
      const std::string name = published + next->first.substr(saved.size());
      if (tensors.emplace(name, next->second).second) {
        next = tensors.erase(next);
      } else {
        ++next;
      }
    }
  }
}

Prefixes usual_prefixes(const HuggingFaceSettings& settings) {
  return settings.wrapper ? settings.wrapper->in_files : settings.family->hugging_face[0].prefixes;
}

// transformers may also save a model under the names of its modules, and a text model under those
// of the wrapper that it was loaded from.
Prefixes prefixes_of(const WeightTensors& tensors, const HuggingFaceSettings& settings) {
  const std::string embedding(settings.family->hugging_face[0].rows[0].foreign);
  for (const Prefixes& prefixes : {usual_prefixes(settings), Prefixes(), Wrapper().loaded}) {
    if (tensors.contains(prefixes.applied_to(embedding))) return prefixes;
  }
  return usual_prefixes(settings);
}

// Layers for multi-token prediction are under "mtp.", or are numbered after the model's own.
WeightTensors take_untrained(WeightTensors& tensors, const HuggingFaceSettings& settings,
                             const Prefixes& prefixes) {
  std::vector<std::string> starts{"mtp."};
  for (int64_t i = 0; i < settings.prediction_layers; ++i)
    starts.push_back(concat(prefixes.body, "layers.", settings.config.model.num_layers + i, "."));
  WeightTensors taken;
  for (auto next = tensors.begin(); next != tensors.end();) {
    const auto own = next++;
    const auto starts_with = [&](std::string_view start) { return own->first.starts_with(start); };
    const bool is_text = starts_with(prefixes.body) || starts_with(prefixes.head);
    if ((settings.wrapper && !is_text) || std::ranges::any_of(starts, starts_with))
      taken.insert(tensors.extract(own));
  }
  return taken;
}

// By the settings alone, for `plan`. One expert stands for all.
std::shared_ptr<const PublishedFormats> published_formats(const HuggingFaceSettings& settings) {
  if (settings.quantization.method == Quantization::Method::none) return nullptr;
  Config config = settings.config;
  config.moe.num_experts = 1;
  const ModelSpec spec(config);
  PublishedFormats formats;
  for (const TensorNames& form : settings.family->hugging_face) {
    for (const ForeignTensor& tensor :
         list_foreign_tensors(spec, form.under(usual_prefixes(settings)))) {
      const ParameterInfo& info = *tensor.parameter;
      if (!info.is_projection || tensor.reordering.transposes) continue;
      if (const auto format =
              settings.quantization.format_of(tensor.stored.name, info.shape.back()))
        formats[info.name] = *format;
    }
  }
  return std::make_shared<const PublishedFormats>(formats);
}

// The family's forms differ in how they store the experts, so the first such tensor tells which.
TensorNames form_of(const WeightTensors& tensors, const Family& family, const ModelSpec& spec,
                    const Prefixes& prefixes) {
  const int64_t layer = spec.moe_layers.at(0);
  const std::string first_experts =
      std::ranges::find(spec.parameters, ParameterKind::expert, &ParameterInfo::kind)->name;
  for (const TensorNames& form : family.hugging_face) {
    for (const TensorName& row : form.rows) {
      const bool is_present = tensors.contains(prefixes.applied_to(fill_in(row.foreign, layer, 0)));
      if (is_present && fill_in(row.parameter, layer, 0) == first_experts)
        return form.under(prefixes);
    }
  }
  return family.hugging_face[0].under(prefixes);
}

bool has_tensor_per_expert(const TensorNames& form) {
  return std::ranges::any_of(form.rows, [](const TensorName& row) {
    return fill_in(row.foreign, 0, 0) != fill_in(row.foreign, 0, 1);
  });
}

}  // namespace

HuggingFaceSettings::HuggingFaceSettings(const Path& file) {
  with_json(without_bare_floats(read_file(file, largest_json_file)), file, [&](const json& fields) {
    wrapper = wrapper_of(fields);
    const ConfigFile settings(text_settings(fields),
                              concat(file.string(), wrapper ? ": text_config" : ""));
    family = &family_of(settings);
    if (own_field(settings, "export_version") > export_version) {
      reject(settings.source(), ": this export has a later format version; use a newer Conclave");
    }
    config = family->read_config(settings);
    if (!family->modelling_file) config.model.family = family->model_type;
    if (std::ssize(config.model.dense_layers) + std::ssize(config.model.mixer_only_layers) >=
        config.model.num_layers) {
      reject(settings.source(),
             ": every layer is dense, which Conclave does not implement for this family");
    }
    quantization = read_quantization(settings);
    config.lora.published = published_formats(*this);
    step = own_field(settings, "step");
    prediction_layers = settings.whole("num_nextn_predict_layers", 0, 1 << 10, 0);
    for (const char* key : {"attention_dropout", "router_jitter_noise"}) {
      if (settings.real(key, 0) == 0) continue;
      warnings.push_back(concat(settings.source(), ": ", key, " is ", settings.get(key),
                                ", but Conclave trains without it. Inference is not affected"));
    }
  });
}

HuggingFaceModel::HuggingFaceModel(const Path& folder, const HuggingFaceSettings& settings) {
  const Config& config = settings.config;
  WeightTensors tensors = open_weight_files(folder, settings.quantization);
  respell(tensors);
  const ModelSpec spec(config);
  const TensorNames form = form_of(tensors, *settings.family, spec, prefixes_of(tensors, settings));
  if (config.model.tie_embeddings) drop_copy_of_embedding(tensors, form);
  untrained = take_untrained(tensors, settings, form.prefixes);
  // Older files hold RoPE's frequencies, which transformers ignores too.
  std::erase_if(tensors,
                [](const auto& entry) { return entry.first.ends_with("rotary_emb.inv_freq"); });
  // Listing millions of tensors, only to find the first one missing, would take too long.
  if (has_tensor_per_expert(form) &&
      std::ssize(spec.moe_layers) * config.moe.num_experts > std::ssize(tensors) + 10'000) {
    reject(folder.string(), ": config.json describes far more experts than the files hold");
  }
  weights = ForeignWeights(tensors, spec, form, folder);
  if (!tensors.empty()) {
    reject(tensors.begin()->second.file.string(), ": the tensor ", tensors.begin()->first,
           " has no place in this model");
  }
}

}  // namespace conclave
