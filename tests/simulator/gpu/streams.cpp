#include "tests/simulator/gpu/streams.h"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "tests/simulator/gpu/counts.h"
#include "tests/simulator/gpu/graph.h"
#include "tests/simulator/gpu/machine.h"

namespace conclave::simulator {
namespace {

struct Shared {
  std::mutex mutex;
  std::condition_variable changed;
  std::array<Stream, stream_count> streams;
  Clock host_clock{};  // the work that the host has synchronised with
};

Shared& shared() {
  static auto* const only = new Shared;  // never destroyed: its threads outlive main
  return *only;
}

void merge(Clock& clock, const Clock& other) {
  for (int i = 0; i < stream_count; ++i) clock[i] = std::max(clock[i], other[i]);
}

}  // namespace

Stream& Stream::with_id(int64_t id) { return shared().streams.at(id); }

Stream*& Stream::current() {
  thread_local Stream* stream = &with_id(0);
  return stream;
}

int Stream::id() const { return static_cast<int>(this - shared().streams.data()); }

Clock Stream::clock() const {
  const std::scoped_lock lock(shared().mutex);
  Clock known = clock_;
  merge(known, shared().host_clock);
  return known;
}

void Stream::tick() {
  const std::scoped_lock lock(shared().mutex);
  ++clock_[id()];
}

void Stream::enqueue(std::function<void()> task) {
  const std::scoped_lock lock(shared().mutex);
  if (queued_++ == 0) std::thread(&Stream::serve, this).detach();
  queue_.push_back(std::move(task));
  shared().changed.notify_all();
}

void Stream::serve() {
  for (std::unique_lock lock(shared().mutex);; shared().changed.notify_all()) {
    shared().changed.wait(lock, [&] { return !queue_.empty(); });
    const std::function<void()> task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
    lock.lock();
    ++finished_;
  }
}

void Stream::drain() {
  std::unique_lock lock(shared().mutex);
  shared().changed.wait(lock, [&] { return finished_ == queued_; });
}

void Stream::synchronize(std::string_view what) {
  Graph::forbid(concat("the host waits for the GPU (", what, ")"));
  count(Count::host_waits);
  count(Count::drains);
  drain();
  const std::scoped_lock lock(shared().mutex);
  merge(shared().host_clock, clock_);
}

void Stream::synchronize(const Event& event) {
  Graph::forbid("the host waits for an event");
  count(Count::host_waits);
  count(Count::drains, queued_work() == event.work ? 1 : 0);
  std::unique_lock lock(shared().mutex);
  shared().changed.wait(lock, [&] { return event.stream->finished_ >= event.position; });
  merge(shared().host_clock, event.clock);
}

Event Stream::record() {
  const Clock known = clock();
  const std::scoped_lock lock(shared().mutex);
  return {this, queued_, known, Graph::capturing() != nullptr, modelled_seconds(), queued_work()};
}

void Stream::wait_for(const Event& event) {
  if (!event.stream) return;
  {
    const std::scoped_lock lock(shared().mutex);
    merge(clock_, event.clock);
    if (event.stream->finished_ >= event.position) return;
  }
  enqueue([event] {
    std::unique_lock lock(shared().mutex);
    shared().changed.wait(lock, [&] { return event.stream->finished_ >= event.position; });
  });
}

bool Stream::has_passed(const Event& event) {
  if (event.is_captured) violation("an event that was recorded during graph capture is queried");
  const std::scoped_lock lock(shared().mutex);
  return !event.stream || event.stream->finished_ >= event.position;
}

void launch(std::function<void()> kernel) {
  Stream& stream = *Stream::current();
  Graph* graph = Graph::capturing();
  stream.drain();
  stream.tick();
  kernel();
  graph ? graph->add(std::move(kernel)) : count(Count::launches);
}

}  // namespace conclave::simulator
