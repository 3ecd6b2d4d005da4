#pragma once

#include "core/util/json.h"

namespace conclave {

// A model's config.json, as families read it. Every fault is an InputError that names the file and
// the key. As in transformers, a key that is null counts as left out.
class ConfigFile {
 public:
  // `source` names the file in messages.
  ConfigFile(nlohmann::json fields, std::string source)
      : fields_(std::move(fields)), source_(std::move(source)) {}

  // The object under a key, which is empty if the key is left out.
  [[nodiscard]] ConfigFile section(const std::string& key) const {
    const nlohmann::json fields = get(key, nlohmann::json::object());
    if (!fields.is_object()) unsupported(key, fields);
    return {fields, concat(source_, ": ", key)};
  }

  // For the few keys whose null differs from their default.
  [[nodiscard]] bool is_null(const std::string& key) const {
    return fields_.contains(key) && get(key).is_null();
  }

  [[nodiscard]] const std::string& source() const { return source_; }

  [[nodiscard]] nlohmann::json get(const std::string& key,
                                   const nlohmann::json& otherwise = {}) const {
    const nlohmann::json value = fields_.value(key, nlohmann::json());
    return value.is_null() ? otherwise : value;
  }

  [[nodiscard]] ConfigFile without(const std::string& key) const {
    ConfigFile rest = *this;
    rest.fields_.erase(key);
    return rest;
  }

  [[nodiscard]] ConfigFile with(const std::string& key, const nlohmann::json& value) const {
    ConfigFile changed = *this;
    changed.fields_[key] = value;
    return changed;
  }

  // A whole number from `least` to `most`.
  [[nodiscard]] int64_t whole(const std::string& key, int64_t least, int64_t most,
                              const nlohmann::json& otherwise = {}) const {
    const nlohmann::json value = get(key, otherwise);
    if (!value.is_number_integer() || value < least || value > most) {
      reject(source_, ": ", key, " must be a whole number from ", least, " to ", most,
             ", but it is ", value);
    }
    return value;
  }

  // A number of at least zero.
  [[nodiscard]] double real(const std::string& key, const nlohmann::json& otherwise = {}) const {
    const nlohmann::json value = get(key, otherwise);
    if (!value.is_number() || value < 0) {
      reject(source_, ": ", key, " must be a number of at least 0, but it is ",
             value.dump().substr(0, 200));
    }
    return value;
  }

  [[nodiscard]] bool flag(const std::string& key, bool otherwise) const {
    const nlohmann::json value = get(key, otherwise);
    if (!value.is_boolean()) {
      reject(source_, ": ", key, " must be true or false, but it is ", value.dump().substr(0, 200));
    }
    return value;
  }

  // Refuses any value but the one that Conclave implements. The key may be left out.
  void require(const std::string& key, const nlohmann::json& only) const {
    if (get(key, only) != only) unsupported(key, get(key));
  }

  [[noreturn]] void unsupported(const std::string& key, const nlohmann::json& value) const {
    reject(source_, ": ", key, " is ", value.dump().substr(0, 200),
           ", which Conclave does not implement");
  }

 private:
  nlohmann::json fields_;
  std::string source_;
};

}  // namespace conclave
