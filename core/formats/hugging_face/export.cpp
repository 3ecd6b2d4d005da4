#include "core/formats/export.h"

#include "core/tokenizer/files/hf_metadata.h"
#include "core/tokenizer/files/tokenizer_files.h"

namespace conclave {
namespace {

Json describe(const ExportedModel& exported, const Family& family) {
  Config config = exported.config;
  config.model.context_length = exported.context_length();
  Json fields = family.write_config(config);
  if (!family.modelling_file) {
    const HfMetadata imported = HfMetadata::of(exported.tokenizer);
    for (const char* key : training_settings) {
      if (imported.model.contains(key)) fields[key] = imported.model[key];
    }
  }
  const char* type = exported.type == ElementType::fp32 ? "float32" : "bfloat16";
  fields.update({{"dtype", type},
                 {"torch_dtype", type},  // its name in transformers 4
                 {"conclave", {{"export_version", export_version}, {"step", exported.step}}}});
  return fields;
}

// Sets the special tokens' ids in both files. Ids that the model was imported with are kept.
void name_special_tokens(const ExportedModel& exported, Json& config, Json& generation) {
  const HfMetadata hf_metadata = HfMetadata::of(exported.tokenizer);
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

void write_weights(const ExportedModel& exported, const Family& family, const Path& folder,
                   int64_t shard_bytes) {
  const ModelSpec spec(exported.config);
  std::vector<std::vector<ForeignTensor>> shards;
  int64_t total = 0;
  int64_t room = 0;
  for (ForeignTensor& tensor : list_foreign_tensors(spec, family.hugging_face[0])) {
    // A buffer, such as the router's bias, changes by steps too small for bf16.
    tensor.stored.type = tensor.parameter->is_learned ? exported.type : ElementType::fp32;
    if (tensor.stored.bytes() > room) {
      shards.emplace_back();
      room = shard_bytes;
    }
    room -= tensor.stored.bytes();
    total += tensor.stored.bytes();
    shards.back().push_back(std::move(tensor));
  }
  nlohmann::json files;
  for (int64_t i = 0; i < std::ssize(shards); ++i) {
    const std::string name = shards.size() == 1
                                 ? "model.safetensors"
                                 : concat("model-", zero_padded(i + 1, 5), "-of-",
                                          zero_padded(std::ssize(shards), 5), ".safetensors");
    std::vector<StoredTensor> contents;
    for (const ForeignTensor& tensor : shards[i])
      files[contents.emplace_back(tensor.stored).name] = name;
    OutputFile file(folder / name);
    file.write(safetensors_header(contents));
    for (const ForeignTensor& tensor : shards[i]) write_tensor(tensor, exported.weights, file);
    file.sync();
  }
  if (shards.size() == 1) return;
  const nlohmann::json index = {{"metadata", {{"total_size", total}}}, {"weight_map", files}};
  write_file(folder / "model.safetensors.index.json", index.dump(1) + "\n");
}

}  // namespace

void write_hugging_face(const ExportedModel& exported, const Path& folder, int64_t shard_bytes) {
  const Family& family = exported.family;
  std::filesystem::create_directory(folder);
  Json config = describe(exported, family);
  if (family.modelling_file) write_file(folder / "modeling_conclave.py", family.modelling_file);
  // A model that was trained on token files can be too small for the tokenizer that it names.
  if (exported.tokenizer.size() <= exported.config.model.vocab_size)
    save_tokenizer(exported.tokenizer, folder);
  Json generation = HfMetadata::of(exported.tokenizer).generation;
  generation.emplace("do_sample", false);
  name_special_tokens(exported, config, generation);
  write_file(folder / "config.json", config.dump(2) + "\n");
  write_file(folder / "generation_config.json", generation.dump(2) + "\n");
  write_weights(exported, family, folder, shard_bytes);
}

}  // namespace conclave
