#include <algorithm>

#include "core/util/json.h"
#include "core/util/stopwatch.h"
#include "launch/commands/commands.h"
#include "launch/config/resolve.h"
#include "launch/job/job.h"
#include "launch/trial/kernel_choice.h"
#include "parallel/train/sharded_moe.h"

namespace conclave {
namespace {

// Tokens, width, expert width, experts, k.
using Shape = std::array<int64_t, 5>;

std::vector<Shape> default_shapes(const Device& device) {
  if (device.location().is_cpu()) return {{2048, 256, 128, 64, 8}, {2048, 256, 512, 8, 2}};
  return {{24576, 1536, 256, 128, 8}, {24576, 1536, 1024, 32, 2}, {32768, 4096, 2048, 64, 4}};
}

Config configure(const BenchMoeOptions& options, const Shape& shape) {
  Settings settings{{"parallel.device", {{options.device}, false, "--device"}},
                    {"train.precision", {{options.precision}, false, "--precision"}},
                    {"train.gpu_kernels", {{options.gpu_kernels}, false, "--gpu-kernels"}}};
  for (const char* fixed :
       {"model.num_layers=1", "model.num_heads=1", "model.head_dim=1", "train.micro_batch_size=1",
        "moe.activation=swiglu", "moe.use_noisy_top_k=false"}) {
    apply_override(settings, fixed);
  }
  const std::array keys{"model.context_length", "model.emb_dim", "moe.expert_dim",
                        "moe.num_experts", "moe.top_k"};
  for (size_t i = 0; i < keys.size(); ++i) {
    settings[keys[i]] = {{std::to_string(shape[i])}, false, "--shape"};
  }
  return resolve(settings);
}

// Checks the timed layer against the reference experts. It uses the last tokens, whose offsets are
// the first to overflow.
void check_values(const MoeLayer& timed, const MoeLayer& reference, const Tensor& x,
                  const Batch& batch) {
  MoeLayer::Saved whole;
  MoeLayer::Saved part;
  const auto last = [](const Tensor& rows) { return rows.slice(0, -64).contiguous(); };
  const Tensor actual = last(timed.forward(x, batch, whole)).to(at::kFloat);
  const Tensor expected = reference.forward(last(x), batch, part).to(at::kFloat);
  // A product of another size may round a router's score otherwise, and so flip a token's choice.
  const Tensor routed_alike = last(whole.routing.experts).eq(part.routing.experts).all(1, true);
  const auto error =
      actual.sub(expected).mul(routed_alike).abs().max().div(expected.abs().max()).item<double>();
  if (!(error < 0.05))
    fail("the layer's output is off by ", error, " of the reference's; run `conclave doctor`");
}

// The median of several timings. Each covers a few passes, so that the host can run ahead.
double seconds_per_pass(const Config& config, const Hardware& hardware) {
  constexpr int timings = 7;
  constexpr int passes = 3;
  const Device& device = *hardware.device;
  const ShardedMoe moe(config, hardware.runtime(config));
  const MoeLayer& layer = moe.layer();
  for (const Bucket& bucket : moe.parameters().buckets()) bucket.value.normal_(0, 0.02);

  const Batch batch{.router_loss_scale = 1};
  const Tensor x =
      allocate(moe.parameters().buckets()[0].value,
               {config.model.context_length, config.model.emb_dim}, hardware.compute_type())
          .normal_();
  std::vector<double> seconds;
  for (int timing = 0; timing <= timings; ++timing) {
    device.synchronize();
    const Stopwatch stopwatch;
    for (int i = 0; i < passes; ++i) {
      MoeLayer::Saved saved;
      std::ignore = layer.backward(layer.forward(x, batch, saved), batch, saved);
    }
    device.synchronize();
    if (timing > 0) seconds.push_back(stopwatch.seconds() / passes);
  }
  Kernels plain = moe.runtime().kernels;
  plain.experts = reference_kernels().experts;
  check_values(layer, moe.with_kernels(plain), x, batch);
  std::ranges::sort(seconds);
  return seconds[timings / 2];
}

}  // namespace

void bench_moe(Job& job, const BenchMoeOptions& options) {
  std::vector<Shape> shapes = options.shapes;
  job.run_on_all_ranks([&] {
    const DeviceChoice choice = configure(options, {1, 1, 1, 1, 1}).parallel.device;
    if (shapes.empty()) shapes = default_shapes(*open_device(choice, job.host()));
    for (const Shape& shape : shapes) configure(options, shape);
  });
  for (const Shape& shape : shapes) {
    const Config config = configure(options, shape);
    Hardware hardware = job.connect(config);
    choose_gpu_kernels(job, config, hardware, {.operations = {Fusable::experts}});
    const bool is_fused = hardware.gpu.fuses(Fusable::experts);
    const double seconds = seconds_per_pass(config, hardware);
    const auto [tokens, width, expert_width, experts, top_k] = shape;
    const double tflops = 18e-12 * static_cast<double>(tokens * top_k) *
                          static_cast<double>(width * expert_width) / seconds;
    const bool bf16 = hardware.precision == Precision::bf16;
    const Json result = {{"tokens", tokens},
                         {"width", width},
                         {"expert_width", expert_width},
                         {"experts", experts},
                         {"top_k", top_k},
                         {"precision", bf16 ? "bf16" : "fp32"},
                         {"device", hardware.device->description()},
                         {"cutlass", is_fused},
                         {"seconds", seconds},
                         {"tflops", tflops}};
    job.print(options.json
                  ? to_line(result) + "\n"
                  : concat(tokens, " tokens, width ", width, ", top ", top_k, " of ", experts,
                           " experts of width ", expert_width, ", ", bf16 ? "bf16" : "fp32",
                           is_fused ? ", CUTLASS: " : ": ", fixed(seconds * 1e3, 2), " ms, ",
                           fixed(tflops, 3), " TFLOP/s per rank\n"));
  }
}

}  // namespace conclave
