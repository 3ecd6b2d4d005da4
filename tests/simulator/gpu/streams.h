#pragma once

// Streams and events. A stream is a queue with a thread of its own, on which collectives run and
// events are awaited while the host goes on. A kernel runs on the calling thread, once the queue is
// empty.
//
// Each stream also has a vector clock, which says what work on any stream is known to come before
// its next. The checks on memory use that, so they do not depend on timing.

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <string_view>

namespace conclave::simulator {

constexpr int stream_count = 9;  // the default stream, and a pool

// By stream: how much of its work has been ordered before.
using Clock = std::array<int64_t, stream_count>;

class Stream;

// A place in a stream's queue.
struct Event {
  Stream* stream = nullptr;  // null until it is recorded
  int64_t position = 0;
  Clock clock{};
  bool is_captured = false;
};

class Stream {
 public:
  static Stream& with_id(int64_t id);
  static Stream*& current();  // of the calling thread

  [[nodiscard]] int id() const;

  // What has been ordered before the stream's next work, by events or by the host's waits.
  [[nodiscard]] Clock clock() const;

  // Counts the start of a new piece of work.
  void tick();

  // Runs `task` on the stream's thread, after all earlier work.
  void enqueue(std::function<void()> task);

  // Returns once the queue is empty. This is the simulator's own wait, and orders nothing.
  void drain();

  // The host waits: `what` is counted, and all of this stream's work is before any that follows.
  void synchronize(std::string_view what);

  [[nodiscard]] Event record();
  void wait_for(const Event& event);
  [[nodiscard]] static bool has_passed(const Event& event);

 private:
  void serve();

  Clock clock_{};
  std::deque<std::function<void()>> queue_;
  int64_t queued_ = 0;
  int64_t finished_ = 0;
};

// Runs a kernel in the order of the current stream, and adds it to a graph that is being captured.
void launch(std::function<void()> kernel);

}  // namespace conclave::simulator
