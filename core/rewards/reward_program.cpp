#include "core/rewards/reward_program.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wordexp.h>

#include <array>
#include <charconv>
#include <cmath>
#include <csignal>
#include <cstring>
#include <thread>

#include "core/chat/jinja/strings.h"
#include "core/util/stopwatch.h"

namespace conclave {
namespace {

constexpr size_t longest_reply = 4096;

// The ends for reading and for writing.
std::array<FileHandle, 2> make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: ", std::strerror(errno));
  return {FileHandle(fdopen(ends[0], "r"), std::fclose),
          FileHandle(fdopen(ends[1], "w"), std::fclose)};
}

// The program is no rank of the job. Python would keep its answers in a buffer.
std::vector<char*> environment_for_program() {
  static std::string unbuffered = "PYTHONUNBUFFERED=1";
  std::vector<char*> variables{unbuffered.data()};
  for (char** variable = environ; *variable; ++variable) {
    const std::string_view text = *variable;
    if (!text.starts_with("OMPI_") && !text.starts_with("PMI")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  return variables;
}

class RewardProgram final : public Reward {
 public:
  // In a session of its own, it outlasts a Ctrl-C, so that the run can finish its step.
  RewardProgram(const std::string& command, double timeout) : timeout_(timeout) {
    wordexp_t words{};
    const std::unique_ptr<wordexp_t, void (*)(wordexp_t*)> freed(&words, wordfree);
    if (wordexp(command.c_str(), &words, WRDE_NOCMD) != 0 || words.we_wordc == 0) {
      reject("cannot split ", to_line(command), " into a program and its arguments. No shell runs ",
             "it, so quote any of |&;<>(){}, or put the command in a script");
    }
    auto [its_input, input] = make_pipe();
    auto [output, its_output] = make_pipe();
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fileno(its_input.get()), STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, fileno(its_output.get()), STDOUT_FILENO);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    const int error = posix_spawnp(&pid_, words.we_wordv[0], &actions, &attributes, words.we_wordv,
                                   environment_for_program().data());
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) reject("cannot start ", words.we_wordv[0], ": ", std::strerror(error));
    input_ = std::move(input);
    output_ = std::move(output);
    fcntl(fileno(input_.get()), F_SETFL, O_NONBLOCK);
    std::signal(SIGPIPE, SIG_IGN);
  }

  ~RewardProgram() override { std::ignore = end(); }
  RewardProgram(const RewardProgram&) = delete;
  RewardProgram& operator=(const RewardProgram&) = delete;

  double score(const PromptRow& row, const std::string& text,
               std::span<const int32_t> tokens) override {
    Json line = row.fields;
    if (row.answer && !line.contains("answer")) line["answer"] = *row.answer;
    line["completion"] = text;
    line["completion_ids"] = tokens;
    const std::string reply = exchange(to_line(line, /*in_ascii=*/true) + "\n");
    const std::string_view number = jinja::strip(reply);
    double value = NAN;
    if (std::from_chars(number.begin(), number.end(), value).ptr != number.end() ||
        !std::isfinite(value))
      refuse(reply);
    return value;
  }

  // A line too many has given its later rewards to the wrong completions.
  void finish() override {
    std::ignore = end();
    std::array<char, longest_reply> bytes{};
    fcntl(fileno(output_.get()), F_SETFL, O_NONBLOCK);
    if (const ssize_t size = read(fileno(output_.get()), bytes.data(), bytes.size()); size > 0) {
      const std::string_view extra = jinja::strip({bytes.data(), static_cast<size_t>(size)});
      if (!extra.empty()) refuse(std::string(extra));
    }
  }

 private:
  [[noreturn]] static void refuse(const std::string& reply) {
    reject("the reward program wrote ", to_line(reply.substr(0, 80)),
           ", but must write one line with a finite number for each line that it reads. Other ",
           "output belongs on the standard error");
  }

  // Whatever comes before the whole request has gone would answer an earlier one.
  std::string exchange(std::string_view request) {
    std::string reply;
    for (const Stopwatch waiting; reply.find('\n') == std::string::npos;) {
      std::array<pollfd, 2> ends{
          {{fileno(output_.get()), POLLIN}, {fileno(input_.get()), POLLOUT}}};
      const auto left = static_cast<int>(1000 * (timeout_ - waiting.seconds()));
      if (left <= 0) {
        reject("the reward program wrote no line for ", timeout_, " s. It must flush its output ",
               "after each; answers.timeout_seconds or --reward-timeout allows it longer");
      }
      if (poll(ends.data(), request.empty() ? 1 : 2, left) <= 0) continue;
      if (ends[0].revents != 0) {
        std::array<char, longest_reply> bytes{};
        const ssize_t size = read(ends[0].fd, bytes.data(), bytes.size());
        if (size == 0) reject("the reward program ", end());
        reply.append(bytes.data(), std::max<ssize_t>(0, size));
        if (!request.empty() || reply.size() > longest_reply) refuse(reply);
      } else if (const ssize_t size = write(ends[1].fd, request.data(), request.size());
                 size >= 0) {
        request.remove_prefix(size);
      } else if (errno == EPIPE) {
        reject("the reward program ", end());
      }
    }
    return reply;
  }

  // It has a second to end by itself, once its input has ended. Returns how it did.
  std::string end() {
    if (!input_) return "";
    input_.reset();
    siginfo_t ended{};
    for (const Stopwatch waiting; ended.si_pid == 0 && waiting.seconds() < 1;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      waitid(P_PID, pid_, &ended, WEXITED | WNOHANG | WNOWAIT);
    }
    kill(-pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
    if (ended.si_pid == 0) return "closed its input or output";
    return concat(ended.si_code == CLD_EXITED ? "ended with status " : "was ended by signal ",
                  ended.si_status);
  }

  double timeout_;
  pid_t pid_ = 0;
  FileHandle input_{nullptr, std::fclose};
  FileHandle output_{nullptr, std::fclose};
};

}  // namespace

std::unique_ptr<Reward> start_reward_program(const std::string& command, double timeout) {
  return std::make_unique<RewardProgram>(command, timeout);
}

}  // namespace conclave
