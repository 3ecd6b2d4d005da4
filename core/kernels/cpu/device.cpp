#include "core/kernels/device.h"

#include <unistd.h>

#include <fstream>

#include "core/kernels/cpu/instruction_sets.h"
#include "core/kernels/cpu/kernels.h"
#include "core/util/control_group.h"
#include "core/util/text.h"

namespace conclave {
namespace {

class Cpu final : public Device {
  at::Device location() const override { return at::kCPU; }

  std::string description() const override {
    return concat("cpu, ", plural(cpu::available_threads(), "thread"));
  }

  std::string identity() const override { return "cpu"; }

  Kernels tuned_kernels(const GpuOptions& /*options*/) const override {
    return cpu::make_kernels(*cpu::supported_routines().front());
  }

  Kernels reproducible_kernels(const GpuOptions& /*options*/) const override {
    static const cpu::Routines for_any_rows = [] {
      cpu::Routines routines = *cpu::supported_routines().front();
      routines.multiply_few = nullptr;
      return routines;
    }();
    return cpu::make_kernels(for_any_rows);
  }
  bool prefers_bf16() const override { return cpu::has_bf16_instructions(); }

  void upload(const Tensor& host, const Tensor& target) const override { target.copy_(host); }
  void synchronize() const override {}
  std::function<void()> record(std::function<void()> work) const override { return work; }

  int64_t memory_bytes() const override {
    static const int64_t limit = memory_limit();
    return std::min<int64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), limit);
  }

  // Reads VmHWM, because getrusage would report the parent process's peak if that was higher.
  int64_t peak_bytes() const override {
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word && word != "VmHWM:";) {
    }
    int64_t kibibytes = 0;
    status >> kibibytes;
    return kibibytes << 10;
  }
};

}  // namespace

std::unique_ptr<Device> open_cpu() { return std::make_unique<Cpu>(); }

}  // namespace conclave
