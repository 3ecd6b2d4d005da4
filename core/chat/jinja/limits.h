#pragma once

// A template comes with a downloaded model, so everything that it can spend is bounded. The bounds
// count work and never time, so a template behaves alike on every host.

#include <cstdint>

#include "core/util/error.h"

namespace conclave::jinja {

constexpr size_t largest_source = size_t{1} << 20;
constexpr size_t largest_text = size_t{64} << 20;  // of a string, and of the output
constexpr size_t largest_list = size_t{1} << 20;
constexpr int deepest_syntax = 200;
constexpr int deepest_value = 100;
constexpr int deepest_evaluation = 600;
constexpr int64_t most_steps = 30'000'000;  // in one rendering

// A fault in a template, to which Template adds the line.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Fault(concat(parts...));
}

inline void check_text_size(size_t bytes) {
  if (bytes > largest_text) refuse("a text is longer than ", largest_text >> 20, " MiB");
}

// Counts steps. One is an expression, a statement, an item of a list, or 16 bytes of text.
class Budget {
 public:
  explicit Budget(int64_t limit = most_steps) : limit_(limit) {}

  void spend(size_t steps) {
    spent_ += static_cast<int64_t>(steps);
    if (spent_ > limit_) refuse("rendering takes more than ", with_commas(limit_), " steps");
  }
  void spend_on_text(size_t bytes) { spend(bytes / 16); }
  [[nodiscard]] int64_t spent() const { return spent_; }

 private:
  int64_t limit_;
  int64_t spent_ = 0;
};

// Counts one level of recursion while it lives, and refuses to go beyond `most`.
class Nesting {
 public:
  Nesting(int& depth, int most) : depth_(depth) {
    if (depth_ >= most) refuse("this is nested more than ", most, " levels deep");
    ++depth_;
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace conclave::jinja
