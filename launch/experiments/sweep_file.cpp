#include "launch/experiments/sweep_file.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <regex>
#include <set>

#include "core/util/error.h"
#include "core/util/home.h"
#include "core/util/random.h"
#include "launch/config/yaml_document.h"
#include "launch/experiments/run_record.h"
#include "launch/job/installation.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

constexpr size_t most_points = 10'000;
constexpr size_t most_bytes = 64 << 20;
constexpr size_t longest_name = 100;  // the most bytes of a label that go into a folder name

using Choice = std::vector<Assignment>;  // may include the sweep's own keys `name` and `ranks`
using Axis = std::vector<Choice>;

int64_t read_count(const Assignment& given) {
  if (given.value.size() > 6 || !std::regex_match(given.value, std::regex("[1-9][0-9]*"))) {
    reject(given.origin, ": ", given.key, " must be a whole number from 1 to 999999, but it is \"",
           given.value, "\"");
  }
  return std::stoll(given.value);
}

Path as_path(const std::string& text) {
  if (const std::string warning = home_warning(text); !warning.empty()) log::warn(warning);
  return expand_home(text);
}

class Reader {
 public:
  explicit Reader(Path file) : file_(std::move(file)) {}

  [[nodiscard]] std::string origin(const YAML::Node& node) const {
    return concat(file_.string(), ":", node.Mark().line + 1);
  }

  // Calls visit(key in lower case, value, origin).
  void for_each_entry(const YAML::Node& map, const std::string& what, const auto& visit) const {
    if (!map.IsMap() && !map.IsNull())
      reject(origin(map), ": ", what, " must have entries of the form `key: value`");
    std::set<std::string> seen;
    for (const auto& entry : map) {
      const std::string key = lower_case(text(entry.first, "a key"));
      if (!seen.insert(key).second) reject(origin(entry.first), ": ", key, " is given twice");
      visit(key, entry.second, origin(entry.first));
    }
  }

  // Like for_each_entry, but flattens each section into keys of the form `section.key`.
  void for_each_setting(const YAML::Node& map, const std::string& what, const auto& visit) const {
    for_each_entry(map, what,
                   [&](const std::string& key, const YAML::Node& value, const std::string& where) {
                     if (!value.IsMap() || key == "data.validation")
                       return visit(key, value, where);
                     for_each_entry(value, key, [&](const std::string& inner, const auto&... rest) {
                       visit(concat(key, ".", inner), rest...);
                     });
                   });
  }

  [[nodiscard]] std::string text(const YAML::Node& node, const std::string& what) const {
    if (!node.IsScalar()) reject(origin(node), ": ", what, " must be a single value");
    return node.Scalar();
  }

  [[nodiscard]] std::vector<YAML::Node> items(const YAML::Node& list,
                                              const std::string& what) const {
    if (!list.IsSequence() || list.size() == 0)
      reject(origin(list), ": ", what, " must be a list that is not empty");
    return {list.begin(), list.end()};
  }

  [[nodiscard]] Assignment assignment(const std::string& key, const YAML::Node& value,
                                      const std::string& where) const {
    if (key == "name" || key == "ranks") return {key, text(value, key), where};
    if (key == "output") reject(where, ": the sweep chooses each point's output");
    YAML::Emitter written;
    if (key == "data.validation" && value.IsMap()) {
      YAML::Node sets = YAML::Clone(value);
      sets.SetStyle(YAML::EmitterStyle::Flow);
      written << sets;
    } else if (value.IsSequence()) {
      written << YAML::Flow << YAML::BeginSeq;
      for (const YAML::Node& item : value) written << text(item, "each item of " + key);
      written << YAML::EndSeq;
    } else if (!value.IsNull()) {
      written << text(value, key);
    }
    const Assignment result{key, value.IsNull() ? "null" : written.c_str(), where, is_blank(value)};
    Settings unused;
    apply_override(unused, result.text(), where);
    return result;
  }

  [[nodiscard]] Choice choice(const YAML::Node& map, const std::string& what) const {
    Choice all;
    for_each_setting(map, what, [&](const auto&... entry) { all.push_back(assignment(entry...)); });
    return all;
  }

  [[nodiscard]] Axis axis(const std::string& key, const YAML::Node& values,
                          const std::string& where) const {
    Axis all;
    for (const YAML::Node& value : items(values, key))
      all.push_back({assignment(key, value, where)});
    return all;
  }

