#include "launch/config/resolve.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <set>

#include "core/fields.h"
#include "core/util/characters.h"
#include "core/util/error.h"
#include "core/util/home.h"
#include "launch/config/consistency.h"

namespace conclave {
namespace {

template <class Number>
std::optional<Number> to_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return {};
  return value;
}

// Reads one setting into a field.
class Reader {
 public:
  Reader(std::string key, const Setting& setting) : key_(std::move(key)), setting_(setting) {}

  void read(std::string& field) const { field = text("a single value"); }

  void read(std::vector<std::string>& field) const {
    if (std::ranges::count(setting_.values, "") > 0)
      expected(is_path_key(key_) ? "a path" : "a name");
    field = setting_.values;
  }

  void read(std::map<std::string, std::string>& field) const {
    for (size_t i = 0; i + 1 < setting_.values.size(); i += 2)
      field[setting_.values[i]] = setting_.values[i + 1];
  }

  void read(bool& field) const {
    const std::string word = lower_case(text("true or false"));
    field = word == "true" || word == "yes" || word == "on";
    if (!field && word != "false" && word != "no" && word != "off") expected("true or false");
  }

  void read(int64_t& field, const Whole& rule) const {
    const std::string wanted =
        concat("a whole number ",
               rule.most == INT64_MAX ? concat("of at least ", rule.least)
                                      : concat("from ", rule.least, " to ", with_commas(rule.most)),
               rule.may_be_auto ? ", or auto" : "");
    if (rule.may_be_auto && lower_case(text(wanted)) == "auto") {
      field = rule.automatic();
      return;
    }
    const std::string written = digits(wanted);
    std::optional<int64_t> value = to_number<int64_t>(written);
    if (const auto real = to_number<double>(written);  // 1e4
        !value && real && std::abs(*real) < 1e15 && *real == std::floor(*real)) {
      value = static_cast<int64_t>(*real);
    }
    if (!value || *value < rule.least || *value > rule.most) expected(wanted);
    field = *value;
  }

  void read(double& field, const Real& rule) const {
    const bool above = rule.excludes == Real::Excludes::least;
    const bool below = rule.excludes == Real::Excludes::most;
    const std::string wanted = concat("a number ", above ? "above " : "of at least ", rule.least,
                                      below ? " and below " : " and at most ", rule.most);
    field = to_number<double>(digits(wanted)).value_or(NAN);
    const bool in_range = (above ? field > rule.least : field >= rule.least) &&
                          (below ? field < rule.most : field <= rule.most);
    if (!in_range) expected(wanted);
  }

  void read(std::vector<double>& field, const Real& rule) const {
    for (const std::string& value : setting_.values) {
      Reader(key_, {{value}, false, setting_.origin}).read(field.emplace_back(), rule);
    }
  }

  // A set of numbers.
  void read(std::vector<int64_t>& field, const Whole& rule) const {
    std::set<int64_t> numbers;
    for (const std::string& value : setting_.values) {
      int64_t number = 0;
      Reader(key_, {{value}, false, setting_.origin}).read(number, rule);
      numbers.insert(number);
    }
    field.assign(numbers.begin(), numbers.end());
  }

  template <class Enum>
  void read(Enum& field, const Names& names) const {
    std::string wanted;
    for (const std::string_view name : names)
      wanted += concat(wanted.empty() ? "one of " : ", ", name);
    const auto found = std::ranges::find(names, lower_case(text(wanted)));
    if (found == names.end()) expected(wanted);
    field = static_cast<Enum>(found - names.begin());
  }

 private:
  [[noreturn]] void expected(const std::string& wanted) const {
    reject(setting_.origin, ": ", key_, " must be ", wanted, ", but it is ",
           setting_.is_list ? "a list"
                            : concat('"', setting_.values[0].substr(0, 80), '"',
                                     note_on_invisible(setting_.values[0])));
  }

  [[nodiscard]] const std::string& text(const std::string& wanted) const {
    if (setting_.is_list) expected(wanted);
    return setting_.values[0];
  }

  // YAML versions disagree on whether 010 is ten or eight.
  [[nodiscard]] std::string digits(const std::string& wanted) const {
    std::string written = text(wanted);
    std::erase(written, '_');
    const size_t first = written.starts_with('+') ? 1 : 0;
    if (written.size() > first + 1 && written[first] == '0' && std::isdigit(written[first + 1])) {
      expected("written without a leading zero");
    }
    return written;
  }

