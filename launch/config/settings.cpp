#include "launch/config/settings.h"

#include <algorithm>

#include "core/fields.h"
#include "core/util/characters.h"
#include "core/util/error.h"
#include "launch/config/hints.h"
#include "launch/config/yaml_document.h"

namespace conclave {
namespace {

constexpr int64_t largest_file = int64_t{4} << 20;

bool is_section(const std::string& name) {
  return std::ranges::any_of(known_keys(),
                             [&](const std::string& key) { return key.starts_with(name + "."); });
}

// `data.validation: {NAME: PATHS}` is short for a list of paths and a list of their names.
void store_named_sets(Settings& settings, const YAML::Node& sets, const std::string& origin) {
  Setting paths{{}, true, origin};
  Setting names = paths;
  for (const auto& entry : sets) {
    const YAML::Node& given = entry.second;
    for (const YAML::Node& path : given.IsSequence()
                                      ? std::vector<YAML::Node>(given.begin(), given.end())
                                      : std::vector{given}) {
      if (!entry.first.IsScalar() || !path.IsScalar())
        reject(origin,
               ": each entry of data.validation must be a name with a path or a list of paths");
      paths.values.push_back(path.Scalar());
      names.values.push_back(entry.first.Scalar());
    }
  }
  names.is_implied = true;
  settings["data.validation"] = paths;
  settings["data.validation_names"] = names;
}

// Adds one entry to data.columns.
void store_column(Settings& settings, const std::string& field, const YAML::Node& column,
                  const std::string& origin) {
  if (!column.IsScalar())
    reject(origin, ": data.columns must give a column's name for ", field.substr(0, 100));
  Setting& setting = settings.try_emplace("data.columns", Setting{{}, true, origin}).first->second;
  setting.values.insert(setting.values.end(), {lower_case(field), column.Scalar()});
}

void store(Settings& settings, const std::string& key, const YAML::Node& value,
           const std::string& origin) {
  if (is_section(key)) reject(origin, ": ", key, " is a section; it holds keys, not a value");
  if (constexpr std::string_view prefix = "data.columns."; key.starts_with(prefix))
    return store_column(settings, key.substr(prefix.size()), value, origin);
  if (std::ranges::count(known_keys(), key) == 0) {
    reject(origin, ": unknown key ", key.substr(0, 100), note_on_invisible(key), hint_for(key));
  }
  settings.erase(key);
  settings.blank.erase(key);
  if (key == "data.validation") {
    // An override's paths do not take the names that the file has for other paths.
    const auto names = settings.find("data.validation_names");
    if (names != settings.end() &&
        (names->second.is_implied || (origin == "command line" && names->second.origin != origin)))
      settings.erase(names);
    if (value.IsMap()) return store_named_sets(settings, value, origin);
  }
  if (is_blank(value)) settings.blank[key] = origin;
  if (value.IsNull()) return;
  if (key == "data.columns") {
    if (!value.IsMap())
      reject(origin,
             ": data.columns must be a mapping, such as {prompt: question, completion: answer}");
    settings[key] = {{}, true, origin};
    for (const auto& entry : value)
      store_column(settings, entry.first.Scalar(), entry.second, origin);
    return;
  }
  Setting& setting = settings[key] = {{}, value.IsSequence(), origin};
  const auto append = [&](const YAML::Node& item) {
    if (!item.IsScalar()) reject(origin, ": ", key, " must be a value or a list of values");
    setting.values.push_back(item.Scalar());
  };
  if (!setting.is_list) append(value);
  for (const YAML::Node& item : value) append(item);
}

class Flattener {
 public:
  explicit Flattener(std::string source) : source_(std::move(source)) {}

  Settings flatten(const YAML::Node& document) {
    for (const auto& entry : document) {
      const std::string name = claim("", entry.first);
      if (!is_section(name) || !(entry.second.IsMap() || entry.second.IsNull())) {
        store(settings_, name, entry.second, origins_[name]);
        continue;
      }
      for (const auto& inner : entry.second) {
        const std::string key = claim(name + ".", inner.first);
        store(settings_, key, inner.second, origins_[key]);
      }
    }
    return settings_;
  }

 private:
  std::string claim(const std::string& prefix, const YAML::Node& name) {
    const std::string origin = concat(source_, ":", name.Mark().line + 1);
    if (!name.IsScalar()) reject(origin, ": a key must be a name");
    std::string key = prefix + lower_case(name.Scalar());
    if (const auto [first, is_new] = origins_.emplace(key, origin); !is_new) {
      reject(origin, ": ", key, " is given twice; it is also at ", first->second);
    }
    return key;
  }

  std::string source_;
  Settings settings_;
  std::map<std::string, std::string> origins_;
};

// Takes a path literally, since it may hold characters that are YAML syntax, such as # and !. Only
// null, a list or a quoted string is parsed as YAML.
YAML::Node load_path(std::string text) {
  text.erase(0, text.find_first_not_of(" \t\r\n"));
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  const bool is_null =
      text.empty() || text == "~" || text == "null" || text == "Null" || text == "NULL";
  if (is_null || (text.starts_with('[') && text.ends_with(']'))) return load_yaml(text);
  if (text.find_first_of("[\"'") != 0 && !text.starts_with("- ")) return YAML::Node(text);
  try {
    const YAML::Node value = load_yaml(text);
    return value.IsMap() ? YAML::Node(text) : value;
  } catch (const YAML::Exception&) {
    return YAML::Node(text);  // not YAML, but a glob such as [ab]*.txt
  }
}

}  // namespace

std::vector<std::string> known_keys() {
  std::vector<std::string> keys;
  for (const Key& key : all_keys()) keys.emplace_back(key.name);
  return keys;
}

Settings read_settings(const Path& file, const std::vector<std::string>& overrides) {
  Settings settings = parse_settings(read_file(file, largest_file), file.string());
  for (const std::string& assignment : overrides) apply_override(settings, assignment);
  return settings;
}

Settings parse_settings(const std::string& yaml, const std::string& source) {
  const YAML::Node document = parse_yaml(yaml, source);
  if (document.IsNull()) return {};
  if (!document.IsMap())
    reject(source, ":", document.Mark().line + 1,
           ": expected YAML with lines of the form `key: value`");
  return Flattener(source).flatten(document);
}

void apply_override(Settings& settings, const std::string& assignment,
                    const std::string& origin) try {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) {
    reject(origin, ": expected key=value, such as moe.top_k=4, but got \"", assignment, "\"");
  }
  const std::string key = lower_case(assignment.substr(0, equals));
  const std::string value = assignment.substr(equals + 1);
  const bool names_sets = key == "data.validation" && value.starts_with('{') &&
                          value.ends_with('}') && value.find(": ") != std::string::npos;
  // A reward may hold anything that means something in YAML, as a path may.
  const bool is_literal = (is_path_key(key) && !names_sets) || key.ends_with(".reward");
  store(settings, key, is_literal ? load_path(value) : load_yaml(value), origin);
  // These are three ways to say one thing, so one replaces the others. A 0 says nothing.
  const std::array<std::string, 3> lengths{"train.steps", "train.epochs", "train.tokens"};
  if (!settings.contains(key) || std::ranges::count(lengths, key) == 0) return;
  if (settings.at(key).values == std::vector<std::string>{"0"}) return;
  for (const std::string& other : lengths) {
    if (other != key) settings.erase(other);
  }
} catch (const YAML::Exception& error) {
  reject(origin, ": the value in ", assignment.substr(0, 200), " is not valid YAML: ", error.msg);
}

}  // namespace conclave
