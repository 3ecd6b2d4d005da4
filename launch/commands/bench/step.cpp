// Whole steps, and the rate of matrix products that they are measured against.

#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include <iomanip>

#include "core/util/json.h"
#include "core/util/stopwatch.h"
#include "launch/commands/commands.h"
#include "launch/config/resolve.h"
#include "launch/metrics/phase_times.h"
#include "launch/plan/machine.h"
#include "launch/run/run_setup.h"
#include "launch/trial/kernel_choice.h"
#include "parallel/train/trainer.h"

namespace conclave {
namespace {

constexpr int warmup_steps = 3;

double sum_over_ranks(const Job& job, double value) {
  const Tensor sum = at::empty({}, at::kDouble).fill_(value);
  job.world()->all_reduce(sum)->wait();
  return sum.item<double>();
}

// GFLOP/s of all ranks at once.
struct Ceiling {
  double conclave;
  double libtorch;

  [[nodiscard]] double best() const { return std::max(conclave, libtorch); }
};

// A square matrix to time. On a GPU its side doubles up to 8,192, unless the product is already
// slow, as a simulated one is.
Tensor large_square(const Device& device, at::ScalarType type) {
  const auto options = at::device(device.location()).dtype(type);
  if (device.location().is_cpu()) return at::empty({1536, 1536}, options).normal_();
  for (int64_t side = 512;; side *= 2) {
    Tensor square = at::empty({side, side}, options).normal_();
    double seconds = 0;
    for (int run = 0; run < 2; ++run) {  // the first may load a kernel
      const Stopwatch stopwatch;
      at::mm(square, square);
      device.synchronize();
      seconds = stopwatch.seconds();
    }
    if (side == 8192 || seconds > 0.02) return square;
  }
}

// Times a large square product for half a second with our kernel and with LibTorch's, and takes
// the fastest run of each.
Ceiling measure_ceiling(const Job& job, const Device& device, at::ScalarType type) {
  const Tensor square = large_square(device, type);
  const auto rate = [&](const std::function<Tensor()>& multiply) {
    sum_over_ranks(job, 0);  // so that all start together
    double fastest = INFINITY;
    for (const Stopwatch all; all.seconds() < 0.5;) {
      const Stopwatch one;
      multiply();
      device.synchronize();
      fastest = std::min(fastest, one.seconds());
    }
    return sum_over_ranks(job, 2e-9 * std::pow(square.size(0), 3) / fastest);
  };
  const Kernels kernels = device.tuned_kernels({});
  return {rate([&] { return kernels.linear->forward(square, {square}, {}); }),
          rate([&] { return at::mm(square, square.t()); })};
}

class RandomTokens final : public BatchSource {
 public:
  explicit RandomTokens(const ModelConfig& model) : model_(model) {}

  void read(int64_t first, int64_t count, int32_t* inputs, int32_t* targets) const override {
    const int64_t length = model_.context_length;
    for (int64_t i = 0; i < count * length; ++i) {
      const int64_t position = (first + i / length) * (length + 1) + i % length;
      inputs[i] = static_cast<int32_t>(random_bits(1, position) % model_.vocab_size);
      targets[i] = static_cast<int32_t>(random_bits(1, position + 1) % model_.vocab_size);
    }
  }

  [[nodiscard]] bool is_ragged() const override { return false; }
  [[nodiscard]] Documents read_documents(int64_t /*first*/, int64_t /*count*/) const override {
    fail("random tokens have no documents");
  }
  [[nodiscard]] TokenCounts count_tokens(int64_t /*first*/, int64_t count) const override {
    return {count * model_.context_length, count * model_.context_length};
  }

