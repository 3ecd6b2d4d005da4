#pragma once

#include "core/formats/families/config_file.h"

namespace conclave {

inline constexpr const char* adapter_config_file = "adapter_config.json";
inline constexpr const char* adapter_weights_file = "adapter_model.safetensors";

// Whether the folder has an adapter, and not a whole model. Some trainers leave a copy of the
// base's config.json beside one.
bool holds_adapter(const Path& folder);

// What an adapter_config.json says. A kind of adapter that we do not implement is an InputError
// that names the key.
class PeftSettings {
 public:
  explicit PeftSettings(const Path& file);

  // What multiplies B·A, for the module or stack of this name in transformers.
  [[nodiscard]] double scale_of(const std::string& module, int64_t rank) const;

  // Whether target_parameters has the stack of this name.
  [[nodiscard]] bool targets(const std::string& parameter) const;

  // The tokens whose rows the adapter has for this module.
  [[nodiscard]] std::vector<int64_t> tokens_of(const std::string& module) const;

  std::string base;  // a folder, or a Hub name with any revision; may be empty
  bool keeps_tying = false;
  bool copies_embeddings = false;  // it has its own copy of the embeddings or of the head
  // Up to PEFT 0.18, A and B changed places for stacked matrices of [out, in].
  bool swaps_factors = false;

 private:
  struct AlphaPattern {
    std::string key;
    std::shared_ptr<void> expression;  // compiled, unless the key is just the end of a name
    double alpha;
  };

  std::string source_;
  std::vector<std::string> parameters_;  // the ends of the names of those that are targets
  double alpha_ = 0;
  bool is_rank_stabilised_ = false;
  std::vector<AlphaPattern> alphas_;
  std::map<std::string, std::vector<int64_t>> tokens_;  // by the end of a module's name
};

}  // namespace conclave
