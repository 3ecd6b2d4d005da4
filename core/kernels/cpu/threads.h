#pragma once

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <memory>
#include <span>

#include "core/kernels/cpu/routines.h"

namespace conclave::cpu {

// The number of threads that a parallel loop would get here: 1 inside another parallel loop.
int64_t available_threads();

// Whether this is inside a parallel loop, some of whose threads have nothing left to do.
bool has_idle_threads();

// Runs task(i) for i in [0, count) on whichever thread is free. Inside another loop, those are the
// caller and the idle threads. Tasks must not throw.
void parallel_tasks(int64_t count, const std::function<void(int64_t)>& task);

// Runs `task` in parallel on blocks of [0, size). The blocks do not depend on the thread count.
void parallel_blocks(int64_t size, int64_t block, const std::function<void(Range)>& task);

// Runs task(i) for every i with work[i] > 0. Large tasks run one at a time, so that their inner
// loops get all threads. The rest run in parallel on one thread each, largest first.
void parallel_uneven(std::span<const int64_t> work, const std::function<void(int64_t)>& task);

// A reusable buffer of aligned, uninitialised floats. Declare it thread_local.
class Scratch {
 public:
  // Returns room for `count` floats. Growing the buffer discards its contents.
  float* reserve(int64_t count) {
    if (count > capacity_) grow(count);
    return data_.get();
  }

 private:
  void grow(int64_t count);

  std::unique_ptr<float, void (*)(void*)> data_{nullptr, std::free};
  int64_t capacity_ = 0;
};

}  // namespace conclave::cpu
