#include "launch/job/job.h"

#include <condition_variable>
#include <future>
#include <iostream>
#include <utility>

#include "core/kernels/cpu/arena.h"
#include "core/kernels/support/fallback.h"
#include "core/util/json.h"
#include "launch/job/log.h"
#include "launch/job/run_job.h"
#include "launch/job/signals.h"

namespace conclave {
namespace {

// A reader that has closed its pipe wants no more, which is no fault.
void check_standard_output() {
  if (std::cout.flush()) return;
  if (errno != EPIPE) fail_to("write", "the standard output", last_error());
  std::cout.clear();
}

// Runs one action at a time on a thread that never ends. LLVM's OpenMP can crash once a thread that
// has run our kernels has exited.
std::future<void> run_aside(const std::function<void()>& action) {
  struct Worker {
    std::mutex mutex;
    std::condition_variable woken;
    std::packaged_task<void()> task;
  };
  static const std::shared_ptr<Worker> worker = [] {
    auto made = std::make_shared<Worker>();
    std::thread([made] {
      for (std::unique_lock lock(made->mutex);;) {
        made->woken.wait(lock, [&] { return made->task.valid(); });
        std::exchange(made->task, {})();
      }
    }).detach();
    return made;
  }();
  const std::scoped_lock lock(worker->mutex);
  worker->task = std::packaged_task<void()>(action);
  worker->woken.notify_one();
  return worker->task.get_future();
}

}  // namespace

Job::Job(const MpiSession& session)
    : session_(session), world_(session.world(limits_)), host_(discover_host(*world_)) {
  const std::string who =
      world_->size() == 1 ? "" : concat("rank ", world_->rank(), " on ", host_.name, ": ");
  listen_for_fallbacks([who](FallbackCause cause, const std::string& message) {
    cause == FallbackCause::unavailable ? log::warn(message)
                                        : log::warn_from_any_rank(who + message);
  });
}

void Job::run_on_all_ranks(const std::function<void()>& action) const {
  std::string message;
  try {
    action();
  } catch (const InputError& error) {
    message = error.what();
  }
  message = first_error(message);
  if (!message.empty()) throw AgreedError(message);
}

void Job::run_with_heartbeat(const std::function<void()>& action) const {
  using namespace std::chrono_literals;
  const std::shared_future<void> task = run_aside(action);
  for (bool anyone_busy = true; anyone_busy;) {
    const bool busy = task.wait_for(20ms) != std::future_status::ready;
    anyone_busy = on_any_rank(*world_, busy);
    if (anyone_busy && !busy) std::this_thread::sleep_for(20ms);
  }
  run_on_all_ranks([&] { task.get(); });
}

std::string Job::first_error(const std::string& own) const {
  const std::vector<std::string> all = gather_texts(*world_, own);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return "";
  return first == all.begin() ? *first : concat(*first, " (on rank ", first - all.begin(), ")");
}

void Job::expect_same(const std::map<std::string, std::string>& facts) const {
  const Json own = Json::parse(to_line(facts));
  const Json leaders = Json::parse(broadcast_text(*world_, to_line({host_.name, own})));
  Json either = own;
  either.update(leaders[1]);
  std::string message;
  for (const auto& [name, ignored] : either.items()) {
    const std::string here = own.value(name, "nothing");
    const std::string there = leaders[1].value(name, "nothing");
    if (here == there) continue;
    message =
        concat("the ranks differ in ", name, ": rank ", world_->rank(), " on ", host_.name, " has ",
               here, ", but rank 0 on ", leaders[0].get<std::string>(), " has ", there);
    break;
  }
  for (const std::string& first : gather_texts(*world_, message)) {
    if (!first.empty()) throw AgreedError(first);
  }
}

void Job::set_timeout(double seconds) {
  limits_.timeout_seconds = seconds;
  world_ = session_.world(limits_);
}

Hardware Job::connect(const Config& config) {
  set_timeout(config.parallel.timeout_seconds);
  std::unique_ptr<Device> device;
  run_on_all_ranks([&] { device = open_device(config.parallel.device, host_); });
  Link link;
  JobShape shape;
  LayoutChoice layout;
  int nccl_sms = 0;
  run_on_all_ranks([&] {
    check_layout(config.parallel.expert, config.parallel.pipeline, world_->size(),
                 config.parallel.context);
    shape = shape_of_job(config, *world_, host_, *device);
    layout = choose_layout(config, host_.numbers, shape);
    Config chosen = config;
    chosen.train.micro_batch_size = layout.micro_batch_size;
    nccl_sms = sms_for_nccl(chosen, shape, *device);
    link = connect_devices(world_, host_, *device, config.parallel, nccl_sms);
  });
  const int64_t sharing = ranks_sharing(*world_, host_, *device);
  return {.device = std::move(device),
          .precision = shape.bf16 ? Precision::bf16 : Precision::fp32,
          .shape = shape,
          .ranks_on_device = sharing,
          .is_oversubscribed = on_any_rank(*world_, sharing > (shape.on_gpu ? 1 : host_.cpus)),
          .link_remark = link.remark,
          .layout = layout,
          .mesh = Mesh(link.communicator, static_cast<int>(shape.expert_group), host_.numbers,
                       static_cast<int>(shape.stages), static_cast<int>(shape.context)),
          .gpu = {.reserved_sms = link.communicator->backend() == "nccl" ? nccl_sms : 0,
                  .device_bytes = config.parallel.reproducible ? 0 : shape.bytes_per_rank}};
}

void Job::print(const std::string& text) const {
  if (!is_leader()) return;
  std::cout << text;
  check_standard_output();
}

// mpirun moves the part of a line that it has read so far into the log, if the same rank then
// writes there. So the last rank writes the results, and a lone one gives mpirun the time to read
// them.
void Job::stream(const std::string& text) const {
  if (world_->rank() != world_->size() - 1) return;
  std::cout << text;
  check_standard_output();
  if (is_leader() && session_.has_launcher()) log::hold_back(std::chrono::milliseconds(250));
}

void check_launch(const Job& job) { job.session().check_launch(); }

int run_job(const std::string& version, const std::function<int(Job&, bool)>& command) {
  cpu::reuse_tensor_buffers();
  MpiSession session;
  Job job(session);
  log::start(job.is_leader());
  handle_fatal_signals();
  // The other ranks may be waiting for this one, so the only way out is to end them all.
  const auto give_up = [&](const std::string& message, int status) {
    const bool alone = job.world()->size() == 1;
    log::error(alone
                   ? message
                   : concat("rank ", job.world()->rank(), " on ", job.host().name, ": ", message));
    std::cout.flush();
    job.world()->abort(status);
  };
  int status = 0;
  try {
    job.expect_same({{"Conclave's version", version}});
    status = command(job, job.is_leader());
    check_standard_output();
  } catch (const AgreedError& error) {
    if (job.is_leader()) log::error(error.what());
    status = 2;
  } catch (const AgreedFailure& error) {
    if (job.is_leader()) log::error(error.what());
    status = 1;
  } catch (const InputError& error) {
    give_up(error.what(), 2);
  } catch (const c10::OutOfMemoryError& error) {
    give_up(concat("the GPU is out of memory. Lower train.micro_batch_size, set train.recompute ",
                   "to true, or use more GPUs; `conclave plan` finds a layout that fits. ",
                   error.what_without_backtrace()),
            1);
  } catch (const c10::Error& error) {
    give_up(error.what_without_backtrace(), 1);
  } catch (const std::filesystem::filesystem_error& error) {
    give_up(StorageError(error).what(), 1);
  } catch (const std::exception& error) {
    give_up(error.what(), 1);
  }
  session.finish(job.limits());
  return status;
}

}  // namespace conclave
