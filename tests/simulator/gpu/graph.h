#pragma once

// A simulated CUDA graph: the kernels launched during its capture, with the arguments and addresses
// that they had then. As on a GPU, values computed on the host are frozen into it.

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

  // Reports `action` as a violation if a graph is being captured.
  static void forbid(const std::string& action);

  void add(std::function<void()> kernel);

  // Keeps a block that was allocated during capture alive for the lifetime of the graph.
  void adopt(void* block);

  // Ends the capture, and restores device memory to its state before it. Unlike on a GPU, kernels
  // run during capture, so that their results have shapes.
  void end_capture();

  void replay() const;

 private:
  Stream* stream_ = Stream::current();
  Snapshot before_;
  std::vector<std::function<void()>> kernels_;
  std::vector<void*> pool_;
};

}  // namespace conclave::simulator