 private:
  Path file_;
};

SweepKind read_kind(const std::string& text, const std::string& where) {
  constexpr std::array<std::string_view, 4> names{"settings", "strong_scaling", "weak_scaling",
                                                  "equal_compute"};
  const auto* found = std::ranges::find(names, lower_case(text));
  if (found == names.end()) {
    reject(where,
           ": compare must be one of settings, strong_scaling, weak_scaling, equal_compute, but it "
           "is \"",
           text, "\"");
  }
  return static_cast<SweepKind>(found - names.begin());
}

size_t bytes_of(const Choice& choice) {
  size_t bytes = 0;
  for (const Assignment& one : choice) bytes += one.key.size() + one.value.size();
  return bytes;
}

// Limits the number of points and their total size, since each point copies its settings.
void check_size(const Choice& common, const std::vector<Axis>& axes, const Path& file) {
  double points = 1;
  auto each = static_cast<double>(bytes_of(common));
  for (const Axis& axis : axes) {
    points *= axis.size();
    for (const Choice& choice : axis) each += static_cast<double>(bytes_of(choice)) / axis.size();
  }
  if (points > most_points)
    reject(file.string(), ": a sweep may have at most ", with_commas(most_points), " points");
  if (points * each > most_bytes)
    reject(file.string(), ": the points' settings may total at most ", as_bytes(most_bytes));
}

// The Cartesian product of the axes. The last axis changes fastest.
Axis combine(const std::vector<Axis>& axes) {
  Axis all{{}};
  for (const Axis& axis : axes) {
    for (const Choice& before : std::exchange(all, {})) {
      for (const Choice& choice : axis)
        std::ranges::copy(choice, std::back_inserter(all.emplace_back(before)));
    }
  }
  return all;
}

// Gives each choice that has no `name` one made from its settings, other than the seed.
void name_points(Axis& points) {
  for (Choice& point : points) {
    if (std::ranges::count(point, "name", &Assignment::key) > 0) continue;
    std::string name;
    for (const Assignment& one : point) {
      if (one.key != "seed")
        name +=
            concat(name.empty() ? "" : ", ", one.key.substr(one.key.find('.') + 1), "=", one.value);
    }
    point.push_back({"name", name, ""});
  }
}

SweepPoint make_point(const Choice& common, const Choice& own) {
  SweepPoint point;
  std::string seed;
  std::set<std::string> keys;
  for (const Assignment& one : own) {
    const auto other = std::ranges::find(common, one.key, &Assignment::key);
    if (one.key != "name" && (!keys.insert(one.key).second ||
                              (other != common.end() && other->origin == "command line"))) {
      reject(one.origin, ": ", one.key, " is varied here, so nothing else may set it");
    }
    if (one.key == "seed") seed = "-seed-" + one.value;
  }
  for (const Choice* choice : {&common, &own}) {
    for (const Assignment& one : *choice) {
      if (one.key == "ranks") {
        point.ranks = read_count(one);
      } else if (one.key != "name") {
        point.assignments.push_back(one);
      } else if (!one.value.empty()) {
        point.label += concat(point.label.empty() ? "" : ", ", one.value);
      }
    }
  }
  if (point.label.empty()) point.label = "base";
  point.folder =
      "run-" + std::regex_replace(point.label.substr(0, longest_name) + seed.substr(0, 30),
                                  std::regex("[^A-Za-z0-9_.]+"), "-");
  return point;
}

// Different labels can give the same folder name once sanitised and truncated, so a name that may
// collide gets a hash of its label. A point keeps its folder from an earlier run of the sweep.
void assign_folders(Sweep& sweep) {
  // Both maps use the plain name, which is the folder name without its hash. `stored` maps a label
  // and a plain name to the earlier folder, and `users` counts the points with each plain name.
  std::map<std::pair<std::string, std::string>, std::string> stored;
  std::map<std::string, int> users;
  for (const Json& point : read_sweep_points(sweep.output)) {
    const std::string folder = point["folder"];
    const std::string plain = folder.substr(0, folder.find('+'));
    stored[{to_line(point["label"]), plain}] = folder;
    ++users[lower_case(plain)];
  }
  for (const SweepPoint& point : sweep.points) {
    if (!stored.contains({to_line(point.label), point.folder})) ++users[lower_case(point.folder)];
  }
  for (SweepPoint& point : sweep.points) {
    const auto is_ascii = [](unsigned char letter) { return letter < 128; };
    if (const auto found = stored.find({to_line(point.label), point.folder});
        found != stored.end() && found->second.find('/') == std::string::npos) {
      point.folder = found->second;
    } else if (users[lower_case(point.folder)] > 1 || point.label.size() > longest_name ||
               !std::ranges::all_of(point.label, is_ascii)) {
      point.folder +=
          concat("+", std::hex, std::setfill('0'), std::setw(12), hash_text(0, point.label) >> 16);
    }
  }
}

