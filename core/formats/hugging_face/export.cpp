#include "core/formats/export.h"

#include "core/tokenizer/files/heritage.h"
#include "core/tokenizer/files/tokenizer_files.h"

namespace conclave {

extern const char* const modelling_file;  // modeling_conclave.py, embedded by the build

namespace {

// Where transformers 4 and 5 name a setting differently, it has both names.
Json describe(const ExportedModel& exported) {
  const ModelConfig& model = exported.model;
  const MoeConfig& moe = exported.moe;
  const char* type = exported.type == ElementType::fp32 ? "float32" : "bfloat16";
  return {{"architectures", {"Qwen3MoeForCausalLM"}},
          {"model_type", "qwen3_moe"},
          {"vocab_size", model.vocab_size},
          {"max_position_embeddings", exported.context_length()},
          {"hidden_size", model.emb_dim},
          {"num_hidden_layers", model.num_layers},
          {"num_attention_heads", model.num_heads},
          {"num_key_value_heads", model.num_kv_heads},
          {"head_dim", model.head_dim},
          {"attention_bias", false},
          {"rope_theta", model.rope_theta},
          {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", model.rope_theta}}},
          {"rms_norm_eps", model.norm_eps},
          {"tie_word_embeddings", model.tie_embeddings},
          {"num_experts", moe.num_experts},
          {"num_local_experts", moe.num_experts},
          {"num_experts_per_tok", moe.top_k},
          {"norm_topk_prob", moe.normalize_top_k},
          {"moe_intermediate_size", moe.expert_dim},
          {"intermediate_size", moe.expert_dim},
          {"hidden_act", std::array{"gelu", "relu", "silu"}[static_cast<size_t>(moe.activation)]},
          {"decoder_sparse_step", 1},
          {"mlp_only_layers", Json::array()},
          {"dtype", type},
          {"torch_dtype", type},
          {"conclave", {{"export_version", export_version}, {"step", exported.step}}}};
}

void use_own_modelling_file(const ModelConfig& model, const MoeConfig& moe, const Path& folder,
                            Json& config) {
  write_file(folder / "modeling_conclave.py", modelling_file);
  config.erase("rope_parameters");
  config.update({{"architectures", {"ConclaveForCausalLM"}},
                 {"model_type", "conclave"},
                 {"auto_map",
                  {{"AutoConfig", "modeling_conclave.ConclaveConfig"},
                   {"AutoModelForCausalLM", "modeling_conclave.ConclaveForCausalLM"}}},
                 {"positions", model.positions == Positions::rope ? "rope" : "learned"},
                 {"qk_norm", model.qk_norm},
                 {"qkv_bias", model.qkv_bias},
                 {"scoring", moe.scoring == Scoring::sigmoid ? "sigmoid" : "softmax"},
                 {"selection_bias", moe.selection_bias},
                 {"num_groups", moe.num_groups},
                 {"top_groups", moe.top_groups},
                 {"shared_experts", moe.shared_experts}});
}

// Each file keeps the ids that the model brought in it.
void name_special_tokens(const ExportedModel& exported, Json& config, Json& generation) {
  const Heritage heritage = Heritage::of(exported.tokenizer);
  const auto fits = [&](const std::vector<int32_t>& ids) {
    return !ids.empty() && std::ranges::max(ids) < exported.model.vocab_size;
  };
  for (const std::string role : {"bos", "pad"}) {
    const std::string key = role + "_token_id";
    const int32_t id = exported.special_token(role);
    if (id < 0) continue;
    if (!fits(token_ids(heritage.generation, key.c_str()))) generation[key] = id;
    // In config.json, a padding token's embedding stops learning.
    if (role == "bos" || fits(token_ids(heritage.model, key.c_str()))) config[key] = id;
  }
  const char* key = "eos_token_id";
  const std::vector<int32_t> stops = exported.stop_tokens();
  if (stops.empty()) return;
  if (stops != token_ids(heritage.generation, key))
    generation[key] = stops.size() == 1 ? Json(stops[0]) : Json(stops);
  config[key] = fits(token_ids(heritage.model, key)) ? Json(heritage.model[key]) : generation[key];
}

void write_weights(const ExportedModel& exported, const Path& folder, int64_t shard_bytes) {
  std::vector<std::vector<ForeignTensor>> shards;
  int64_t total = 0;
  int64_t room = 0;
  for (ForeignTensor& tensor :
       list_foreign_tensors(exported.model, exported.moe, Naming::hugging_face)) {
    // The bias moves in steps that bf16 cannot hold.
    tensor.stored.type =
        tensor.stored.name.ends_with("selection_bias") ? ElementType::fp32 : exported.type;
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
  std::filesystem::create_directory(folder);
  Json config = describe(exported);
  if (!departure_from_qwen3(exported.model, exported.moe).empty()) {
    use_own_modelling_file(exported.model, exported.moe, folder, config);
  }
  // A model that was trained on token files can be too small for the tokenizer that it names.
  if (exported.tokenizer.size() <= exported.model.vocab_size)
    save_tokenizer(exported.tokenizer, folder);
  Json generation = Heritage::of(exported.tokenizer).generation;
  generation.emplace("do_sample", false);
  name_special_tokens(exported, config, generation);
  write_file(folder / "config.json", config.dump(2) + "\n");
  write_file(folder / "generation_config.json", generation.dump(2) + "\n");
  write_weights(exported, folder, shard_bytes);
}

}  // namespace conclave
