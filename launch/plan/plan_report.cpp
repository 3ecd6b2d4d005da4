#include "launch/plan/plan_report.h"

#include <iomanip>

#include "core/fields.h"
#include "core/model/base_format.h"
#include "core/model/spec.h"

namespace conclave {
namespace {

// The assignments that turn the given configuration into this layout.
std::vector<std::string> overrides_for(const Plan& plan, const Knobs& knobs,
                                       const std::optional<Config>& changed = {}) {
  Config config = changed.value_or(plan.config);
  knobs.apply_to(config);
  Config before = plan.config;
  if (plan.is_model) {  // they may be added to any file
    before.train.batch_size = 0;
    Knobs{.pipeline = 1, .overlap = true}.apply_to(before);
  }
  const Json old_values = values_by_key(before);
  const Json new_values = values_by_key(config);
  std::vector<std::string> overrides;
  for (const auto& [key, value] : new_values.items()) {
    if (value != old_values[key])
      overrides.push_back(
          concat(key, "=", value.is_string() ? value.get<std::string>() : to_line(value)));
  }
  return overrides;
}

std::string joined(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words) line += (line.empty() ? "" : " ") + word;
  return line;
}

Json describe_speed(const Plan& plan, const Candidate& layout) {
  const Config& config = plan.config;
  const StepTime& time = layout.time;
  const auto tokens = static_cast<double>(config.step_tokens());
  const double speed = tokens / time.total;
  const double all_tokens = config.train.tokens > 0
                                ? static_cast<double>(config.train.tokens)
                                : tokens * static_cast<double>(config.train.steps);
  const auto flops = static_cast<double>(ModelSpec(config).flops_per_token().total());
  const double peak = plan.machine.peak_flops * static_cast<double>(layout.shape.ranks);
  const bool has_rates = plan.machine.missing_rates(layout.shape.ranks).empty();
  const auto known = [&](double value, bool is_known = true) {
    return has_rates && is_known ? Json(value) : Json();
  };
  return {{"estimated_step_seconds", known(time.total)},
          {"estimated_compute_seconds", known(time.compute)},
          {"estimated_communication_seconds", known(time.communication)},
          {"estimated_tokens_per_second", known(speed)},
          {"estimated_share_of_peak", known(speed * flops / peak, peak > 0)},
          {"estimated_days",
           known(all_tokens / speed / 86400, plan.has_length && config.train.epochs == 0)}};
}

Json describe(const Plan& plan, const Candidate& layout) {
  const auto& [knobs, shape, memory, traffic, time, lending] = layout;
  Config config = plan.config;
  knobs.apply_to(config);
  Json stage_layers = Json::array();
  for (const ModelPart& part : split_into_stages(config, Workload(config, false), shape.stages)) {
    stage_layers.push_back(part.end_layer - part.first_layer);
  }
  Json fields = {
      {"expert", shape.expert_group},
      {"data", shape.expert_replicas()},
      {"pipeline", shape.stages},
      {"stage_layers", stage_layers},
      {"context", shape.context},
      {"spare_experts", shape.spare_experts},
      {"rank_imbalance", plan.loads_from.empty() ? Json() : Json(lending.worst_imbalance)},
      {"shard_weights", knobs.shard_weights},
      {"recompute", knobs.recompute},
      {"overlap", knobs.overlap},
      {"micro_batch_size", knobs.micro_batch_size},
      {"overrides", overrides_for(plan, knobs)},
      {"peak_bytes_per_rank", memory.peak()},
      {"bytes_per_rank",
       {{"weights", memory.weights},
        {"gradients", memory.gradients},
        {"optimizer", memory.optimizer},
        {"copies", memory.copies},
        {"teacher", memory.teacher},
        {"cache", memory.cache},
        {"activations", memory.activations},
        {"buffers", memory.buffers},
        {"checkpoint", memory.checkpoint},
        {"runtime", memory.runtime}}},
      {"fits", shape.bytes_per_rank > 0 ? Json(layout.fits()) : Json()},
      {"bytes_sent_per_step",
       {{"tokens", traffic.tokens},
        {"gradients", traffic.gradients},
        {"weights", traffic.weights},
        {"stages", traffic.stages},
        {"context", traffic.context},
        {"copies", traffic.copies},
        {"total", traffic.total()},
        {"between_hosts", traffic.between_hosts}}}};
  fields.update(describe_speed(plan, layout));
  return fields;
}

Json describe_all(const Plan& plan, const std::vector<Candidate>& layouts) {
  Json all = Json::array();
  for (const Candidate& layout : layouts) all.push_back(describe(plan, layout));
  return all;
}

std::string explain_misfit(const Plan& plan) {
  const Candidate& best = plan.recommended;
  const int64_t available = best.shape.bytes_per_rank;
  const std::string devices = plan.machine.has_gpus ? "GPUs" : "ranks of this size";
  const std::string shortfall =
      best.fits()
          ? concat("No layout fits with parallel.expert=", plan.chosen.knobs.expert, ". ")
          : concat("No layout fits: as given, the smallest, ", best.shape.expert_group, " x ",
                   best.shape.expert_replicas(), ", needs ",
                   as_bytes(best.memory.peak() - available), " more than the ", as_bytes(available),
                   " that a rank has, and no setting that was left open makes up for it. ");
  if (!plan.smallest_job)
    return concat(shortfall, "No number of ", devices,
                  " would do: shorten model.context_length, or use a smaller model.");
  Config larger = plan.config;
  larger.train.batch_size = plan.smallest_job->batch_size;
  return concat(shortfall, "The fewest ", devices, " that would do are ",
                plan.smallest_job->layout.shape.ranks,
                ", with: ", joined(overrides_for(plan, plan.smallest_job->layout.knobs, larger)));
}

std::vector<std::string> notes_on(const Plan& plan) {
  const JobShape& shape = plan.chosen.shape;
  std::vector<std::string> notes{"Memory, traffic and time are estimates, for " +
                                 (plan.loads_from.empty()
                                      ? "evenly loaded experts; --loads RUN takes a run's own."
                                      : concat("the experts' loads in ", plan.loads_from, "."))};
  if (const auto& memory = plan.chosen.memory; 4 * memory.cache > memory.peak())
    notes.emplace_back("The cache shrinks with train.generation_batch.");
  const std::string missing = plan.machine.missing_rates(shape.ranks);
  if (!missing.empty()) notes.push_back("For step times, add " + missing + ".");
  for (const std::string& source : plan.machine.sources)
    notes.push_back("Times use " + source + ".");
  if (missing.empty() && !plan.has_length)
    notes.emplace_back("For the days that a run takes, add train.tokens.");
  if (ceil_div(plan.config.step_sequences(), plan.chosen.knobs.micro_batch_size) <
      shape.data_parallel()) {
    notes.emplace_back(
        "There are fewer micro-batches than ranks: raise train.batch_size, or lower "
        "train.micro_batch_size.");
  }
  if (plan.candidates.empty()) notes.push_back(explain_misfit(plan));
  if (const std::optional<LighterJob>& lighter = plan.lighter_job) {
    const bool quantises = lighter->config.lora.base_format > BaseFormat::bf16;
    notes.push_back(concat(quantises ? "LoRA on a quantised base" : "LoRA", " would fit here, in ",
                           as_bytes(lighter->layout.memory.peak()), ", with: ",
                           joined(overrides_for(plan, lighter->layout.knobs, lighter->config))));
  }
  for (const std::string& line :
       describe_formats(plan.config.lora, ModelSpec(plan.config).parameters))
    notes.push_back("Base: " + line + ".");
  return notes;
}

// A table with a column for each layout.
class Table {
 public:
  explicit Table(Json layouts) : layouts_(std::move(layouts)) {}

