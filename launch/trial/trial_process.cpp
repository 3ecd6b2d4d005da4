// For each operation, the child prints a line when it starts, and then one with its verdict.

#include "launch/trial/trial_process.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>

#include "core/kernels/device.h"
#include "core/kernels/support/fallback.h"
#include "core/util/stopwatch.h"

namespace conclave {
namespace gpu {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrialShape, tokens, width, experts, top_k, expert_width,
                                   activation, vocabulary, exact_gradients, expert_bias, lora_rank,
                                   is_inference, routed_width, logit_cap, up_format, down_format)
}

namespace {

constexpr std::string_view started_line = "trial started";
constexpr std::string_view verdict_prefix = "trial verdict ";

// This program, run again as a job of one rank, with all its output in a pipe.
class Child {
 public:
  explicit Child(std::string request) {
    std::vector<char*> environment;
    for (char** variable = environ; *variable; ++variable) {
      const auto names = [&](const char* prefix) {
        return std::string_view(*variable).starts_with(prefix);
      };
      if (!names("OMPI_") && !names("PMI") && !names("SLURM_")) environment.push_back(*variable);
    }
    environment.push_back(nullptr);
    std::string name = "conclave";
    std::string command = "trial";
    const std::array<char*, 4> arguments{name.data(), command.data(), request.data(), nullptr};

    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: ", std::strerror(errno));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    // In a session of its own, the signals that stop the job are not mistaken for a kernel's fault.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    const int error = posix_spawn(&pid_, "/proc/self/exe", &actions, &attributes, arguments.data(),
                                  environment.data());
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    output_.reset(fdopen(ends[0], "r"));
    if (error != 0) fail("cannot start a process: ", std::strerror(error));
  }

  ~Child() { std::ignore = end(); }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  // Returns nothing once the child has closed its output, or `timer` has passed `seconds`.
  std::optional<std::string> read_line(const Stopwatch& timer, double seconds) const {
    pollfd waiting{fileno(output_.get()), POLLIN};
    std::string line;
    while (timer.seconds() < seconds) {
      char letter = 0;
      if (poll(&waiting, 1, 100) <= 0) continue;
      if (read(waiting.fd, &letter, 1) != 1) break;
      if (letter == '\n') return line;
      line += letter;
    }
    return {};
  }

  // Kills the child if it is still running, and returns its status as waitpid gives it.
  int end() {
    int status = 0;
    if (pid_ > 0 && kill(pid_, SIGKILL) == 0) waitpid(std::exchange(pid_, 0), &status, 0);
    return status;
  }

 private:
  pid_t pid_ = 0;
  FileHandle output_{nullptr, std::fclose};
};

Verdict await_verdict(Child& child, double seconds) {
  const Stopwatch timer;
  bool has_started = false;
  std::string last_words;
  while (const std::optional<std::string> line = child.read_line(timer, seconds)) {
    if (line->starts_with(verdict_prefix)) {
      return verdict_from_json(Json::parse(line->substr(verdict_prefix.size())));
    }
    has_started = has_started || line == started_line;
    if (!line->empty()) last_words = line == started_line ? "" : ": " + line->substr(0, 300);
  }
  const bool is_late = timer.seconds() >= seconds;
  const int status = child.end();
  if (is_late) return {{concat("its trial did not end within ", seconds, " s")}, has_started};
  if (!WIFSIGNALED(status)) {
    return {{concat("its trial ended with status ", WEXITSTATUS(status), last_words)}, has_started};
  }
  // No kernel causes SIGKILL, but a host that is short of memory does.
  return {
      {concat("its trial ended with the signal \"", strsignal(WTERMSIG(status)), '"', last_words)},
      has_started && WTERMSIG(status) != SIGKILL};
}

}  // namespace

Json to_json(const Verdict& verdict) {
  return {{"fault", verdict.fault},
          {"cutlass_seconds", verdict.fused_seconds},
          {"library_seconds", verdict.library_seconds},
          {"conclusive", verdict.is_conclusive}};
}

Verdict verdict_from_json(const Json& fields) {
  return {{fields.at("fault"), fields.at("cutlass_seconds"), fields.at("library_seconds")},
          fields.at("conclusive")};
}

Json to_json(const gpu::TrialShape& shape) { return nlohmann::json(shape); }

std::vector<Verdict> try_in_child(const std::vector<Fusable>& operations,
                                  const gpu::TrialShape& shape, int gpu, double seconds) {
  std::vector<Verdict> verdicts;
  std::optional<Child> child;
  for (auto next = operations.begin(); next != operations.end(); ++next) {
    try {
      const Json request = {{"gpu", gpu},
                            {"operations", std::vector(next, operations.end())},
                            {"shape", to_json(shape)}};
      if (!child) child.emplace(to_line(request));
      verdicts.push_back(await_verdict(*child, seconds));
    } catch (const std::exception& error) {
      verdicts.push_back({{error.what()}, /*is_conclusive=*/false});
    }
    if (!verdicts.back().fault.empty()) child.reset();  // its CUDA context may be ruined
  }
  return verdicts;
}

void try_for_parent(const std::string& request) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_file{};
  setrlimit(RLIMIT_CORE, &no_core_file);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);  // for the reference's sums
  with_json(request, "trial", [](const nlohmann::json& fields) {
    const std::unique_ptr<Device> device = open_gpu(fields.at("gpu"));
    const gpu::SharedRunner runner = device->cutlass_runner();
    if (!runner) reject("this build has no CUTLASS");
    // A GPU that admits only one process fails here, which is no fault of a kernel.
    at::empty({1}, at::device(device->location())).zero_();
    device->synchronize();
    for (const Fusable operation : fields.at("operations").get<std::vector<Fusable>>()) {
      std::cout << '\n' << started_line << '\n' << std::flush;
      Verdict verdict;
      try {
        verdict = {gpu::run_trial(operation, fields.at("shape"), runner, device->location())};
      } catch (const c10::OutOfMemoryError&) {
        verdict = {{"its trial ran out of memory"}, /*is_conclusive=*/false};
      } catch (const std::exception& error) {
        verdict = {{first_line(error)}};
      }
      std::cout << '\n' << verdict_prefix << to_line(to_json(verdict)) << '\n' << std::flush;
    }
  });
}

}  // namespace conclave
