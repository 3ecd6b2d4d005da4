#include "parallel/estimate/search.h"

#include <tuple>

#include "core/util/text.h"
#include "parallel/estimate/lending.h"
#include "parallel/topology/layout.h"

namespace conclave {
namespace {

// The divisors of `ranks` up to `most`, or the one that is `requested`.
std::vector<int64_t> sizes_within(int64_t ranks, int64_t requested, int64_t most) {
  if (requested > 0)
    return ranks % requested == 0 ? std::vector{requested} : std::vector<int64_t>();
  std::vector<int64_t> sizes;
  for (int64_t size = 1; size <= std::min(ranks, most); ++size) {
    if (ranks % size == 0) sizes.push_back(size);
  }
  return sizes;
}

// Each entry with each size of context group that its stages allow. Sharing a sequence gains
// nothing that a smaller micro-batch does not, so a size that is left open is tried only with
// micro-batches of one long sequence.
std::vector<Knobs> with_context_groups(const std::vector<Knobs>& grid, const Config& config,
                                       int64_t ranks) {
  constexpr int64_t shortest_share = 2048;
  if (grid.empty()) return {};
  const int64_t smallest = std::ranges::min(grid, {}, &Knobs::micro_batch_size).micro_batch_size;
  const int64_t most =
      std::clamp<int64_t>(config.model.context_length / shortest_share, 1, config.model.num_heads);
  std::vector<Knobs> all;
  for (Knobs knobs : grid) {
    for (const int64_t size : sizes_within(ranks / knobs.pipeline, config.parallel.context,
                                           knobs.micro_batch_size == smallest ? most : 1)) {
      knobs.context = size;
      all.push_back(knobs);
    }
  }
  return all;
}

// Adds a copy of each entry for which `applies`, with the switch the other way.
void try_both(std::vector<Knobs>& grid, bool Knobs::* knob, const auto& applies) {
  for (Knobs other : std::vector(grid)) {
    other.*knob = !(other.*knob);
    if (applies(other)) grid.push_back(other);
  }
}

}  // namespace

Knobs Knobs::of(const Config& config) {
  const ParallelConfig& parallel = config.parallel;
  return {parallel.expert,        parallel.pipeline, parallel.shard_weights,
          config.train.recompute, parallel.overlap,  config.train.micro_batch_size,
          parallel.context};
}

void Knobs::apply_to(Config& config) const {
  config.parallel.expert = expert;
  config.parallel.pipeline = pipeline;
  config.parallel.context = context;
  config.parallel.shard_weights = shard_weights;
  config.train.recompute = recompute;
  config.parallel.overlap = overlap;
  config.train.micro_batch_size = micro_batch_size;
}

std::pair<Config, JobShape> LayoutSearch::set_to(const Knobs& knobs) const {
  std::pair result{config_, hardware_};
  knobs.apply_to(result.first);
  result.second.expert_group = knobs.expert;
  result.second.stages = knobs.pipeline;
  result.second.context = knobs.context;
  result.second.spare_experts =
      std::max<int64_t>(0, knobs.expert > 1 ? config_.parallel.spare_experts : 0);
  return result;
}

Candidate LayoutSearch::examine(const Knobs& knobs) const {
  auto [config, shape] = set_to(knobs);
  // Slots that are left to `auto` take only memory that is to spare.
  JobShape with_slots = shape;
  with_slots.spare_experts = wanted_slots(config, shape, workload_);
  Memory memory = estimate_memory(config, with_slots, workload_);
  if (shape.bytes_per_rank == 0 || memory.peak() <= shape.bytes_per_rank) {
    shape = with_slots;
  } else if (with_slots.spare_experts != shape.spare_experts) {
    memory = estimate_memory(config, shape, workload_);
  }
  const std::vector<RankShare> shares = shares_by_stage(config, shape, workload_);
  Traffic most{};
  for (const RankShare& share : shares) {
    most = std::ranges::max(estimate_traffic(config, shape, share), most, {}, &Traffic::total);
  }
  return {knobs,
          shape,
          memory,
          most,
          estimate_step_time(config, shape, shares, rates_),
          shares[0].lending};
}

std::vector<Knobs> LayoutSearch::grid(const Freedom& freedom) const {
  const Knobs given = Knobs::of(config_);
  std::vector<Knobs> grid;
  Knobs knobs = given;
  for (const int64_t stages :
       sizes_within(hardware_.ranks, given.pipeline, config_.model.num_layers)) {
    const int64_t stage_ranks = hardware_.ranks / stages;
    knobs.pipeline = stages;
    for (const int64_t group : sizes_within(stage_ranks, given.expert, config_.moe.num_experts)) {
      knobs.expert = group;
      knobs.micro_batch_size = given.micro_batch_size;
      grid.push_back(knobs);
      for (int64_t size = 1; size <= freedom.largest_micro_batch &&
                             (size == 1 || size * stage_ranks <= config_.step_sequences());
           size *= 2) {
        knobs.micro_batch_size = size;
        if (size != given.micro_batch_size) grid.push_back(knobs);
      }
    }
  }
  grid = with_context_groups(grid, config_, hardware_.ranks);
  try_both(grid, &Knobs::recompute, [&](const Knobs&) { return freedom.recompute; });
  try_both(grid, &Knobs::shard_weights, [&](const Knobs& other) {
    return freedom.shard_weights && other.pipeline < hardware_.ranks;
  });
  // Overlap takes memory only with these two.
  try_both(grid, &Knobs::overlap, [&](const Knobs& other) {
    return freedom.overlap && (other.expert > 1 || other.shard_weights);
  });
  return grid;
}

std::vector<Candidate> LayoutSearch::fitting(const Freedom& freedom) const {
  std::vector<Candidate> found;
  for (const Knobs& knobs : grid(freedom)) {
    if (const Candidate candidate = examine(knobs); candidate.fits()) found.push_back(candidate);
  }
  std::ranges::stable_sort(found, {}, [](const Candidate& one) {
    return std::tuple(one.time.total, one.memory.peak());
  });
  return found;
}

int64_t LayoutSearch::best_micro_batch(Knobs knobs) const {
  const int64_t batch = config_.step_sequences();
  const int64_t ranks = hardware_.ranks / knobs.pipeline / knobs.context;
  const int64_t most = most_assignments / (config_.model.context_length * config_.moe.top_k);
  const int64_t share = ceil_div(batch, ranks);
  int64_t best = 1;
  double least_seconds = INFINITY;
  // For each number of rounds, the smallest size that needs no more.
  for (int64_t size = share; size > 0;
       size = size == 1 ? 0 : ceil_div(share, ceil_div(share, size - 1))) {
    if (size > most || ceil_div(batch, size) < std::min(batch, ranks)) continue;
    knobs.micro_batch_size = size;
    const Candidate candidate = examine(knobs);
    const bool has_room =
        hardware_.bytes_per_rank == 0 ||
        candidate.memory.peak() - candidate.memory.copies <= hardware_.bytes_per_rank / 10 * 9;
    if (!has_room || candidate.time.total >= least_seconds) continue;
    best = size;
    least_seconds = candidate.time.total;
  }
  return best;
}

bool LayoutSearch::has_any(const Freedom& freedom) const {
  return std::ranges::any_of(grid(freedom), [&](const Knobs& knobs) {
    // A smaller micro-batch never takes more memory.
    if (freedom.largest_micro_batch > 0 && knobs.micro_batch_size > 1) return false;
    const auto [config, shape] = set_to(knobs);
    return estimate_memory(config, shape, workload_).peak() <= shape.bytes_per_rank;
  });
}

bool fills_gpu(const Config& config, const JobShape& shape) {
  return config.train.is_micro_batch_open && shape.on_gpu && !config.parallel.reproducible;
}

LayoutChoice choose_layout(Config config, const std::vector<int>& hosts, JobShape& shape) {
  if (fills_gpu(config, shape)) config.train.micro_batch_size = 1;  // until the layout is known
  const ParallelConfig& asked = config.parallel;
  const LayoutSearch search(config, shape, nominal_rates(shape.on_gpu));
  Knobs knobs = Knobs::of(config);
  knobs.pipeline = std::max<int64_t>(1, knobs.pipeline);
  knobs.context = std::max<int64_t>(1, knobs.context);
  const GroupChoice group = choose_expert_group(
      asked.expert, hosts, config.moe.num_experts, static_cast<int>(knobs.pipeline), [&](int size) {
        knobs.expert = size;
        return search.examine(knobs).memory.state() <= shape.bytes_per_rank / 4 * 3;
      });
  knobs.expert = group.size;
  const Candidate usual = search.examine(knobs);
  const std::vector<Candidate> others =
      usual.fits() ? std::vector<Candidate>() : search.fitting({});
  const Candidate& chosen = others.empty() ? usual : others[0];
  shape = chosen.shape;
  LayoutChoice choice{config.train.micro_batch_size};
  if (!others.empty()) {
    std::string keys;
    int64_t count = 0;
    for (const auto& [key, value] : {std::pair{"parallel.expert", asked.expert},
                                     {"parallel.pipeline", asked.pipeline},
                                     {"parallel.context", asked.context}}) {
      if (value == 0) keys += concat(count++ > 0 ? " and " : "", key);
    }
    choice.reasons.push_back(
        concat(keys, count > 1 ? " are" : " is",
               " auto: this is the fastest layout that fits, by the estimates of `plan`"));
  } else if (!group.reason.empty()) {
    choice.reasons.push_back(concat("parallel.expert is auto: ", group.size, " is ", group.reason));
  }
  if (fills_gpu(config, shape)) {
    choice.micro_batch_size = search.best_micro_batch(chosen.knobs);
    choice.reasons.push_back(concat(
        "train.micro_batch_size is auto: ", choice.micro_batch_size, " is the fastest that fits",
        config.moe.balance_loss != BalanceLoss::none || config.moe.capacity_factor > 0
            ? ". Experts are balanced within a micro-batch, so set it to repeat this run elsewhere"
            : ""));
  }
  return choice;
}

}  // namespace conclave
