#pragma once

// A CUDA graph: the kernels that were launched during its capture, with the arguments and addresses
// that they had then. A value that the host worked out is frozen into it, as on a GPU.

#include <functional>
#include <string>
#include <vector>

#include "tests/simulator/gpu/memory.h"

namespace conclave::simulator {

class Graph {
 public:
  // Starts to capture the current stream.
  Graph();
  ~Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  // The graph that is being captured, if there is one.
  static Graph* capturing();

  // A violation, if there is one.
  static void forbid(const std::string& action);

  void add(std::function<void()> kernel);

  // Memory that is allocated during capture is the graph's for as long as that lives.
  void adopt(void* block);

  // Kernels run during capture, so that their results have shapes. This undoes what they wrote.
  void end_capture();

  void replay() const;

 private:
  Stream* stream_ = Stream::current();
  Snapshot before_;
  std::vector<std::function<void()>> kernels_;
  std::vector<void*> pool_;
};

}  // namespace conclave::simulator
