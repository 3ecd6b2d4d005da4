#include "tests/simulator/gpu/machine.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>

namespace conclave::simulator {
namespace {

constexpr std::array parts{"cudnn_attention",
                           "cudnn_attention_backward",
                           "flash_attention",
                           "flash_attention_backward",
                           "flash_atomics",
                           "efficient_attention",
                           "grouped_product",
                           "grouped_product_later",
                           "nvrtc",
                           "kernel_image",
                           "graph_capture",
                           "nccl_start",
                           "nccl_transport",
                           "nccl_error_later",
                           "nccl_hang_later",
                           "data_race",
                           "cutlass_absent",
                           "cutlass_slow",
                           "cutlass_wrong",
                           "cutlass_adapter_wrong",
                           "cutlass_overrun",
                           "cutlass_unrepeatable",
                           "cutlass_crash",
                           "cutlass_hang",
                           "cutlass_decoding_wrong"};

std::vector<std::string> list_in(const char* name) {
  std::vector<std::string> items;
  std::istringstream text(variable(name));
  for (std::string item; std::getline(text, item, ',');) items.push_back(item);
  return items;
}

[[noreturn]] void end(const std::string& message, int status) {
  std::fputs(concat("error: ", message, "\n").c_str(), stderr);
  std::_Exit(status);
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// Without CUDA_VISIBLE_DEVICES, a host has eight GPUs, or one per local rank if that is more.
std::vector<int> visible_gpus() {
  std::vector<int> gpus;
  for (const std::string& number : list_in("CUDA_VISIBLE_DEVICES")) {
    if (number.empty() || number.find_first_not_of("0123456789") != std::string::npos) break;
    gpus.push_back(std::stoi(number));
  }
  if (std::getenv("CUDA_VISIBLE_DEVICES")) return gpus;
  gpus.resize(std::clamp(std::stoi("0" + variable("OMPI_COMM_WORLD_LOCAL_SIZE")), 8, 127));
  std::iota(gpus.begin(), gpus.end(), 0);
  return gpus;
}

int sm_version() {
  const std::string text = variable("CONCLAVE_SIMULATED_SM");
  if (text.size() > 3 || text.find_first_not_of("0123456789") != std::string::npos) {
    end(concat("CONCLAVE_SIMULATED_SM must be a number such as 80, but it is \"", text, "\""), 2);
  }
  return text.empty() ? 90 : std::stoi(text);
}

bool is_broken(std::string_view part) {
  const std::vector<std::string> broken = list_in("CONCLAVE_SIMULATED_FAULTS");
  for (const std::string& name : broken) {
    if (std::ranges::find(parts, name) != parts.end()) continue;
    end(concat("CONCLAVE_SIMULATED_FAULTS: there is no fault \"", name,
               "\"; see docs/simulator.md"),
        2);
  }
  return std::ranges::find(broken, part) != broken.end();
}

void end_with_violation(const std::string& message) { end("simulated GPU: " + message, 70); }

}  // namespace conclave::simulator
