#include "core/formats/export.h"

#include "core/formats/rounding.h"
#include "core/tokenizer/files/tokenizer_files.h"

namespace conclave {
namespace {

// Adds the keys of the source's config.json, unless they would change the model. Where the run has
// changed a setting, our value wins for every key that we write, since the source's may be stale.
void add_source_keys(const ExportedModel& exported, nlohmann::json theirs, Json& fields) {
  const nlohmann::json ours = fields;
  const auto read = [&](const nlohmann::json& all) {
    return exported.family.read_config({all, "config.json"});
  };
  const Config config = read(ours);
  const auto reads_alike = [&](const nlohmann::json& all) {
    try {
      return changed_setting(config, read(all)).empty();
    } catch (const InputError&) {
      return false;
    }
  };
  for (const char* key : {"model_type", "architectures", "auto_map", "quantization_config"})
    theirs.erase(key);
  theirs["max_position_embeddings"] = ours["max_position_embeddings"];
  theirs["vocab_size"] = ours["vocab_size"];
  const bool is_unchanged = reads_alike(theirs);
  for (const auto& [key, value] : theirs.items()) {
    nlohmann::json trial = ours;
    trial[key] = value;
    const bool counts_untrained =
        key == "num_nextn_predict_layers" || key == "mtp_num_hidden_layers";
    if (counts_untrained ? !exported.untrained.empty()
                         : (is_unchanged || !ours.contains(key)) && reads_alike(trial)) {
      fields[key] = value;
    }
  }
  // How RoPE treats images holds whatever else has changed.
  for (const nlohmann::json rope = theirs.value("rope_parameters", nlohmann::json());
       const auto& [key, value] : rope.items()) {
    for (const char* section : {"rope_parameters", "rope_scaling"}) {
      if (key.starts_with("mrope_") && fields.value(section, Json()).is_object())
        fields[section][key] = value;
    }
  }
}

bool is_of_family(const nlohmann::json& config, const Family& family) try {
  return &family_of({config, "config.json"}) == &family;
} catch (const InputError&) {
  return false;
}

Json wrapped(const ExportedModel& exported, Json text) {
  Json fields = exported.source.config;
  fields["architectures"] = {exported.wrapper->class_name};
  for (const char* key : {"tie_word_embeddings", "dtype", "torch_dtype", "conclave", "bos_token_id",
                          "eos_token_id", "pad_token_id"}) {
    if (text.contains(key)) fields[key] = text[key];
  }
  for (const char* key : {"architectures", "conclave"}) text.erase(key);
  fields["text_config"] = text;
  return fields;
}

Json describe(const ExportedModel& exported) {
  const Family& family = exported.family;
  Config config = exported.config;
  config.model.context_length = exported.context_length();
  Json fields = family.write_config(config);
  if (const nlohmann::json theirs = text_settings(exported.source.config);
      is_of_family(theirs, family))
    add_source_keys(exported, theirs, fields);
  if (!family.modelling_file) {
    const HfMetadata imported = HfMetadata::of(*exported.tokenizer);
    for (const char* key : training_settings) {
      if (imported.model.contains(key)) fields[key] = imported.model[key];
    }
  }
  const std::string_view type = format_of(exported.type).in_torch;
  fields.update({{"dtype", type},
                 {"torch_dtype", type},  // its name in transformers 4
                 {"conclave", {{"export_version", export_version}, {"step", exported.step}}}});
  return fields;
}

// Sets the special tokens' ids in both files. Ids that the model was imported with are kept.
void name_special_tokens(const ExportedModel& exported, Json& config, Json& generation) {
  const HfMetadata hf_metadata = HfMetadata::of(*exported.tokenizer);
  const auto fits = [&](const std::vector<int32_t>& ids) {
    return !ids.empty() && std::ranges::max(ids) < exported.config.model.vocab_size;
  };
  for (const std::string role : {"bos", "pad"}) {
    const std::string key = role + "_token_id";
    const int32_t id = exported.special_token(role);
    if (id < 0) continue;
    if (!fits(token_ids(hf_metadata.generation, key.c_str()))) generation[key] = id;
    // No padding token is added to config.json, since transformers would freeze its embedding.
    if (role == "bos" || fits(token_ids(hf_metadata.model, key.c_str()))) config[key] = id;
  }
  const char* key = "eos_token_id";
  const std::vector<int32_t> stops = exported.stop_tokens();
  if (stops.empty()) return;
  if (stops != token_ids(hf_metadata.generation, key))
    generation[key] = stops.size() == 1 ? Json(stops[0]) : Json(stops);
  config[key] =
      fits(token_ids(hf_metadata.model, key)) ? Json(hf_metadata.model[key]) : generation[key];
}

struct PendingTensor {
  StoredTensor stored;
  std::function<void(OutputFile&)> write;
};

// It keeps its type, unless it was quantised.
PendingTensor carried(const std::string& name, const WeightTensor& tensor, ElementType otherwise) {
  const StoredTensor stored{name, tensor.shape, is_plain(tensor.type) ? tensor.type : otherwise};
  return {stored, [stored, &tensor](OutputFile& file) {
            std::vector<float> values;
            for (int64_t start = 0; start < stored.size(); start += std::ssize(values)) {
              values.resize(std::min<int64_t>(1 << 20, stored.size() - start));
              tensor.read(start, values);
              round_without_bias(values, stored.type, stored.name, start);
              file.write(encode_elements(values, stored.type));
            }
          }};
}

// A buffer, such as the router's bias, changes by steps too small for bf16. An error in a recurrent
// layer's rate of decay grows with the length of the text.
bool stays_in_fp32(const ParameterInfo& info) {
  return !info.is_learned || info.name.ends_with(".log_rate") || info.name.ends_with(".decay_bias");
}

void write_weights(const ExportedModel& exported, const Path& folder, int64_t shard_bytes) {
  const ModelSpec spec(exported.config);
  std::vector<std::vector<PendingTensor>> shards;
  int64_t total = 0;
  int64_t room = -1;
  const auto add = [&](PendingTensor tensor) {
    if (tensor.stored.bytes() > room) {
      shards.emplace_back();
      room = shard_bytes;
    }
    room -= tensor.stored.bytes();
    total += tensor.stored.bytes();
    shards.back().push_back(std::move(tensor));
  };
  TensorNames names = exported.family.hugging_face[0];
  if (exported.wrapper) names.prefixes = exported.wrapper->in_files;
  for (ForeignTensor& tensor : list_foreign_tensors(spec, names)) {
    tensor.stored.type = stays_in_fp32(*tensor.parameter) ? ElementType::fp32 : exported.type;
    add({tensor.stored,
         [&, tensor](OutputFile& file) { write_tensor(tensor, exported.weights, file); }});
  }
  for (const auto& [name, tensor] : exported.untrained) add(carried(name, tensor, exported.type));
  nlohmann::json files;
  for (int64_t i = 0; i < std::ssize(shards); ++i) {
    const std::string name = shards.size() == 1
                                 ? "model.safetensors"
                                 : concat("model-", zero_padded(i + 1, 5), "-of-",
                                          zero_padded(std::ssize(shards), 5), ".safetensors");
    std::vector<StoredTensor> contents;
    for (const PendingTensor& tensor : shards[i])
      files[contents.emplace_back(tensor.stored).name] = name;
    OutputFile file(folder / name);
    file.write(safetensors_header(contents));
    for (const PendingTensor& tensor : shards[i]) tensor.write(file);
    file.sync();
  }
  if (shards.size() == 1) return;
  const nlohmann::json index = {{"metadata", {{"total_size", total}}}, {"weight_map", files}};
  write_file(folder / "model.safetensors.index.json", index.dump(1) + "\n");
}

}  // namespace

Json write_text_settings(const ExportedModel& exported, const Path& folder) {
  // A model that was trained on token files can be too small for the tokenizer that it names.
  if (exported.tokenizer->size() <= exported.config.model.vocab_size)
    save_tokenizer(*exported.tokenizer, folder, exported.source.tokenizer_config);
  Json ids = Json::object();
  Json generation = HfMetadata::of(*exported.tokenizer).generation;
  generation.emplace("do_sample", false);
  name_special_tokens(exported, ids, generation);
  write_file(folder / "generation_config.json", generation.dump(2) + "\n");
  return ids;
}

void write_hugging_face(const ExportedModel& exported, const Path& folder, int64_t shard_bytes) {
  std::filesystem::create_directory(folder);
  if (const char* code = exported.family.modelling_file)
    write_file(folder / "modeling_conclave.py", code);
  Json config = describe(exported);
  config.update(write_text_settings(exported, folder));
  if (exported.wrapper) config = wrapped(exported, config);
  write_file(folder / "config.json", config.dump(2) + "\n");
  write_weights(exported, folder, shard_bytes);
}

}  // namespace conclave
