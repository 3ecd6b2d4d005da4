#include "launch/job.h"

#include <future>
#include <iostream>

#include "core/kernels/cpu/buffer_pool.h"
#include "launch/commands/commands.h"
#include "launch/log.h"

namespace conclave {

Job::Job(const MpiSession& session)
    : session_(session), world_(session.world({})), host_(settle_on_host(*world_)) {}

void Job::together(const std::function<void()>& action) const {
  std::string complaint;
  try {
    action();
  } catch (const InputError& error) {
    complaint = error.what();
  }
  complaint = first_complaint(complaint);
  if (!complaint.empty()) throw AgreedError(complaint);
}

void Job::patiently(const std::function<void()>& action) const {
  using namespace std::chrono_literals;
  const std::shared_future<void> task = std::async(std::launch::async, action);
  for (bool anyone_busy = true; anyone_busy;) {
    const bool busy = task.wait_for(20ms) != std::future_status::ready;
    anyone_busy = !first_complaint(busy ? "busy" : "").empty();
    if (anyone_busy && !busy) std::this_thread::sleep_for(20ms);
  }
  together([&] { task.get(); });
}

std::string Job::first_complaint(const std::string& own) const {
  const std::vector<std::string> all = gather_texts(*world_, own);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return "";
  return first == all.begin() ? *first : concat(*first, " (on rank ", first - all.begin(), ")");
}

Hardware Job::connect(const Config& config) {
  world_ = session_.world({.timeout_seconds = config.parallel.timeout_seconds});
  cpu::reuse_tensor_buffers();
  std::unique_ptr<Device> device;
  int group_size = 1;
  together([&] {
    group_size = choose_expert_group_size(config.parallel.expert, world_->size(),
                                          host_.fewest_ranks_per_host, config.moe.num_experts);
    device = open_device(config.parallel.device, host_);
  });
  Link link;
  together([&] { link = connect_devices(world_, host_, *device, config.parallel); });
  return {std::move(device), link.remark,
          Mesh(link.communicator, group_size, config.moe.num_experts)};
}

void Job::print(const std::string& text) const {
  if (is_leader()) std::cout << text << std::flush;
}

int run_job(const std::function<int(Job&, bool)>& command) {
  MpiSession session;
  Job job(session);
  log::start(job.is_leader());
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
    status = command(job, job.is_leader());
  } catch (const AgreedError& error) {
    if (job.is_leader()) log::error(error.what());
    status = 2;
  } catch (const InputError& error) {
    give_up(error.what(), 2);
  } catch (const c10::OutOfMemoryError& error) {
    give_up(concat("the GPU is out of memory. Lower train.micro_batch_size, set train.recompute ",
                   "to true, or use more GPUs with a larger parallel.expert. ",
                   error.what_without_backtrace()),
            1);
  } catch (const c10::Error& error) {
    give_up(error.what_without_backtrace(), 1);
  } catch (const std::exception& error) {
    give_up(error.what(), 1);
  }
  session.finish();
  return status;
}

}  // namespace conclave
