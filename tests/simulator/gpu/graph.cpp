#include "tests/simulator/gpu/graph.h"

#include <atomic>
#include <utility>

#include "tests/simulator/gpu/machine.h"

namespace conclave::simulator {
namespace {

std::atomic<Graph*> being_captured = nullptr;

}  // namespace

Graph::Graph() {
  if (stream_->id() == 0) violation("a graph is captured on the default stream");
  forbid("another capture begins");
  before_ = take_snapshot();
  being_captured = this;
}

Graph::~Graph() {
  if (being_captured == this) violation("a graph's capture is never ended");
  for (void* block : pool_) release(block);
}

Graph* Graph::capturing() { return being_captured; }

void Graph::forbid(const std::string& action) {
  if (capturing()) violation(action, " during graph capture");
}

void Graph::add(std::function<void()> kernel) {
  if (Stream::current() != stream_) forbid("a kernel is launched on another stream");
  kernels_.push_back(std::move(kernel));
}

void Graph::adopt(void* block) {
  if (Stream::current() != stream_) forbid("memory is allocated outside the graph's pool");
  retain(block);
  pool_.push_back(block);
}

void Graph::end_capture() {
  being_captured = nullptr;
  restore(std::exchange(before_, {}));
}

void Graph::replay() const {
  launch([this] {
    for (const std::function<void()>& kernel : kernels_) kernel();
  });
}

}  // namespace conclave::simulator