 private:
  ModelConfig model_;
};

Json time_steps(const Job& job, const Config& config, const Hardware& hardware, int64_t steps) {
  const Device& device = *hardware.device;
  const RandomTokens data(config.model);
  Trainer trainer(config, hardware.runtime(config), data);
  trainer.start_from(initial_weights(config));
  const auto seconds_per_step = [&](int64_t count) {
    const Stopwatch stopwatch;
    for (int64_t i = 0; i < count; ++i) trainer.step();
    device.synchronize();
    return stopwatch.seconds() / static_cast<double>(count);
  };
  seconds_per_step(warmup_steps);
  const double seconds = seconds_per_step(steps);
  const double peak = sum_over_ranks(job, static_cast<double>(device.peak_bytes()));

  // Phases are timed in further steps, since that makes the host wait for the device.
  const int64_t traced = std::min<int64_t>(steps, 5);
  const Timeline timeline([&] { device.synchronize(); });
  seconds_per_step(traced);
  const PhaseSeconds phases = mean_phase_seconds(job, timeline, traced);
  const auto tokens = static_cast<double>(config.train.batch_size * config.model.context_length);
  return {{"tokens_per_second", tokens / seconds},
          {"step_seconds", seconds},
          {"peak_bytes", std::llround(peak)},
          {"phase_seconds", describe_phases(phases)},
          {"rates", describe_rates(find_rates(config, hardware.shape, phases))}};
}

std::string describe(const Json& result) {
  std::string text = concat(
      with_commas(std::llround(result["tokens_per_second"].get<double>())), " tokens/s, ",
      fixed(result["step_seconds"], 3), " s per step, in ", result["precision"].get<std::string>(),
      " on ", plural(result["ranks"], "rank"), "\n", fixed(result["gflops"], 1), " GFLOP/s, ",
      fixed(100 * result["share_of_ceiling"].get<double>(), 0), "% of the ceiling\npeak memory ",
      with_commas(result["peak_bytes"].get<int64_t>() >> 20), " MiB over all ranks\n");
  for (const auto& [phase, seconds] : result["phase_seconds"].items()) {
    text += concat("  ", std::left, std::setw(14), phase, std::right, std::setw(9),
                   fixed(1e3 * seconds.get<double>(), 1), " ms\n");
  }
  return text;
}

}  // namespace

void bench_matmul(Job& job, const std::string& device, bool json) {
  Config config;
  job.run_on_all_ranks(
      [&] { config = resolve({{"parallel.device", {{device}, false, "--device"}}}); });
  const Hardware hardware = job.connect(config);
  Json result = {{"device", hardware.device->description()}, {"ranks", job.world()->size()}};
  for (const auto& [name, type] : {std::pair{"fp32", at::kFloat}, {"bf16", at::kBFloat16}}) {
    const Ceiling ceiling = measure_ceiling(job, *hardware.device, type);
    result[name] = {{"gflops", ceiling.best()},
                    {"conclave_gflops", ceiling.conclave},
                    {"libtorch_gflops", ceiling.libtorch}};
    if (json) continue;
    job.print(concat(name, ": ", fixed(ceiling.best(), 1), " GFLOP/s (Conclave ",
                     fixed(ceiling.conclave, 1), ", LibTorch ", fixed(ceiling.libtorch, 1), ")\n"));
  }
  if (json) job.print(to_line(result) + "\n");
}

void bench_step(Job& job, const BenchStepOptions& options) {
  Settings settings;
  job.run_on_all_ranks([&] { settings = read_settings(options.config, options.overrides); });
  Config config = resolve_run_config(job, settings);
  if (config.data.row_use != RowUse::conversations || config.trains_by(ObjectiveChoice::distill)) {
    throw AgreedError(
        "bench step trains on random tokens, which this train.objective cannot. A "
        "run's own metrics have step_seconds");
  }
  config.train.cuda_graph = false;  // a replayed graph has no phases
  Hardware hardware = job.connect(config);
  hardware.settle(config);
  choose_gpu_kernels(job, config, hardware);
  Json result = time_steps(job, config, hardware, options.steps);

  const Device& device = *hardware.device;
  const double ceiling = measure_ceiling(job, device, hardware.compute_type()).best();
  const double gflops = 1e-9 * result["tokens_per_second"].get<double>() *
                        static_cast<double>(ModelSpec(config).flops_per_token().total());
  result.update({{"gflops", gflops},
                 {"ceiling_gflops", ceiling},
                 {"share_of_ceiling", gflops / ceiling},
                 {"precision", hardware.precision == Precision::bf16 ? "bf16" : "fp32"},
                 {"device", device.description()},
                 {"device_bytes", device.memory_bytes()},
                 {"ranks", job.world()->size()},
                 {"ranks_per_host", job.host().local_ranks}});
  job.print(options.json ? to_line(result) + "\n" : describe(result));
}

}  // namespace conclave