  void add(const std::string& title, const auto& cell) {
    text += concat(std::left, std::setw(22), title);
    for (const Json& layout : layouts_) text += concat(std::setw(11), cell(layout));
    text += "\n";
  }

  // The row is left out if the value is unknown.
  void add(const std::string& title, const char* key, const auto& format) {
    if (!layouts_[0][key].is_null())
      add(title, [&](const Json& layout) { return format(layout[key]); });
  }

  void add_bytes(const char* section) {
    for (const auto& entry : layouts_[0][section].items()) {
      add("  " + entry.key(), section,
          [&](const Json& parts) { return as_bytes(parts[entry.key()]); });
    }
  }

  void add_groups() {
    add("expert x data",
        [](const Json& layout) { return concat(layout["expert"], " x ", layout["data"]); });
  }

  void add_memory() {
    add("memory per rank", "peak_bytes_per_rank",
        [](const Json& bytes) { return as_bytes(bytes); });
  }

  void add_speed() {
    add("seconds per step", "estimated_step_seconds",
        [](const Json& value) { return fixed(value, 3); });
    add("tokens per second", "estimated_tokens_per_second",
        [](const Json& value) { return with_commas(value); });
    add("share of the peak", "estimated_share_of_peak",
        [](double share) { return fixed(100 * share, 0) + "%"; });
    add("days", "estimated_days", [](double days) { return fixed(days, days < 10 ? 2 : 0); });
  }

