#include "launch/cli/completion.h"

#include "launch/config/settings.h"
#include "launch/job/installation.h"

namespace conclave {
namespace {

constexpr const char* any_file = "<files>";

// Where the parser would be after some words.
struct Position {
  const CLI::App* command;
  const CLI::Option* awaiting_value = nullptr;
  size_t positionals = 0;

  void pass(const std::string& word) {
    if (std::exchange(awaiting_value, nullptr)) return;
    if (word.starts_with('-')) {
      const CLI::Option* option = command->get_option_no_throw(word);
      if (option && option->get_items_expected_max() > 0) awaiting_value = option;
      return;
    }
    const auto named = command->get_subcommands(
        [&](const CLI::App* subcommand) { return subcommand->get_name() == word; });
    if (named.empty()) {
      ++positionals;
    } else {
      command = named[0];
    }
  }
};

std::vector<std::string> values_of(const CLI::Option& option) {
  const std::string name = option.get_name();
  std::vector<std::string> values;
  if (name == "OVERRIDES") {
    for (const std::string& key : known_keys()) values.push_back(key + "=");
    return values;
  }
  if (name == "CONFIG" || name == "SWEEP") {
    for (const std::string& shipped : shipped_config_names()) {
      if (shipped.starts_with("sweeps/") == (name == "SWEEP")) values.push_back(shipped);
    }
  }
  // The help shows a choice as {a,b,c}.
  const std::string type = option.get_type_name();
  if (const size_t open = type.find('{'); open != std::string::npos)
    return CLI::detail::split(type.substr(open + 1, type.find('}') - open - 1), ',');
  if (type.starts_with("TEXT")) values.emplace_back(any_file);
  return values;
}

std::vector<std::string> candidates(const Position& at, const std::string& typed) {
  if (at.awaiting_value) return values_of(*at.awaiting_value);
  std::vector<std::string> names;
  if (typed.starts_with('-')) {
    for (const CLI::Option* option : at.command->get_options()) {
      for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
    }
    return names;
  }
  const auto positionals =
      at.command->get_options([](const CLI::Option* option) { return option->get_positional(); });
  if (!positionals.empty())
    return values_of(*positionals[std::min(at.positionals, positionals.size() - 1)]);
  const auto is_shown = [](const CLI::App* command) { return !command->get_group().empty(); };
  for (const CLI::App* command : at.command->get_subcommands(is_shown))
    names.push_back(command->get_name());
  return names;
}

}  // namespace

std::string complete(const CLI::App& app, const std::vector<std::string>& words) {
  Position at{&app};
  for (size_t i = 0; i + 1 < words.size(); ++i) at.pass(words[i]);
  const std::string typed = words.empty() ? "" : words.back();
  std::string lines;
  for (const std::string& candidate : candidates(at, typed)) {
    if (candidate == any_file || candidate.starts_with(typed)) lines += candidate + '\n';
  }
  return lines;
}

}  // namespace conclave
