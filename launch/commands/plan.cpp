#include <numeric>

#include "launch/commands/commands.h"
#include "launch/config/consistency.h"
#include "launch/data/entry_files.h"
#include "launch/experiments/run_record.h"
#include "launch/hub/hub_data.h"
#include "launch/plan/plan_report.h"
#include "launch/run/run_setup.h"
#include "parallel/topology/layout.h"

namespace conclave {
namespace {

constexpr size_t shown_candidates = 5;

// What `plan` was asked about.
struct Request {
  Settings settings;
  Settings typed;  // on the command line
  bool is_model = false;
};

int64_t batch_for_model(int64_t ranks) { return std::max(TrainConfig{}.batch_size, 8 * ranks); }

// A MODEL stands for a configuration that has only train.init_from.
Request read_request(const PlanOptions& options) {
  Request request;
  for (const std::string& assignment : options.overrides) apply_override(request.typed, assignment);
  const Path path = options.config;
  const bool names_yaml =
      lower_case(path.extension()) == ".yaml" || lower_case(path.extension()) == ".yml";
  std::error_code ignored;
  request.is_model =
      !names_yaml && (std::filesystem::is_directory(path, ignored) || is_on_hub(path));
  if (!request.is_model) {
    request.settings = read_settings(path, options.overrides);
    return request;
  }
  request.settings = request.typed;
  const auto assume = [&](const char* key, const std::string& value) {
    request.settings.try_emplace(key, Setting{{value}, false, "command line"});
  };
  assume("train.init_from", options.config);
  assume("train.micro_batch_size", "1");
  assume("train.batch_size", concat(batch_for_model(options.machine.ranks)));
  return request;
}

// A key is left alone if it is on the command line, or if the file has changed it from its default.
// A file's micro-batch may still shrink, or grow if it is left open. This sets parallel.pipeline
// and parallel.context to auto if they are free.
Freedom grant_freedom(const Request& request, const JobShape& shape, Config& config) {
  const auto is_free = [&](const char* key, bool has_default) {
    return has_default && !request.typed.contains(key);
  };
  if (is_free("parallel.pipeline", config.parallel.pipeline == 1)) config.parallel.pipeline = 0;
  if (is_free("parallel.context", config.parallel.context == 1)) config.parallel.context = 0;
  const int64_t possible = most_assignments / (config.sequence_length() * config.moe.top_k);
  const int64_t largest = request.is_model || fills_gpu(config, shape)
                              ? std::min<int64_t>(16, possible)
                              : config.train.micro_batch_size;
  return {.shard_weights = is_free("parallel.shard_weights", !config.parallel.shard_weights),
          .recompute = is_free("train.recompute", !config.train.recompute),
          .overlap = is_free("parallel.overlap", config.parallel.overlap),
          .largest_micro_batch = is_free("train.micro_batch_size", true) ? largest : 0};
}

// One layout for each size of the expert group, with the other knobs as they are.
std::vector<Candidate> by_expert_group(const LayoutSearch& search, Knobs knobs,
                                       const Config& config, int64_t ranks) {
  std::vector<Candidate> layouts;
  const int64_t stage_ranks = ranks / knobs.pipeline;
  for (knobs.expert = 1; knobs.expert <= stage_ranks; ++knobs.expert) {
    const bool is_sensible =
        knobs.expert <= config.moe.num_experts || knobs.expert == config.parallel.expert;
    if (stage_ranks % knobs.expert == 0 && is_sensible) layouts.push_back(search.examine(knobs));
  }
  return layouts;
}

// The fastest that fits; without rates, the one that sends least. If none fits, the smallest.
Candidate recommend(const std::vector<Candidate>& layouts, bool has_rates) {
  return std::ranges::min(layouts, {}, [&](const Candidate& layout) {
    return std::tuple(layout.fits() ? 0 : layout.memory.peak(), has_rates ? layout.time.total : 0,
                      layout.traffic.between_hosts, layout.traffic.total());
  });
}

// The best layout on the fewest ranks that hold the model, in whole hosts once there are several.
std::optional<SmallestJob> on_fewest_ranks(const Request& request, Config config,
                                           const Machine& machine, const Freedom& freedom) {
  constexpr int64_t most_ranks = 1 << 16;
  const auto search = [&](int64_t ranks) {
    if (request.is_model && !request.typed.contains("train.batch_size"))
      config.train.batch_size = batch_for_model(ranks);
    return LayoutSearch(config, machine.shape(ranks), machine.rates());
  };
  const int64_t host = machine.ranks_per_host;
  const int64_t unit = std::lcm(std::max<int64_t>(1, config.parallel.expert),
                                std::max<int64_t>(1, config.parallel.context)) *
                       std::max<int64_t>(1, config.parallel.pipeline);
  int64_t enough = std::lcm(host, unit);
  while (enough <= most_ranks && !search(enough).has_any(freedom)) enough *= 2;
  if (enough > most_ranks) return {};
  const int64_t stride = host * std::max<int64_t>(1, enough / host / 128);
  int64_t ranks = 1;
  while (ranks < enough && !search(ranks).has_any(freedom))
    ranks = ranks < host ? ranks + 1 : round_up(ranks + 1, stride);
  const Candidate best = search(std::min(ranks, enough)).fitting(freedom).front();
  return SmallestJob{best, config.train.batch_size};
}

// It tries LoRA, if the run starts from a model, and then ever fewer bits.
std::optional<LighterJob> with_fewer_bits(const Job& job, const Request& request, Config config,
                                          const Plan& plan, const Freedom& freedom) {
  if (config.train.init_from.empty()) return {};
  if (!config.lora.is_on()) {
    config.lora = planned_model(job, request.settings).value().config.lora;
    config.lora.rank = 8;
  }
  const StatePrecision given = config.optimizer.state_precision;
  for (const BaseFormat format : {BaseFormat::automatic, BaseFormat::q8_0, BaseFormat::q4_k}) {
    for (const StatePrecision moments : {given, StatePrecision::bf16}) {
      config.lora.base_format = format;
      config.optimizer.state_precision = moments;
      const LayoutSearch search(config, plan.chosen.shape, plan.machine.rates());
      if (search.has_any(freedom)) return LighterJob{config, search.fitting(freedom).front()};
    }
  }
  return {};
}

// A plan may be made far from its data. Conversations that are here count at their real lengths.
Config resolve_for_plan(const Job& job, const Settings& settings) {
  const Config on_text = resolve_run_config(job, settings);
  const DocumentOptions reading = reading_options(on_text.data, SettingsFrom::data_keys);
  const auto is_here = [&](const std::string& path) {
    try {
      return !is_hub_data(path) &&
             !list_entry(job, path, "data.train", reading, DataUse::training).conversations.empty();
    } catch (const AgreedError&) {
      return false;
    }
  };
  const std::vector<std::string>& paths = on_text.data.train;
  const bool can_read = !paths.empty() && std::ranges::all_of(paths, is_here);
  return can_read ? resolve_on_data(job, settings).as_filled : on_text;
}

// Those of the last step that the run has logged.
std::vector<std::vector<int64_t>> measured_loads(const Path& run, const Config& config) {
  const std::vector<std::vector<int64_t>> loads = read_run(run).expert_tokens;
  const auto suits = [&](const std::vector<int64_t>& layer) {
    return std::ssize(layer) == config.moe.num_experts && std::ranges::min(layer) >= 0 &&
           std::ranges::max(layer) > 0;
  };
  if (loads.size() != ModelSpec(config).moe_layers.size() || !std::ranges::all_of(loads, suits))
    reject("--loads: ", run.string(), " has logged no step with this model's layers and experts");
  return loads;
}

}  // namespace

void plan(Job& job, const PlanOptions& options) {
  const int64_t ranks = options.machine.ranks;
  Request request;
  job.run_on_all_ranks([&] { request = read_request(options); });
  Plan plan{.config = resolve_for_plan(job, request.settings),
            .loads_from = options.loads,
            .is_model = request.is_model,
            .has_length = request.settings.contains("train.tokens") ||
                          request.settings.contains("train.steps")};
  const Config& config = plan.config;
  std::vector<std::vector<int64_t>> loads;
  job.run_on_all_ranks([&] {
    check_layout(config.parallel.expert, config.parallel.pipeline, ranks, config.parallel.context);
    if (!options.loads.empty()) loads = measured_loads(options.loads, config);
    plan.machine = describe_machine(options.machine, config);
  });
  const bool has_rates = plan.machine.missing_rates(ranks).empty();

  Config open = config;
  const Freedom freedom = grant_freedom(request, plan.machine.shape(ranks), open);
  const LayoutSearch search(open, plan.machine.shape(ranks), plan.machine.rates(), loads);
  plan.candidates = search.fitting(freedom);
  plan.candidates.resize(std::min(plan.candidates.size(), shown_candidates));

  const auto choose = [&](Knobs knobs) {
    plan.layouts = by_expert_group(search, knobs, config, ranks);
    plan.recommended = recommend(plan.layouts, has_rates);
    plan.chosen = knobs.expert > 0 ? search.examine(knobs) : plan.recommended;
  };
  // A configuration that fits as it is written keeps its settings.
  Knobs written = Knobs::of(config);
  written.pipeline = std::max<int64_t>(1, written.pipeline);
  written.context = std::max<int64_t>(1, written.context);
  if (fills_gpu(config, plan.machine.shape(ranks))) {
    written.micro_batch_size = 1;
    choose(written);
    written.micro_batch_size = search.best_micro_batch(plan.chosen.knobs);
  }
  choose(written);
  if (!plan.candidates.empty() && (request.is_model || !plan.chosen.fits())) {
    choose(plan.candidates[0].knobs);
    if (config.parallel.expert == 0) plan.recommended = plan.chosen;
  }
  if (plan.candidates.empty()) {
    plan.smallest_job = on_fewest_ranks(request, open, plan.machine, freedom);
    plan.lighter_job = with_fewer_bits(job, request, open, plan, freedom);
  }
  job.print(options.json ? to_line(plan_as_json(plan)) + "\n" : plan_as_text(plan));
}

}  // namespace conclave