  std::string key_;
  const Setting& setting_;
};

void derive_defaults(Config& config, const Settings& settings) {
  ModelConfig& model = config.model;
  if (!settings.contains("model.num_kv_heads")) model.num_kv_heads = model.num_heads;
  if (!settings.contains("model.head_dim")) {
    if (model.emb_dim % model.num_heads != 0) {
      conflict(settings, "model.num_heads", "is ", model.num_heads,
               ", which does not divide model.emb_dim (", model.emb_dim,
               "). Change one of them, or set model.head_dim");
    }
    model.head_dim = model.emb_dim / model.num_heads;
  }
  if (!settings.contains("moe.expert_dim")) config.moe.expert_dim = 4 * model.emb_dim;
  if (!settings.contains("moe.top_k"))
    config.moe.top_k = std::min<int64_t>(2, config.moe.num_experts);
  if (!settings.contains("moe.normalize_top_k")) config.moe.normalize_top_k = config.moe.top_k > 1;
  if (!settings.contains("moe.top_groups")) config.moe.top_groups = config.moe.num_groups;
  if (!settings.contains("moe.balance_loss") && config.moe.selection_bias) {
    config.moe.balance_loss = BalanceLoss::none;
  }
  if (config.lora.alpha == 0) config.lora.alpha = static_cast<double>(config.lora.rank);
  std::set<std::string> targets;
  for (const std::string& target : config.lora.targets) targets.insert(lower_case(target));
  config.lora.targets.assign(targets.begin(), targets.end());
  if (config.trains_by(ObjectiveChoice::dpo)) config.data.row_use = RowUse::pairs;
  if (config.trains_by(ObjectiveChoice::grpo) ||
      (config.trains_by(ObjectiveChoice::distill) && config.distill.on_policy))
    config.data.row_use = RowUse::prompts;
  if (config.answers.samples > 1 && !settings.contains("answers.temperature"))
    config.answers.temperature = 1;
  int64_t& micro_batch = config.train.micro_batch_size;
  config.train.is_micro_batch_open =
      micro_batch == 0 || !settings.contains("train.micro_batch_size");
  micro_batch = std::max<int64_t>(1, micro_batch);
  if (config.train.tokens > 0) {  // ragged sequences take more steps, which only the data can tell
    const int64_t each = config.train.batch_size * model.context_length;
    config.train.steps = std::min(ceil_div(config.train.tokens, each), most_steps);
  }
  if (!settings.contains("optimizer.min_lr")) config.optimizer.min_lr = config.optimizer.lr / 10;
}

}  // namespace

Config resolve(const Settings& settings) {
  Config config;
  for_each_field(config, [&](const char* key, auto& field, const auto&... rule) {
    if (const auto given = settings.find(key); given != settings.end()) {
      Reader(key, given->second).read(field, rule...);
    }
  });
  // The data's paths may be patterns, and keep their ~ until they are looked up.
  for (std::string* path : {&config.output, &config.data.tokenizer, &config.train.init_from,
                            &config.train.branch_from, &config.distill.teacher})
    *path = expand_home(*path);
  config.model.family = lower_case(config.model.family);
  derive_defaults(config, settings);
  check_consistency(config, settings);
  return config;
}

Config resolve_only(const Settings& settings, const std::string& key) {
  return resolve(settings.contains(key) ? Settings{{key, settings.at(key)}} : Settings{});
}

double parse_duration(const std::string& text, const std::string& option) {
  const std::map<char, double> units{{'s', 1}, {'m', 60}, {'h', 3600}, {'d', 86400}};
  const std::string lower = lower_case(text);
  double seconds = 0;
  for (size_t at = 0; at < lower.size();) {
    const size_t end = std::min(lower.size(), lower.find_first_of("smhd", at));
    const bool lacks_unit = end == lower.size();
    const double amount = to_number<double>(lower.substr(at, end - at)).value_or(NAN);
    seconds += amount < 0 || (lacks_unit && at > 0)
                   ? NAN
                   : amount * (lacks_unit ? 1 : units.at(lower[end]));
    at = end + 1;
  }
  if (!std::isfinite(seconds) || seconds <= 0) {
    reject(option, " must be a duration such as 90s, 30m, 4h or 1h30m, but it is \"", text, "\"");
  }
  return seconds;
}

}  // namespace conclave
