#pragma once

#include "core/formats/families/config_file.h"
#include "core/formats/families/foreign_tensors.h"

namespace conclave {

// An architecture of transformers, as settings of our layers and a table of tensor names. Each has
// a file in this folder, and an entry in the list in family.cpp.
struct Family {
  std::string_view model_type;  // as in config.json

  // The `model` and `moe` sections that the file describes. It refuses what it cannot represent.
  Config (*read_config)(const ConfigFile& file);
  // The fields of config.json that describe the architecture; null if the family is import only.
  // It need not check that the model fits: `lost_setting` reads the result back and compares.
  Json (*write_config)(const Config& config);

  // The forms that its safetensors files come in. Export writes the first.
  std::vector<TensorNames> hugging_face;

  std::string_view gguf_architecture;  // empty if llama.cpp has none
  TensorNames gguf;

  // The text of modeling_conclave.py, if transformers has no class of its own for the family.
  const char* modelling_file = nullptr;
};

Family qwen3_moe_family();
Family qwen3_family();
Family conclave_family();

// The family that the file's model_type names, or else an InputError.
const Family& family_of(const ConfigFile& file);

// The first setting that affects inference and that an export in this family would not keep, as
// "key is value". It is empty if the family holds the model.
std::string lost_setting(const Family& family, const Config& config);

enum class ExportFormat : std::uint8_t { hugging_face, gguf };

// The first family that holds the model in this format, or else an InputError that names the key.
const Family& family_for(const Config& config, ExportFormat format);

}  // namespace conclave
