#pragma once

// Simulated streams and events. A stream is a queue with its own thread, which runs collectives and
// waits for events asynchronously to the host. A kernel runs on the calling thread, once the queue
// is empty.
//
// Each stream also has a vector clock, which records the work on every stream that happens before
// its next work. The race checks use these clocks, so they do not depend on timing.

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <string_view>

namespace conclave::simulator {

constexpr int stream_count = 9;  // the default stream, and a pool

// A vector clock: for each stream, how many of its operations are known to have happened before.
using Clock = std::array<int64_t, stream_count>;

class Stream;

// A recorded position in a stream's queue.
struct Event {
  Stream* stream = nullptr;  // null until it is recorded
  int64_t position = 0;
  Clock clock{};
  bool is_captured = false;
  double seconds = 0;
  int64_t work = 0;  // queued_work() when it was recorded
};

class Stream {
 public:
  static Stream& with_id(int64_t id);
  static Stream*& current();  // the calling thread's current stream

  [[nodiscard]] int id() const;

  // The work that events or host synchronisations have ordered before this stream's next work.
  [[nodiscard]] Clock clock() const;

  // Advances this stream's clock for a new operation.
  void tick();

  // Runs `task` on the stream's thread, after all earlier work.
  void enqueue(std::function<void()> task);

  // Blocks until the queue is empty. It is internal to the simulator, and changes no clock.
  void drain();

  // A host synchronisation: it is counted, and orders this stream's work before all later work.
  // `what` describes it in a violation's message.
  void synchronize(std::string_view what);

  // A host synchronisation with the work before the event alone.
  static void synchronize(const Event& event);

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
