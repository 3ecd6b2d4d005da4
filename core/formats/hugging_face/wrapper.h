#pragma once

// The classes of transformers that hold a text model beside towers for images or sound.

#include "core/formats/families/config_file.h"
#include "core/formats/families/foreign_tensors.h"

namespace conclave {

struct Wrapper {
  std::string_view model_type;
  std::string_view class_name;
  std::string_view text_type;  // the model_type of its text_config
  Prefixes in_files;
  Prefixes loaded = {"model.language_model."};  // the names of its modules
};

// That of a config.json, or null if it is a text model's own.
const Wrapper* wrapper_of(const nlohmann::json& config);

// The text model's settings in a config.json, with those that its wrapper decides.
nlohmann::json text_settings(const nlohmann::json& config);

}  // namespace conclave
