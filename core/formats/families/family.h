#pragma once

#include "core/formats/families/config_file.h"
#include "core/formats/families/foreign_tensors.h"

namespace conclave {

// How llama.cpp holds a family. Its architectures have fewer settings than transformers' classes.
struct GgufForm {
  std::string_view architecture;  // empty if llama.cpp has none
  TensorNames names;
  // The keys that the architecture has one value for, with that value as JSON.
  std::vector<std::pair<std::string_view, Json>> fixed;
  bool needs_head = false;  // it has no tied embeddings, so such a model stores the matrix twice
};

// An architecture of transformers, as settings of our layers and a table of tensor names. Each has
// a file in published/, and an entry in the list in family.cpp.
struct Family {
  std::string_view model_type;  // as in config.json

  // The `model` and `moe` sections that the file describes. It refuses what it cannot represent.
  Config (*read_config)(const ConfigFile& file);
  // The fields of config.json that describe the architecture. It need not check that the model
  // fits: `lost_setting` reads the result back and compares.
  Json (*write_config)(const Config& config);

  // The forms that its safetensors files come in. Export writes the first.
  std::vector<TensorNames> hugging_face;

  // The module of a layer that has all experts' matrices, once the newest transformers has loaded
  // it.
  std::string_view experts_module = "mlp.experts";

  GgufForm gguf;

  // For a class that also has models without experts. Those are the family `model_type`_dense.
  bool (*is_dense)(const ConfigFile& file) = nullptr;

  // The text of modeling_conclave.py, if transformers has no class of its own for the family.
  const char* modelling_file = nullptr;
};

Family qwen3_moe_family();
Family qwen3_family();
Family llama_family();
Family mixtral_family();
Family granite_moe_family();
Family olmoe_family();
Family qwen2_moe_family();
Family glm4_moe_family();
Family deepseek_v3_family();
Family gpt_oss_family();
Family qwen3_5_moe_family();
Family qwen3_5_family();
Family qwen3_next_family();
Family gemma4_family();
Family gemma4_dense_family();
Family nemotron_h_family();
Family nemotron_h_dense_family();
Family granite_hybrid_family();
Family granite_hybrid_dense_family();
Family glm4_moe_lite_family();
Family minimax_m2_family();
Family qwen2_family();
Family mistral_family();
Family granite_family();
Family conclave_family();

// Null if there is no such family.
const Family* find_family(std::string_view model_type);

// The model_type of each family but our own, as a list for messages.
std::string published_families();

// The family that a text model's model_type names, or else an InputError.
const Family& family_of(const ConfigFile& file);

// The first setting that affects inference and that `other` does not share, as "key is value"; or
// nothing.
std::string changed_setting(const Config& config, const Config& other);

// The first setting that affects inference and that an export in this family would not keep, as
// "key is value". It is empty if the family holds the model.
std::string lost_setting(const Family& family, const Config& config);

enum class ExportFormat : std::uint8_t { hugging_face, gguf };

// Why the family cannot hold the model in this format, naming a key; or nothing if it can.
std::string obstacle_to_export(const Family& family, const Config& config, ExportFormat format);

// The first family that holds the model in this format, or else an InputError that names the key.
// For transformers, a model with no `model.family` is only tried as Qwen3-MoE and as our own.
const Family& family_for(const Config& config, ExportFormat format);

}  // namespace conclave
