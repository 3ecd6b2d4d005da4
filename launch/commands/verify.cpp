// Rank 0 takes each step once more, alone. It starts each from the job's checkpoint, so rounding
// does not build up from step to step.

#include <c10/core/DeviceGuard.h>

#include <iomanip>
#include <random>

#include "launch/commands/commands.h"
#include "launch/job/log.h"
#include "launch/metrics/reporter.h"
#include "launch/run/guide_models.h"
#include "launch/run/rollout_maker.h"
#include "launch/trial/kernel_choice.h"
#include "parallel/generate/probe.h"
#include "parallel/state/checkpoint_writer.h"
#include "parallel/state/shard_comparison.h"

namespace conclave {
namespace {

// One comparison between the job and one rank alone. Differences are relative.
struct Check {
  int64_t step;
  std::string name;
  double difference;  // the largest
  double limit;
  std::string parameter;  // the first past the limit, or else the one that differs most

  [[nodiscard]] bool passed() const { return difference <= limit; }
};

// Rounding can flip a token's choice of expert, which changes gradients by far more than itself.
double gradient_limit(const Config& config, bool routed_alike) {
  if (config.parallel.reproducible) return 0;
  if (config.train.precision == Precision::bf16) return 0.25;
  return routed_alike ? 1e-4 : 0.1;
}

// The job's trainer and, on the leader, a reference trainer of one rank.
class Comparison {
 public:
  Comparison(const Job& job, const RunSetup& setup, const Hardware& hardware, int64_t steps)
      : job_(job),
        config_(setup.config),
        device_(*hardware.device),
        data_(setup.training),
        guides_(job, setup),
        trainer_(config_, hardware.runtime(config_), setup.training),
        checkpoints_(config_.output, {.keep = 1}, setup.manifest(), job.world(),
                     [](const SaveReport&) {}) {
    log_summary(config_, job, hardware, trainer_.model(), setup.training,
                setup.validation.tokens());
    if (config_.is_on_policy()) rollout_maker_.emplace(job, setup);
    trainer_.follow(guides_.load(trainer_.model().runtime(), hardware.shape, job.host().numbers));
    guides_.fill_table(trainer_, std::min(steps, config_.train.steps));
    trainer_.start_from(*setup.start.weights(config_));
    checkpoints_.prepare(trainer_, /*uses_copy=*/config_.checkpoint.every > 0);
    on_leader([&] {
      const Runtime runtime(config_, device_, alone_, hardware.compute_type(), hardware.gpu);
      reference_.emplace(config_, runtime, setup.training);
      reference_->follow(guides_.load(runtime, {}, {}));
      reference_->start_from(*setup.start.weights(config_));
    });
  }

  // Halves the gradient of the parameter `distorted`, if there is one.
  std::vector<Check> take_step(const std::string& distorted) {
    const std::optional<Rollouts> made =
        rollout_maker_ ? rollout_maker_->make(trainer_) : std::nullopt;
    const Rollouts* rollouts = made ? &*made : nullptr;
    trainer_.compute_gradients(rollouts);
    halve_gradient(distorted);
    const StepMetrics ours = trainer_.metrics();
    StepMetrics theirs = ours;
    on_leader([&] {
      reference_->compute_gradients(rollouts);
      theirs = reference_->metrics();
    });
    const double limit = gradient_limit(
        config_, !on_any_rank(*job_.world(), ours.expert_tokens != theirs.expert_tokens));
    std::vector checks{compare("loss", ours.loss, theirs.loss, limit / 25),
                       compare("gradients", Compared::gradients, limit),
                       compare("gradient norm", ours.grad_norm, theirs.grad_norm, limit / 5)};

    trainer_.apply_gradients();
    if (config_.parallel.rebalance_every > 0) trainer_.rebalance();
    checkpoints_.save(trainer_);
    checkpoints_.finish();
    on_leader([&] { reference_->apply_gradients(); });
    if (config_.parallel.reproducible)
      checks.push_back(compare("update", Compared::stored_state, 0));
    on_leader([&] {
      const Path saved = checkpoint_folder(config_.output, trainer_.progress().step);
      reference_->resume_from(*open_checked(*single_rank(), saved, Needed::everything));
    });
    checks.push_back(compare("save and load", Compared::stored_state, 0));
    return checks;
  }

