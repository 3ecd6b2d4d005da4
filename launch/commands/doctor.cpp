#include <torch/csrc/api/include/torch/version.h>

#include <iomanip>

#include "core/kernels/comparison.h"
#include "core/util/json.h"
#include "launch/commands/commands.h"
#include "launch/config/resolve.h"
#include "launch/job.h"
#include "parallel/backends/nccl.h"
#include "parallel/collective_check.h"

namespace conclave {
namespace {

// The shapes of a real model, then small ones with odd sizes and other options.
std::vector<Deviation> worst_deviations(const Device& device, at::ScalarType type) {
  const Kernels kernels = device.tuned_kernels();
  std::vector<Deviation> worst = compare_with_reference(kernels, device.location(), type, {});
  for (uint64_t seed = 1; seed <= 6; ++seed) {
    const auto found =
        compare_with_reference(kernels, device.location(), type, KernelCase::random(seed));
    for (size_t i = 0; i < worst.size(); ++i) {
      if (found[i].error / found[i].tolerance > worst[i].error / worst[i].tolerance)
        worst[i] = found[i];
    }
  }
  return worst;
}

Json check_kernels(const Device& device) {
  Json checks = Json::array();
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    for (const Deviation& deviation : worst_deviations(device, type)) {
      checks.push_back(
          {{"name", concat(deviation.operation, type == at::kFloat ? ", fp32" : ", bf16")},
           {"passed", deviation.passed()},
           {"detail", concat(std::setprecision(2), "off by ", deviation.error, ", limit ",
                             deviation.tolerance, " (", deviation.worst_output, ")")},
           {"advice",
            "Set train.kernels to reference, and report this output as a bug. If only "
            "some ranks fail, suspect their hardware."}});
    }
  }
  return checks;
}

Json library_versions() {
  return {{"libtorch", TORCH_VERSION},
          {"mpi", MpiSession::library_version()},
          {"cuda", cuda_version()},
          {"nccl", nccl_version()}};
}

Json examine_rank(const Job& job, const Hardware& hardware) {
  const Device& device = *hardware.device;
  Communicator& link = *hardware.mesh.world;
  Json checks = Json::array();
  // Collectives come first, while the ranks are still in step.
  for (const auto& [operation, passed] : check_collectives(link, device.location(), 100'003)) {
    checks.push_back(
        {{"name", operation},
         {"passed", passed},
         {"detail", concat(plural(link.size(), "rank"), ", back end ", link.backend())},
         {"advice", link.backend() == "nccl"
                        ? "Run again with NCCL_DEBUG=INFO, and with --backend mpi to "
                          "see whether the fault is NCCL's."
                        : "Check that every host runs the same build and the same MPI."}});
  }
  for (const Json& check : check_kernels(device)) checks.push_back(check);
  for (Json& check : checks) {
    if (check["passed"]) check.erase("advice");
  }
  return {{"rank", job.world()->rank()},    {"host", job.host().name},
          {"device", device.description()}, {"kernels", device.tuned_kernels().name},
          {"versions", library_versions()}, {"checks", checks}};
}

// Rank 0's checks in full, and only the failures of the others.
std::string describe(const Json& rank) {
  const auto text = [](const Json& value) { return value.get<std::string>(); };
  std::string lines = concat("rank ", rank["rank"], " on ", text(rank["host"]), ": ",
                             text(rank["device"]), "; ", text(rank["kernels"]), " kernels\n ");
  for (const auto& [name, version] : rank["versions"].items()) {
    lines += concat(" ", name, ": ", text(version), ";");
  }
  lines.back() = '\n';
  for (const Json& check : rank["checks"]) {
    if (check["passed"] && rank["rank"] != 0) continue;
    lines += concat(check["passed"] ? "  ok      " : "  FAILED  ", std::left, std::setw(26),
                    text(check["name"]), text(check["detail"]), "\n");
    if (!check["passed"]) lines += concat("          ", text(check["advice"]), "\n");
  }
  return lines;
}

}  // namespace

std::string describe_build() {
  std::string lines =
      concat("devices: cpu (", open_cpu()->tuned_kernels().name, ")",
             has_cuda() ? concat(", cuda (", plural(gpu_count(), "GPU"), " here)") : "");
  const Json versions = library_versions();
  for (const auto& [name, version] : versions.items())
    lines += concat("\n", name, ": ", version.get<std::string>());
  return lines;
}

bool doctor(Job& job, const LinkOptions& options) {
  Config config;
  job.together([&] {
    config = resolve({{"parallel.device", {{options.device}, false, "--device"}},
                      {"parallel.backend", {{options.backend}, false, "--backend"}}});
  });
  const Hardware hardware = job.connect(config);
  Json ranks = Json::array();
  std::string report;
  int64_t failures = 0;
  for (const std::string& line : gather_texts(*job.world(), to_line(examine_rank(job, hardware)))) {
    const Json& rank = ranks.emplace_back(Json::parse(line));
    report += describe(rank);
    for (const Json& check : rank["checks"]) failures += check["passed"] ? 0 : 1;
  }
  if (!hardware.link_remark.empty()) report += hardware.link_remark + "\n";
  report += failures == 0 ? "All checks passed." : plural(failures, "check") + " failed.";
  job.print((options.json ? to_line({{"passed", failures == 0}, {"ranks", ranks}}) : report) +
            "\n");
  return failures == 0;
}

}  // namespace conclave
