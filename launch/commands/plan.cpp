#include <iomanip>

#include "core/model/spec.h"
#include "launch/commands/bench/machine.h"
#include "launch/run/run_setup.h"

namespace conclave {
namespace {

struct Layout {
  JobShape shape;
  Memory memory;
  Traffic traffic;
  std::optional<bool> fits;
  std::optional<StepTime> time;
};

// What a step's time still needs, or nothing.
std::string missing_rates(const Machine& machine, int64_t ranks) {
  if (!machine.compute) return "--gpu NAME, or --rates with the output of `bench step --json`";
  if (ranks > 1 && !machine.within_host)
    return "--rates with the output of `bench all-to-all --json` on one host";
  if (ranks > machine.ranks_per_host && !machine.between_hosts) {
    return "--link NAME, or --rates with the output of `bench all-to-all --json` across hosts";
  }
  return "";
}

int64_t bytes_per_rank(const Machine& machine) {
  return machine.device_bytes / (machine.has_gpus ? 1 : machine.ranks_per_host);
}

Layout examine(const Config& config, const Machine& machine, int64_t ranks, int64_t group) {
  const JobShape shape{ranks, group, machine.ranks_per_host, machine.bf16, machine.has_gpus};
  Layout layout{shape, estimate_memory(config, shape), estimate_traffic(config, shape)};
  if (machine.device_bytes > 0) {
    layout.fits = layout.memory.peak() <= bytes_per_rank(machine);
  }
  if (missing_rates(machine, ranks).empty()) {
    layout.time = estimate_step_time(config, shape, *machine.compute,
                                     machine.within_host.value_or(LinkRate{}),
                                     machine.between_hosts.value_or(LinkRate{}));
  }
  return layout;
}

// The fastest that fits; without rates, the one that sends least. If none fits, the smallest.
const Layout& recommend(const std::vector<Layout>& layouts) {
  return *std::ranges::min_element(layouts, {}, [](const Layout& layout) {
    const bool too_large = !layout.fits.value_or(true);
    return std::tuple(too_large ? layout.memory.peak() : 0, layout.time ? layout.time->total : 0,
                      layout.traffic.between_hosts, layout.traffic.total());
  });
}

Json describe(const Layout& layout, double step_tokens) {
  const auto& [shape, memory, traffic, fits, time] = layout;
  return {{"expert", shape.expert_group},
          {"data", shape.ranks / shape.expert_group},
          {"peak_bytes_per_rank", memory.peak()},
          {"bytes_per_rank",
           {{"weights", memory.weights},
            {"gradients", memory.gradients},
            {"optimizer", memory.optimizer},
            {"activations", memory.activations},
            {"buffers", memory.buffers},
            {"checkpoint", memory.checkpoint},
            {"runtime", memory.runtime}}},
          {"fits", fits ? Json(*fits) : Json()},
          {"bytes_sent_per_step",
           {{"tokens", traffic.tokens},
            {"gradients", traffic.gradients},
            {"weights", traffic.weights},
            {"total", traffic.total()},
            {"between_hosts", traffic.between_hosts}}},
          {"estimated_step_seconds", time ? Json(time->total) : Json()},
          {"estimated_compute_seconds", time ? Json(time->compute) : Json()},
          {"estimated_communication_seconds", time ? Json(time->communication) : Json()},
          {"estimated_tokens_per_second", time ? Json(step_tokens / time->total) : Json()}};
}

// A column for each layout.
std::string tabulate(const Json& layouts) {
  std::string table;
  const auto add_row = [&](const std::string& title, const auto& cell) {
    table += concat(std::left, std::setw(22), title);
    for (const Json& layout : layouts) table += concat(std::setw(11), cell(layout));
    table += "\n";
  };
  const auto add_bytes = [&](const char* section) {
    for (const auto& entry : layouts[0][section].items()) {
      add_row("  " + entry.key(),
              [&](const Json& layout) { return as_bytes(layout[section][entry.key()]); });
    }
  };
  add_row("expert x data",
          [](const Json& layout) { return concat(layout["expert"], " x ", layout["data"]); });
  add_row("memory per rank",
          [](const Json& layout) { return as_bytes(layout["peak_bytes_per_rank"]); });
  add_bytes("bytes_per_rank");
  add_row("fits", [](const Json& layout) {
    return layout["fits"].is_null() ? "?" : layout["fits"] == true ? "yes" : "no";
  });
  table += "sent per rank and step\n";
  add_bytes("bytes_sent_per_step");
  if (layouts[0]["estimated_step_seconds"].is_null()) return table;
  add_row("seconds per step",
          [](const Json& layout) { return fixed(layout["estimated_step_seconds"], 3); });
  add_row("tokens per second",
          [](const Json& layout) { return with_commas(layout["estimated_tokens_per_second"]); });
  return table;
}

// A MODEL stands for a configuration that has only train.init_from.
Settings read_config_or_model(const PlanOptions& options) {
  const Path path = options.config;
  const bool names_yaml =
      lower_case(path.extension()) == ".yaml" || lower_case(path.extension()) == ".yml";
  std::error_code ignored;
  if (names_yaml || !(std::filesystem::is_directory(path, ignored) || is_on_hub(path))) {
    return read_settings(path, options.overrides);
  }
  Settings settings{{"train.init_from", {{options.config}, false, "command line"}},
                    {"train.micro_batch_size", {{"1"}, false, "command line"}}};
  for (const std::string& assignment : options.overrides) apply_override(settings, assignment);
  return settings;
}

}  // namespace

void plan(Job& job, const PlanOptions& options) {
  Settings settings;
  job.run_on_all_ranks([&] { settings = read_config_or_model(options); });
  const Config config = resolve_run_config(job, settings);
  const int64_t ranks = options.ranks;
  Machine machine;
  job.run_on_all_ranks([&] {
    choose_expert_group(config.parallel.expert, std::vector<int>(ranks), 1,
                        [](int) { return true; });
    machine = describe_machine(options, config);
  });

  const auto step_tokens =
      static_cast<double>(config.train.batch_size * config.model.context_length);
  std::vector<Layout> layouts;
  Json described = Json::array();
  for (int64_t group = 1; group <= ranks; ++group) {
    if (ranks % group != 0 || (group > config.moe.num_experts && group != config.parallel.expert))
      continue;
    described.push_back(
        describe(layouts.emplace_back(examine(config, machine, ranks, group)), step_tokens));
  }
  const Layout& best = recommend(layouts);
  const int64_t chosen =
      config.parallel.expert > 0 ? config.parallel.expert : best.shape.expert_group;
  const ParameterCounts counts = ModelSpec(config).counts();
  const int64_t flops = ModelSpec(config).flops_per_token().total();

  std::vector<std::string> notes{
      "Memory, traffic and time are estimates, for evenly loaded experts."};
  const std::string missing = missing_rates(machine, ranks);
  if (!missing.empty()) notes.push_back("For step times, add " + missing + ".");
  for (const std::string& source : machine.sources) notes.push_back("Times use " + source + ".");
  if (ceil_div(config.train.batch_size, config.train.micro_batch_size) < ranks) {
    notes.emplace_back(
        "There are fewer micro-batches than ranks: raise train.batch_size, or lower "
        "train.micro_batch_size.");
  }
  if (best.fits == false) {
    const int64_t available = bytes_per_rank(machine);
    notes.push_back(concat(
        "No layout fits: the smallest, ", best.shape.expert_group, " x ",
        ranks / best.shape.expert_group, ", needs ", as_bytes(best.memory.peak() - available),
        " more than the ", as_bytes(available), " that a rank has. ",
        best.memory.state() > available
            ? "Use more devices, or a smaller model."
            : "Lower train.micro_batch_size, set train.recompute, or use more devices."));
  }
  Json result = {{"parameters", counts.total},
                 {"active_parameters", counts.active},
                 {"trained_parameters", config.lora.rank > 0 ? counts.adapters : counts.total},
                 {"flops_per_token", flops},
                 {"vocab_size", config.model.vocab_size},
                 {"precision", machine.bf16 ? "bf16" : "fp32"},
                 {"ranks", ranks},
                 {"ranks_per_host", machine.ranks_per_host},
                 {"recommended_expert", best.shape.expert_group}};
  result.update(describe(examine(config, machine, ranks, chosen), step_tokens));
  result.update({{"layouts", described}, {"notes", notes}});
  if (options.json) return job.print(to_line(result) + "\n");

  job.print(concat(with_commas(counts.total), " parameters, ", with_commas(counts.active),
                   " active; ", with_commas(flops), " FLOPs per token; vocabulary ",
                   with_commas(config.model.vocab_size), "\n", plural(ranks, "rank"), ", ",
                   machine.ranks_per_host, " per host, in ", machine.bf16 ? "bf16" : "fp32", " on ",
                   machine.has_gpus ? "GPUs" : "CPUs", "\n\n", tabulate(described), "\n"));
  if (best.fits.value_or(true))
    job.print(concat("Recommended: parallel.expert=", best.shape.expert_group, "\n"));
  for (const std::string& note : notes) job.print(note + "\n");
}

}  // namespace conclave