  // The generator's log-probabilities against the trainer's, and in reproducible mode its samples
  // against those that one rank makes one at a time.
  std::vector<Check> generate() {
    const int64_t step = trainer_.progress().step;
    const GenerationProbe probe(config_, data_);
    trainer_.gather_weights();
    const std::vector<Sample> ours =
        probe.generate(trainer_.model(), config_.train.generation_batch);
    const bool is_exact = config_.parallel.reproducible && device_.location().is_cpu();
    const double limit = is_exact ? 0 : config_.train.precision == Precision::bf16 ? 0.1 : 1e-3;
    std::vector checks{
        Check{step, "log-probs", probe.gap_to_training(trainer_.model(), ours), limit}};
    if (!config_.parallel.reproducible) return checks;
    bool differs = false;
    on_leader([&] {
      reference_->gather_weights();
      differs = probe.generate(reference_->model(), 1) != ours;
    });
    checks.push_back({step, "samples", on_any_rank(*job_.world(), differs) ? 1.0 : 0.0, 0});
    return checks;
  }

 private:
  // `action` runs on another thread, and so on another stream of a GPU.
  void on_leader(const std::function<void()>& action) const {
    device_.synchronize();
    job_.run_with_heartbeat([&] {
      if (!job_.is_leader()) return;
      const c10::DeviceGuard guard(device_.location());
      action();
      device_.synchronize();
    });
  }

  void halve_gradient(const std::string& name) const {
    for (const Shard& shard : trainer_.store().shards()) {
      for (const Segment& segment : shard.segments) {
        if (segment.name == name) shard.grad.narrow(0, segment.offset, segment.size).div_(2);
      }
    }
  }

  [[nodiscard]] Check compare(const char* name, double ours, double theirs, double limit) const {
    const double difference = std::abs(ours - theirs) / std::max(std::abs(theirs), 1e-6);
    const std::string leaders = broadcast_text(*job_.world(), concat(std::hexfloat, difference));
    return {trainer_.progress().step, name, std::stod(leaders), limit};
  }

  [[nodiscard]] Check compare(const char* name, Compared compared, double limit) const {
    const Catalogue& catalogue = trainer_.model().spec().parameters;
    const std::vector<double> differences =
        compare_shards(*job_.world(), catalogue, compared, trainer_.store(),
                       reference_ ? &reference_->store() : nullptr);
    Check check{trainer_.progress().step, name, 0, limit};
    for (size_t i = 0; i < differences.size() && !std::isnan(check.difference); ++i) {
      if (differences[i] <= check.difference) continue;
      if (check.passed()) check.parameter = catalogue[i].name;
      check.difference = differences[i];
    }
    return check;
  }

