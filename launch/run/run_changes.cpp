#include "launch/run/run_changes.h"

#include "core/fields.h"

namespace conclave {
namespace {

// Empty if the new optimizer finds all of its state in the checkpoint.
std::string remark_on_state(const Optimizer& before, const Optimizer& after) {
  const std::vector<std::string> stored = before.state_prefixes();
  for (const std::string& prefix : after.state_prefixes()) {
    if (std::ranges::count(stored, prefix) > 0) continue;
    return concat(after.name(), "'s moments start from zero for the matrices that ", before.name(),
                  " updated");
  }
  return "";
}

std::vector<DataIdentity> training_data(const DataRecord& record) {
  std::vector<DataIdentity> all;
  for (const SourceRecord& source : record.sources) {
    if (source.weight > 0) all.push_back(source.identity);
  }
  return all;
}

std::string describe(const std::vector<std::string>& paths, const std::vector<DataIdentity>& data) {
  std::string names;
  for (const std::string& path : paths) names += (names.empty() ? "" : ", ") + path;
  std::string contents;
  for (const DataIdentity& one : data) {
    contents += concat(contents.empty() ? "" : "; ", plural(one.tokens, "token"), ", checksum ",
                       std::hex, one.checksum);
  }
  return concat(names.empty() ? "none" : names, " (", contents, ")");
}

void compare_paths(const DataConfig& before, const DataConfig& after,
                   std::vector<Change>& changes) {
  const char* remark = "The checkpoint is too old to tell whether that is the same data";
  if (before.train != after.train)
    changes.push_back({"data.train", before.train, after.train, remark});
  if (before.validation != after.validation)
    changes.push_back({"data.validation", before.validation, after.validation, remark});
}

}  // namespace

std::string Change::text() const {
  const auto show = [](const Json& value) {
    return value.is_string() ? value.get<std::string>() : to_line(value);
  };
  return concat(key, " changed from ", show(before), " to ", show(after));
}

bool decides_validation(const std::string& key) {
  constexpr std::array keys{"data.validation", "data.validation_fraction",
                            "data.answers",    "train.eval_tokens",
                            "dpo.beta",        "grpo.reward",
                            "grpo.max_tokens"};
  return key.starts_with("answers.") || std::ranges::count(keys, key) > 0;
}

std::vector<Change> find_changes(const Config& before, const DataRecord& data_before,
                                 const Config& after, const DataRecord& data_after) {
  std::vector<Change> changes;
  const Json old_values = values_by_key(before);
  const Json new_values = values_by_key(after);
  for (const auto& [key, value] : new_values.items()) {
    // The data is compared by its contents, below.
    if (role_of(key) == KeyRole::execution || is_path_key(key) || value == old_values.at(key))
      continue;
    changes.push_back({key, old_values.at(key), value});
    if (key != "optimizer.name") continue;
    changes.back().remark = remark_on_state(optimizer_named(before.optimizer.name),
                                            optimizer_named(after.optimizer.name));
  }

  // These files go by their names.
  const auto name_of = [](const std::string& path) { return Path(path).filename(); };
  if (!std::ranges::equal(before.data.answers, after.data.answers, {}, name_of, name_of))
    changes.push_back({"data.answers", before.data.answers, after.data.answers});

  const std::vector<DataIdentity> trained = training_data(data_before);
  if (trained.empty() || trained[0].tokens == 0) {
    compare_paths(before.data, after.data, changes);
    return changes;
  }
  const bool has_other_text = trained != training_data(data_after);
  if (has_other_text) {
    changes.push_back({"data.train", describe(before.data.train, trained),
                       describe(after.data.train, training_data(data_after)),
                       "A source whose contents have changed may repeat text, or train on text "
                       "that was held out"});
  }
  const bool is_held_out = before.data.validation.empty() && after.data.validation.empty();
  if (data_before.validation != data_after.validation && !(is_held_out && has_other_text)) {
    changes.push_back({"data.validation",
                       describe(before.data.validation, {data_before.validation}),
                       describe(after.data.validation, {data_after.validation}),
                       "Later values of val_loss do not compare with earlier ones"});
  }
  return changes;
}

}  // namespace conclave
