#include "core/kernels/cpu/threads.h"

#include <omp.h>
#include <sys/mman.h>

#include <atomic>
#include <numeric>
#include <utility>
#include <vector>

#include "core/util/contention.h"
#include "core/util/stopwatch.h"

namespace conclave::cpu {
namespace {

// Within a parallel loop: how many of its threads have found no task left.
thread_local const std::atomic<int64_t>* idle_threads = nullptr;

// Runs an inner loop on this thread until others are idle, and then offers them a share of the
// rest. They wait at the outer loop's barrier, where OpenMP lets them take tasks.
void run_with_idle_threads(int64_t count, const std::function<void(int64_t)>& task) {
  int64_t first = 0;
  while (first < count && (first + 1 == count || !has_idle_threads())) task(first++);
  if (first == count) return;
  std::atomic<int64_t> next = first;
  const auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) task(i);
  };
  // Deeper loops are not shared. Waiting for one, this thread could start another of this loop's
  // tasks, which would overwrite the Scratch of the one that it is in.
  const std::atomic<int64_t>* idle = std::exchange(idle_threads, nullptr);
  for (int64_t helpers = std::min(idle->load(), count - first - 1); helpers > 0; --helpers) {
#pragma omp task default(none) shared(work)
    work();
  }
  work();
#pragma omp taskwait
  idle_threads = idle;
}

}  // namespace

// Large buffers use huge pages, in which a packed block maps evenly onto the cache sets. With small
// pages it may not.
void Scratch::grow(int64_t count) {
  constexpr int64_t huge_page = int64_t{2} << 20;
  const int64_t wanted = std::max(count, capacity_ + capacity_ / 2) * int64_t{sizeof(float)};
  const int64_t alignment = wanted >= huge_page / 16 ? huge_page : 64;
  const int64_t bytes = round_up(wanted, alignment);
  data_.reset(static_cast<float*>(std::aligned_alloc(alignment, bytes)));
  if (!data_) throw std::bad_alloc();
  if (alignment == huge_page) madvise(data_.get(), bytes, MADV_HUGEPAGE);
  capacity_ = bytes / int64_t{sizeof(float)};
}

int64_t available_threads() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

bool has_idle_threads() { return idle_threads && idle_threads->load() > 0; }

// A parallel loop ends only when every thread has come to it. On busy cores that takes a time
// slice, so there the caller starts alone, and calls on the others only if the loop proves long.
void parallel_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  if (count <= 1 || available_threads() == 1) return run_with_idle_threads(count, task);
  constexpr double seconds_alone = 2e-3;
  static const Stopwatch clock;
  thread_local Contention contention;
  int64_t first = 0;
  if (const double start = clock.seconds(); contention.is_high(start)) {
    while (first < count && clock.seconds() < start + seconds_alone) task(first++);
    if (first == count) return;
  }
  double finished = 0;
  alignas(64) std::atomic<int64_t> next = first;
  alignas(64) std::atomic<int64_t> idle = 0;
#pragma omp parallel reduction(max : finished)
  {
    idle_threads = &idle;
    for (int64_t i = next++; i < count; i = next++) {
      task(i);
      finished = clock.seconds();
    }
    idle_threads = nullptr;
    ++idle;
  }
  const double end = clock.seconds();
  contention.note_delay(end, end - finished);
}

void parallel_blocks(int64_t size, int64_t block, const std::function<void(Range)>& task) {
  parallel_tasks(ceil_div(size, block),
                 [&](int64_t i) { task({i * block, std::min(size, (i + 1) * block)}); });
}

void parallel_uneven(std::span<const int64_t> work, const std::function<void(int64_t)>& task) {
  std::vector<int64_t> order(work.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](int64_t i) { return work[i] == 0; });
  std::ranges::sort(order, [&](int64_t a, int64_t b) { return work[a] > work[b]; });

  // A task counts as large if it exceeds one thread's share of the remaining work.
  int64_t remaining = std::accumulate(work.begin(), work.end(), int64_t{0});
  int64_t next = 0;
  while (next < std::ssize(order) && work[order[next]] * available_threads() > remaining) {
    remaining -= work[order[next]];
    task(order[next++]);
  }
  parallel_tasks(std::ssize(order) - next, [&](int64_t i) { task(order[next + i]); });
}

}  // namespace conclave::cpu
