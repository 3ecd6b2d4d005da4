#pragma once

// A backward pass needs no weight gradient to go on, so a pipeline stage can put those products off
// until it would otherwise wait.

#include <functional>
#include <utility>
#include <vector>

namespace conclave {

using DeferredProducts = std::vector<std::function<void()>>;

// While it exists, this thread's `now_or_later` appends to `products`, unless that is null.
class Deferral {
 public:
  explicit Deferral(DeferredProducts* products) : outer_(std::exchange(current(), products)) {}
  ~Deferral() { current() = outer_; }
  Deferral(const Deferral&) = delete;
  Deferral& operator=(const Deferral&) = delete;

  [[nodiscard]] static bool is_active() { return current() != nullptr; }

  // `product` adds to a weight's gradient. It must own its operands, and nothing may change them.
  template <class Product>
  static void now_or_later(Product product) {
    if (!is_active()) return product();
    current()->emplace_back(std::move(product));
  }

 private:
  static DeferredProducts*& current() {
    thread_local DeferredProducts* products = nullptr;
    return products;
  }

  DeferredProducts* outer_;
};

}  // namespace conclave