  const Job& job_;
  const Config& config_;
  const Device& device_;
  const Sequences& data_;
  Mesh alone_{single_rank(), 1};
  GuideModels guides_;
  std::optional<RolloutMaker> rollout_maker_;
  Trainer trainer_;
  CheckpointWriter checkpoints_;
  std::optional<Trainer> reference_;
};

void cut_depth(const Job& job, const Hardware& hardware, std::optional<int64_t> most,
               Config& config) {
  const Device& device = *hardware.device;
  const auto fits = [&] {
    const int64_t alone =
        estimate_memory(config, {.bf16 = hardware.shape.bf16, .on_gpu = hardware.shape.on_gpu})
            .state();
    return fits_in_memory(*job.world(), job.host(), device,
                          estimate_memory(config, hardware.shape).state(),
                          job.is_leader() ? alone : 0);
  };
  int64_t& layers = config.model.num_layers;
  const int64_t least = std::max(ModelSpec(config).moe_layers[0] + 1, hardware.shape.stages);
  const int64_t full = std::exchange(layers, std::clamp(most.value_or(layers), least, layers));
  while (layers > least && !fits()) --layers;
  for (const auto& [key, listed] : ModelConfig::layer_lists(config.model)) {
    std::erase_if(*listed, [&](int64_t layer) { return layer >= layers; });
  }
  if (config.model.full_attention_layers.empty()) config.model.full = {};
  if (layers < full) log::info(concat("keeping ", layers, " of the model's ", full, " layers"));
}

void print_checks(const Job& job, const std::vector<Check>& checks, int64_t layers, bool json) {
  Json list = Json::array();
  std::string table = "step  check          difference  limit     result  parameter\n";
  for (const Check& check : checks) {
    list.push_back({{"step", check.step},
                    {"check", check.name},
                    {"difference", check.difference},
                    {"limit", check.limit},
                    {"passed", check.passed()},
                    {"parameter", check.parameter.empty() ? Json() : Json(check.parameter)}});
    table += concat(std::left, std::setprecision(2), std::setw(6), check.step, std::setw(15),
                    check.name, std::setw(12), check.difference, std::setw(10), check.limit,
                    std::setw(check.parameter.empty() ? 0 : 8), check.passed() ? "ok" : "FAILED",
                    check.parameter, "\n");
  }
  const bool passed = std::ranges::all_of(checks, &Check::passed);
  job.print(json ? to_line({{"passed", passed}, {"layers", layers}, {"checks", list}}) + "\n"
                 : table);
}

// Names a parameter, if any check that failed has one.
void raise_first_failure(std::vector<Check> checks) {
  std::erase_if(checks, std::mem_fn(&Check::passed));
  if (checks.empty()) return;
  const Check& first = *std::ranges::min_element(
      checks, {}, [](const Check& check) { return check.parameter.empty(); });
  throw AgreedFailure(concat("at step ", first.step, " this layout differs from one rank in its ",
                             first.name, first.parameter.empty() ? "" : ", first in ",
                             first.parameter));
}

}  // namespace

void verify(Job& job, const VerifyOptions& options) {
  job.expect_same(
      {{"--steps", concat(options.steps)}, {"--layers", concat(options.layers.value_or(0))}});
  const std::string suffix =
      broadcast_text(*job.world(), concat(".verify-", std::random_device()()));
  RunSetup setup = set_up_run(job, options.config, options.overrides, suffix);
  Config& config = setup.config;
  Hardware hardware = job.connect(setup.as_filled());
  hardware.settle(config);
  config.train.cuda_graph = false;  // a replayed step cannot stop at its gradients
  cut_depth(job, hardware, options.layers, config);
  check_fits(config, job, hardware);
  if (!options.distort.empty() && !setup.manifest().shapes.contains(options.distort)) {
    throw AgreedError(concat(
        "--distort: the model has no parameter \"", options.distort, "\"; one that it has is ",
        config.lora.is_on()
            ? setup.manifest().shapes.begin()->first
            : concat(BlockNames(ModelSpec(config).moe_layers[0]).feed_forward, "experts.up")));
  }
  if (job.world()->size() == 1)
    log::warn("this job has one rank; run it under mpirun to compare layouts");

  job.run_on_all_ranks([&] {
    if (job.is_leader()) setup.folder = std::make_unique<RunFolder>(config.output);
  });
  std::optional<TempPaths> removal;
  setup.folder.reset();
  if (job.is_leader()) removal.emplace(std::vector<Path>{config.output});
  check_shared(job, config.output);

  choose_gpu_kernels(job, config, hardware);
  Comparison comparison(job, setup, hardware, options.steps);
  std::vector<Check> checks;
  for (int64_t step = 1; step <= std::min(options.steps, config.train.steps) &&
                         std::ranges::all_of(checks, &Check::passed);
       ++step) {
    job.note_step(step);
    std::ranges::move(comparison.take_step(options.distort), std::back_inserter(checks));
  }
  if (std::ranges::all_of(checks, &Check::passed))
    std::ranges::move(comparison.generate(), std::back_inserter(checks));
  print_checks(job, checks, config.model.num_layers, options.json);
  raise_first_failure(checks);
}

}  // namespace conclave