void make_points(const Choice& common, const Axis& choices, const Path& file, Sweep& sweep) {
  std::set<std::pair<std::string, std::string>> seen;
  for (const Choice& own : choices) {
    const SweepPoint& point = sweep.points.emplace_back(make_point(common, own));
    for (const Assignment& one : own) {
      if (one.key.find('.') != std::string::npos &&
          std::ranges::count(sweep.swept_keys, one.key) == 0)
        sweep.swept_keys.push_back(one.key);
    }
    if (!seen.emplace(point.label, point.folder).second)
      reject(file.string(), ": two points are both \"", point.label, "\"");
  }
  assign_folders(sweep);
}

}  // namespace

Sweep read_sweep(const Path& file, const std::vector<std::string>& overrides) {
  const Reader reader(file);
  Sweep sweep{.output = "runs" / file.stem()};
  Choice common;
  std::vector<Axis> axes;
  Axis seeds{{}};
  const auto read = [&](const std::string& key, const YAML::Node& value, const std::string& where) {
    if (key == "config") {
      const Path name = as_path(reader.text(value, key));
      sweep.config = config_file(file.parent_path() / name, name);
    } else if (key == "output") {
      sweep.output = as_path(reader.text(value, key));
    } else if (key == "compare") {
      sweep.kind = read_kind(reader.text(value, key), where);
    } else if (key == "threads") {
      sweep.threads = read_count({key, reader.text(value, key), where});
    } else if (key == "branches") {
      if (!YAML::convert<bool>::decode(value, sweep.has_branches))
        reject(where, ": branches must be true or false");
    } else if (key == "slots") {
      sweep.slots = read_count({key, reader.text(value, key), where});
    } else if (key == "mpirun") {
      for (const YAML::Node& item : reader.items(value, key))
        sweep.mpirun_options.push_back(reader.text(item, "each item of mpirun"));
    } else if (key == "ranks") {
      common.push_back(reader.assignment(key, value, where));
    } else if (key == "set") {
      std::ranges::move(reader.choice(value, key), std::back_inserter(common));
    } else if (key == "seeds") {
      seeds = reader.axis("seed", value, where);
    } else if (key == "grid") {
      reader.for_each_setting(value, key,
                              [&](const auto&... entry) { axes.push_back(reader.axis(entry...)); });
    } else if (key == "points") {
      Axis& points = *axes.emplace(axes.begin());
      for (const YAML::Node& point : reader.items(value, key))
        points.push_back(reader.choice(point, "a point"));
    } else {
      reject(where, ": unknown key ", key,
             "; a sweep has config, output, compare, ranks, threads, slots, branches, mpirun, set, "
             "grid, "
             "points and "
             "seeds");
    }
  };
  reader.for_each_entry(parse_yaml(read_file(file, 1 << 20), file.string()), "a sweep", read);
  for (const std::string& text : overrides) {
    const size_t equals = text.find('=');
    if (equals == std::string::npos)
      reject("command line: expected key=value, but got \"", text, "\"");
    const Assignment given{lower_case(text.substr(0, equals)), text.substr(equals + 1),
                           "command line"};
    if (given.key == "slots" || given.key == "threads") {
      (given.key == "slots" ? sweep.slots : sweep.threads) = read_count(given);
      continue;
    }
    if (given.key == "output") {
      sweep.output = as_path(given.value);
      continue;
    }
    Settings unused;
    if (given.key != "ranks") apply_override(unused, text);
    common.push_back(given);
  }
  if (sweep.config.empty())
    reject(file.string(), ": config is required: name the configuration that the points change");
  std::ranges::for_each(axes, name_points);
  axes.push_back(seeds);
  check_size(common, axes, file);
  make_points(common, combine(axes), file, sweep);
  return sweep;
}

}  // namespace conclave
