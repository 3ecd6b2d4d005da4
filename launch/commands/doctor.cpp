#include <torch/csrc/api/include/torch/version.h>

#include <filesystem>
#include <iomanip>

#include "core/kernels/cuda/libraries.h"
#include "core/kernels/support/comparison.h"
#include "core/kernels/support/fallback.h"
#include "core/util/json.h"
#include "launch/commands/commands.h"
#include "launch/config/resolve.h"
#include "launch/job/job.h"
#include "launch/trial/trial_process.h"
#include "parallel/backends/nccl.h"
#include "parallel/comm/collective_check.h"

namespace conclave {
namespace {

Json check(const std::string& name, bool passed, const std::string& detail, const char* advice) {
  Json result = {{"name", name}, {"passed", passed}, {"detail", detail}};
  if (!passed) result["advice"] = advice;
  return result;
}

// Each operation's worst deviation from the reference kernels. The cases are aligned shapes, a
// fine-tune's, small odd shapes with varied options, and on a GPU many tokens per expert.
std::vector<Deviation> worst_deviations(const Kernels& kernels, at::Device device,
                                        at::ScalarType type) {
  std::vector cases{KernelCase::fine_tuning()};
  for (uint64_t seed = 1; seed <= 6; ++seed) cases.push_back(KernelCase::random(seed));
  if (!device.is_cpu()) cases.push_back(KernelCase::crowded());
  std::vector<Deviation> worst = compare_with_reference(kernels, device, type, {});
  for (const KernelCase& sizes : cases) {
    const auto found = compare_with_reference(kernels, device, type, sizes);
    for (size_t i = 0; i < worst.size(); ++i) {
      if (found[i].error / found[i].tolerance > worst[i].error / worst[i].tolerance)
        worst[i] = found[i];
    }
  }
  return worst;
}

// Training falls back from a fast path that fails, but doctor reports that as a failed check.
void check_kernels(const Device& device, Json& rank) {
  Json& checks = rank["checks"];
  const FallbackListener logging =
      listen_for_fallbacks([&](FallbackCause cause, const std::string& message) {
        if (cause == FallbackCause::unavailable) return;
        checks.push_back(
            check("fast path", false, message, "Training works without it, but more slowly."));
      });
  const Kernels kernels = device.tuned_kernels({});
  rank["kernels"] = kernels.name;
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    for (const Deviation& found : worst_deviations(kernels, device.location(), type)) {
      checks.push_back(check(
          concat(found.operation, type == at::kFloat ? ", fp32" : ", bf16"), found.passed(),
          found.exception.empty() ? concat(std::setprecision(2), "off by ", found.error, ", limit ",
                                           found.tolerance, " (", found.worst_output, ")")
                                  : found.exception,
          "Set train.kernels to reference, and report this output as a bug. If only some ranks "
          "fail, suspect their hardware."));
    }
  }
  listen_for_fallbacks(logging);
}

// The shape has more than one tile in every direction, and none of them full at the edge.
void check_cutlass(const Device& device, Json& rank) {
  if (!device.cutlass_runner()) return;
  gpu::TrialShape shape{.tokens = 400,
                        .width = 264,
                        .experts = 5,
                        .top_k = 2,
                        .expert_width = 264,
                        .activation = Activation::swiglu,
                        .vocabulary = 601,
                        .exact_gradients = false,
                        .expert_bias = true,
                        .routed_width = 264};
  const auto try_out = [&](const char* name, Fusable operation) {
    const std::string fault =
        try_in_child({operation}, shape, device.location().index(), 120)[0].fault;
    rank["checks"].push_back(
        check(name, fault.empty(), fault.empty() ? "correct and repeatable" : fault,
              "Training works without it, but more slowly. Report this output as a bug."));
  };
  try_out("CUTLASS experts", Fusable::experts);
  try_out("CUTLASS head", Fusable::head);
  shape.lora_rank = 11;
  try_out("CUTLASS experts with LoRA", Fusable::experts);
}

// Neither check needs a GPU.
void check_cuda_libraries(Json& rank) {
  std::string error;
  try {
    cuda::try_nvrtc();
  } catch (const std::exception& failure) {
    error = failure.what();
  }
  rank["checks"].push_back(
      check("NVRTC", error.empty(), error.empty() ? "compiles a kernel" : error,
            "cuDNN attention needs it. Put the folder of libnvrtc on LD_LIBRARY_PATH."));
  std::map<std::string, std::string> paths = cuda::loaded_libraries();
  rank["libraries"] = paths;
  const auto folder = [&](const char* name) {
    return std::filesystem::path(paths[name]).parent_path();
  };
  const bool is_one_copy = folder("cublas") == folder("cublasLt");
  rank["checks"].push_back(check(
      "cuBLAS and cuBLASLt", is_one_copy, is_one_copy ? "from one folder" : "from two folders",
      "They must be of one version. Take other copies off LD_LIBRARY_PATH."));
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
  Json rank = {{"rank", job.world()->rank()},    {"host", job.host().name},
               {"device", device.description()}, {"kernels", ""},
               {"versions", library_versions()}, {"libraries", Json::object()},
               {"checks", Json::array()}};
  // Check the collectives first, while the ranks are still synchronised.
  for (const auto& [operation, passed] : check_collectives(link, device.location(), 100'003)) {
    rank["checks"].push_back(check(
        operation, passed, concat(plural(link.size(), "rank"), ", back end ", link.backend()),
        link.backend() == "nccl" ? "Run again with NCCL_DEBUG=INFO, and with --backend mpi to see "
                                   "whether the fault is NCCL's."
                                 : "Check that every host runs the same build and the same MPI."));
  }
  if (!hardware.link_remark.empty() && !hardware.is_oversubscribed) {
    rank["checks"].push_back(check("NCCL", false, hardware.link_remark,
                                   "Run again with NCCL_DEBUG=INFO and --backend nccl."));
  }
  if (has_cuda()) check_cuda_libraries(rank);
  check_kernels(device, rank);
  check_cutlass(device, rank);
  return rank;
}

// Formats one rank's results: every check for rank 0, and only the failed ones for other ranks.
std::string describe_rank(const Json& rank) {
  const auto text = [](const Json& value) { return value.get<std::string>(); };
  std::string lines = concat("rank ", rank["rank"], " on ", text(rank["host"]), ": ",
                             text(rank["device"]), "; ", text(rank["kernels"]), " kernels\n ");
  for (const auto& [name, version] : rank["versions"].items()) {
    lines += concat(" ", name, ": ", text(version), ";");
  }
  lines.back() = '\n';
  for (const auto& [name, path] : rank["libraries"].items()) {
    if (rank["rank"] == 0) lines += concat("  ", name, " is ", text(path), "\n");
  }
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
      concat("devices: cpu (", open_cpu()->tuned_kernels({}).name, ")",
             has_cuda() ? concat(", cuda (", plural(gpu_count(), "GPU"), " here)") : "");
  const Json versions = library_versions();
  for (const auto& [name, version] : versions.items())
    lines += concat("\n", name, ": ", version.get<std::string>());
  return lines;
}

bool doctor(Job& job, const LinkOptions& options) {
  Config config;
  job.run_on_all_ranks([&] {
    config = resolve({{"parallel.device", {{options.device}, false, "--device"}},
                      {"parallel.backend", {{options.backend}, false, "--backend"}}});
  });
  const Hardware hardware = job.connect(config);
  Json ranks = Json::array();
  std::string report;
  int64_t failures = 0;
  for (const std::string& line : gather_texts(*job.world(), to_line(examine_rank(job, hardware)))) {
    const Json& rank = ranks.emplace_back(Json::parse(line));
    report += describe_rank(rank);
    for (const Json& check : rank["checks"]) failures += check["passed"] ? 0 : 1;
  }
  if (!hardware.link_remark.empty()) report += hardware.link_remark + "\n";
  report += failures == 0 ? "All checks passed." : plural(failures, "check") + " failed.";
  job.print((options.json ? to_line({{"passed", failures == 0}, {"ranks", ranks}}) : report) +
            "\n");
  return failures == 0;
}

}  // namespace conclave
