#include "launch/plan/machine.h"

#include <ATen/ops/ones.h>

#include "core/util/stopwatch.h"
#include "parallel/topology/host.h"

namespace conclave {
namespace {

// The vendor's peak rates per second, for the SXM models where there are several. FLOPs are for
// dense matrix products with fp32 sums, and a link, NVLink or else PCIe, is counted one way.
struct Gpu {
  std::string_view name;
  double bf16_flops;
  double fp32_flops;
  double memory_bytes;
  double link_bytes;
  double gibibytes;  // the memory that CUDA reports, rounded down
};

constexpr std::array gpus{Gpu{"rtx3090", 71e12, 35.6e12, 0.936e12, 32e9, 23.5},
                          Gpu{"rtx4080", 97e12, 48.7e12, 0.717e12, 32e9, 15.5},
                          Gpu{"rtx4090", 165e12, 82.6e12, 1.008e12, 32e9, 23.5},
                          Gpu{"rtx5090", 209e12, 104.8e12, 1.792e12, 64e9, 31},
                          Gpu{"a10", 125e12, 31.2e12, 0.6e12, 32e9, 22},
                          Gpu{"l4", 121e12, 30.3e12, 0.3e12, 32e9, 22},
                          Gpu{"a6000", 155e12, 38.7e12, 0.768e12, 32e9, 47},
                          Gpu{"rtx6000ada", 364e12, 91.1e12, 0.96e12, 32e9, 47},
                          Gpu{"l40s", 362e12, 91.6e12, 0.864e12, 32e9, 44},
                          Gpu{"rtxpro6000", 504e12, 125e12, 1.792e12, 64e9, 94},
                          Gpu{"a100", 312e12, 19.5e12, 2.0e12, 300e9, 79},
                          Gpu{"h100", 989e12, 67e12, 3.35e12, 450e9, 79},
                          Gpu{"h200", 989e12, 67e12, 4.8e12, 450e9, 139},
                          Gpu{"b200", 2250e12, 75e12, 7.7e12, 900e9, 178}};

struct Network {
  std::string_view name;
  double gigabits;  // per second, for each rank
  double latency_seconds;
};

constexpr std::array networks{Network{"ib-100", 100, 3e-5},      Network{"ib-200", 200, 3e-5},
                              Network{"ib-400", 400, 3e-5},      Network{"ethernet-1", 1, 2e-4},
                              Network{"ethernet-10", 10, 1e-4},  Network{"ethernet-25", 25, 1e-4},
                              Network{"ethernet-100", 100, 1e-4}};

// The fractions of the peak rates that a training step reaches. They are assumed, not measured.
constexpr double product_share = 0.45;
constexpr double bandwidth_share = 0.7;
constexpr double bytes_per_activation = 80;

const auto& find_named(const auto& all, const std::string& name, const char* option) {
  std::string names;
  for (const auto& entry : all) {
    if (entry.name == lower_case(name)) return entry;
    names += concat(names.empty() ? "" : ", ", entry.name);
  }
  reject(option, " must be one of ", names, ", but it is \"", name, "\"");
}

// Whether some consecutive words of a device's description, such as "RTX 4090", spell the name.
bool is_named_in(std::string description, std::string_view name) {
  std::ranges::replace(description, '-', ' ');
  std::istringstream stream(lower_case(description));
  std::vector<std::string> runs;
  for (std::string word; stream >> word;) {
    std::erase_if(word, [](unsigned char c) { return std::isalnum(c) == 0; });
    runs.emplace_back();
    for (std::string& run : runs) run += word;
    if (std::ranges::count(runs, name) > 0) return true;
  }
  return false;
}

Machine of_gpu(const Gpu& gpu, Precision precision) {
  const bool bf16 = precision != Precision::fp32;
  const double flops = product_share * (bf16 ? gpu.bf16_flops : gpu.fp32_flops);
  const double memory = bandwidth_share * gpu.memory_bytes;
  return {.has_gpus = true,
          .bf16 = bf16,
          .device_bytes = std::llround(gpu.gibibytes * 0x1p30),
          .ranks_per_host = 8,
          .peak_flops = bf16 ? gpu.bf16_flops : gpu.fp32_flops,
          .compute = ComputeRates{flops, flops, flops, product_share * gpu.fp32_flops,
                                  memory / bytes_per_activation, memory},
          .within_host = LinkRate{bandwidth_share * gpu.link_bytes, 2e-5},
          .sources = {concat("an assumed share of the ", gpu.name, "'s peak rates")}};
}

// A configuration for GPUs can be planned on a host that has none.
Machine of_this_host(const Config& config, const MachineOptions& options) {
  const bool wants_gpus = config.parallel.device == DeviceChoice::cuda || options.gpu_gibibytes;
  if (wants_gpus && gpu_count() == 0) {
    return {
        .has_gpus = true, .bf16 = config.train.precision != Precision::fp32, .ranks_per_host = 8};
  }
  const auto device = open_device(config.parallel.device, {});
  const bool has_gpus = !device->location().is_cpu();
  return {.has_gpus = has_gpus,
          .bf16 = device->compute_type(config.train.precision) == at::kBFloat16,
          .device_bytes = device->memory_bytes(),
          .ranks_per_host = has_gpus ? gpu_count() : options.ranks};
}

void read_measurement(const std::string& file, Precision precision, Machine& machine) {
  with_json_file(file, [&](const nlohmann::json& result) {
    const auto positive = [&](const nlohmann::json& fields, const char* key) {
      const double value = fields.at(key);
      if (value <= 0) reject(file, ": ", key, " must be above 0");
      return value;
    };
    if (result.contains("latency_seconds")) {
      (result.at("hosts") > 1 ? machine.between_hosts : machine.within_host) =
          LinkRate{positive(result, "bytes_per_second"), positive(result, "latency_seconds")};
      return;
    }
    if (!result.contains("rates")) {
      reject(file, ": expected the output of `bench step --json` or `bench all-to-all --json`");
    }
    machine.bf16 = result.at("precision") == "bf16";
    if (precision != Precision::automatic && machine.bf16 != (precision == Precision::bf16)) {
      reject(file, " was measured in ", result["precision"].get<std::string>(),
             ", which is not train.precision");
    }
    machine.has_gpus = !result.at("device").get<std::string>().starts_with("cpu");
    machine.device_bytes = whole_number(result.at("device_bytes"));
    if (machine.has_gpus && result.at("ranks_per_host") > 1)
      machine.ranks_per_host = whole_number(result["ranks_per_host"]);
    machine.compute = ComputeRates{};
    for (const auto& [name, rate] : rate_names)
      (*machine.compute).*rate = positive(result["rates"], name);
  });
  machine.sources.push_back("the rates in " + file);
}

}  // namespace

JobShape Machine::shape(int64_t ranks) const {
  return {.ranks = ranks,
          .ranks_per_host = std::min(ranks, ranks_per_host),
          .bf16 = bf16,
          .on_gpu = has_gpus,
          .bytes_per_rank = device_bytes / (has_gpus ? 1 : ranks_per_host)};
}

std::string Machine::missing_rates(int64_t ranks) const {
  if (!compute) return "--gpu NAME, or --rates with the output of `bench step --json`";
  if (ranks > 1 && !within_host)
    return "--rates with the output of `bench all-to-all --json` on one host";
  if (ranks > ranks_per_host && !between_hosts) {
    return "--link NAME, or --rates with the output of `bench all-to-all --json` across hosts";
  }
  return "";
}

Rates Machine::rates() const {
  const Rates nominal = nominal_rates(has_gpus);
  return {compute.value_or(nominal.compute), within_host.value_or(nominal.within_host),
          between_hosts.value_or(nominal.between_hosts)};
}

Machine describe_machine(const MachineOptions& options, const Config& config) {
  Machine machine = options.gpu.empty()
                        ? of_this_host(config, options)
                        : of_gpu(find_named(gpus, options.gpu, "--gpu"), config.train.precision);
  const auto connect_by = [&](const std::string& name) {
    const Network& network = find_named(networks, name, "--link");
    machine.between_hosts =
        LinkRate{bandwidth_share * network.gigabits * 1e9 / 8, network.latency_seconds};
    machine.sources.push_back(concat("an assumed share of ", network.name));
  };
  if (!options.link.empty()) connect_by(options.link);
  for (const std::string& file : options.rates)
    read_measurement(file, config.train.precision, machine);
  if (options.gpu_gibibytes) {
    if (!machine.has_gpus)
      reject("--gpu-memory is for GPUs, but these settings and rates are a CPU's");
    machine.device_bytes = std::llround(*options.gpu_gibibytes * 0x1p30);
  }
  machine.ranks_per_host = options.ranks_per_host.value_or(machine.ranks_per_host);
  if (!machine.has_gpus) machine.ranks_per_host = std::min(options.ranks, machine.ranks_per_host);
  if (!options.gpu.empty() && !machine.between_hosts && options.ranks > machine.ranks_per_host) {
    connect_by("ib-400");
    machine.sources.back() += ", since there is no --link";
  }
  if (machine.ranks_per_host == 1 && !machine.within_host)
    machine.within_host = machine.between_hosts;
  return machine;
}

double peak_flops(const Device& device, at::ScalarType type) {
  if (!device.location().is_cpu()) {
    const auto* gpu = std::ranges::find_if(
        gpus, [&](const Gpu& one) { return is_named_in(device.description(), one.name); });
    return gpu == gpus.end() ? 0 : type == at::kFloat ? gpu->fp32_flops : gpu->bf16_flops;
  }
  // Each thread times a product of its own, so that one which starts late slows no other.
  constexpr int64_t side = 256;
  const Tensor x = at::ones({2 * side, side}, type);
  const Tensor weight = at::ones({side, side}, type);
  const std::shared_ptr<const LinearKernel> linear = device.tuned_kernels({}).linear;
  double total = 0;
#pragma omp parallel reduction(+ : total)
  {
    double least = INFINITY;
    for (const Stopwatch all; std::isinf(least) || all.seconds() < 0.01;) {
      const Stopwatch watch;
      std::ignore = linear->forward(x, {weight}, {});
      least = std::min(least, watch.seconds());
    }
    total += 2.0 * static_cast<double>(x.size(0) * weight.numel()) / least;
  }
  return total;
}

Json describe_rates(const ComputeRates& rates) {
  Json fields;
  for (const auto& [name, rate] : rate_names) fields[name] = rates.*rate;
  return fields;
}

}  // namespace conclave