  std::string text;

 private:
  Json layouts_;
};

const char* yes_or_no(const Json& value) {
  return value.is_null() ? "?" : value == true ? "yes" : "no";
}

std::string tabulate_layouts(const Json& layouts) {
  Table table(layouts);
  table.add_groups();
  table.add_memory();
  table.add_bytes("bytes_per_rank");
  table.add("fits", [](const Json& layout) { return yes_or_no(layout["fits"]); });
  table.add("rank imbalance", "rank_imbalance", [](double value) { return fixed(value, 2); });
  table.text += "sent per rank and step\n";
  table.add_bytes("bytes_sent_per_step");
  table.add_speed();
  return table.text;
}

std::string tabulate_candidates(const Json& candidates) {
  Table table(candidates);
  table.add("pipeline stages", "pipeline", [](const Json& value) { return to_line(value); });
  table.add_groups();
  table.add("ranks to a sequence", "context", [](const Json& value) { return to_line(value); });
  table.add("sharded weights", "shard_weights", yes_or_no);
  table.add("recompute", "recompute", yes_or_no);
  table.add("overlap", "overlap", yes_or_no);
  table.add("micro-batch size", "micro_batch_size",
            [](const Json& value) { return to_line(value); });
  table.add_memory();
  table.add_speed();
  return table.text;
}

}  // namespace

Json plan_as_json(const Plan& plan) {
  const Config& config = plan.config;
  const ModelSpec spec(config);
  const ParameterCounts counts = spec.counts();
  const JobShape& shape = plan.chosen.shape;
  Json result = {{"parameters", counts.total},
                 {"active_parameters", counts.active},
                 {"trained_parameters", counts.trained},
                 {"flops_per_token", spec.flops_per_token().total()},
                 {"vocab_size", config.model.vocab_size},
                 {"precision", shape.bf16 ? "bf16" : "fp32"},
                 {"ranks", shape.ranks},
                 {"ranks_per_host", shape.ranks_per_host},
                 {"batch_size", config.train.batch_size},
                 {"recommended_expert", plan.recommended.shape.expert_group}};
  result.update(describe(plan, plan.chosen));
  result.update(
      {{"layouts", describe_all(plan, plan.layouts)},
       {"candidates", describe_all(plan, plan.candidates)},
       {"fewest_ranks", plan.smallest_job ? Json(plan.smallest_job->layout.shape.ranks) : Json()},
       {"fitting_base_format",
        plan.lighter_job ? values_by_key(plan.lighter_job->config)["lora.base_format"] : Json()},
       {"notes", notes_on(plan)}});
  return result;
}

std::string plan_as_text(const Plan& plan) {
  const Json result = plan_as_json(plan);
  const JobShape& shape = plan.chosen.shape;
  std::string text = concat(
      with_commas(result["parameters"]), " parameters, ", with_commas(result["active_parameters"]),
      " active; ", with_commas(result["flops_per_token"]), " FLOPs per token; vocabulary ",
      with_commas(result["vocab_size"]), "\n", plural(shape.ranks, "rank"), ", ",
      shape.ranks_per_host, " per host, in ", shape.bf16 ? "bf16" : "fp32", " on ",
      shape.on_gpu ? "GPUs" : "CPUs", "; steps of ", plan.config.train.batch_size, " x ",
      plan.config.model.context_length, " tokens\n\n");
  if (!plan.candidates.empty())
    text += "The best layouts that fit\n" + tabulate_candidates(result["candidates"]) + "\n";
  const bool is_first = !plan.candidates.empty() && plan.candidates[0].knobs == plan.chosen.knobs;
  text += concat(is_first ? "The first of them" : "The given settings",
                 ", with each size of expert group\n", tabulate_layouts(result["layouts"]), "\n");
  if (plan.recommended.fits()) {
    std::vector<std::string> overrides = overrides_for(plan, plan.recommended.knobs);
    std::erase_if(overrides,
                  [](const std::string& one) { return one.starts_with("parallel.expert="); });
    overrides.insert(overrides.begin(), concat("parallel.expert=", plan.recommended.knobs.expert));
    text += "Recommended: " + joined(overrides) + "\n";
  }
  if (!is_first && !plan.candidates.empty() && plan.candidates[0].knobs != plan.recommended.knobs) {
    text += "For the first of the best: " + joined(overrides_for(plan, plan.candidates[0].knobs)) +
            "\n";
  }
  for (const std::string& note : notes_on(plan)) text += note + "\n";
  return text;
}

}  // namespace conclave
