#pragma once

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <memory>
#include <span>

#include "core/kernels/cpu/routines.h"

namespace conclave::cpu {

// Threads that a parallel loop started here would get: one, if this is inside another.
int64_t available_threads();

// Runs task(i) for i in [0, count) on whichever thread is free. Tasks must not throw.
void parallel_tasks(int64_t count, const std::function<void(int64_t)>& task);

// Cuts [0, size) into blocks. The cuts do not depend on the number of threads.
void parallel_blocks(int64_t size, int64_t block, const std::function<void(Range)>& task);

// Runs task(i) for every i with work[i] > 0. Large tasks run one after another, so that their inner
// loops share the threads; the rest are dealt out whole, largest first.
void parallel_uneven(std::span<const int64_t> work, const std::function<void(int64_t)>& task);

// Aligned, uninitialised floats that are kept between uses. Declare one as thread_local.
class Scratch {
 public:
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
