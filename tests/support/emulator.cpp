#include "tests/support/emulator.h"

#include <ATen/ops/from_blob.h>
#include <ucontext.h>

#include <array>
#include <cstring>

#include "core/kernels/gpu/column_major.h"
#include "core/kernels/gpu/kernels.h"
#include "core/util/error.h"

namespace conclave {
namespace {

constexpr int lane_count = 32;

// Runs one lane at a time as far as its next meeting point. Lanes go upwards in even warps and
// downwards in odd ones, so a missing sync shows as a wrong result in one or the other.
class Warp {
 public:
  void run(bool upwards, std::function<void(int)> body) {
    body_ = std::move(body);
    active = this;
    meetings_ = 0;
    for (int lane = 0; lane < lane_count; ++lane) prepare(lane);
    for (finished_ = 0; finished_ == 0; ++meetings_) {
      for (int i = 0; i < lane_count; ++i) {
        lane_ = upwards ? i : lane_count - 1 - i;
        swapcontext(&scheduler_, &contexts_[lane_]);
      }
    }
    if (finished_ != lane_count) fail("the lanes of a warp did not reach the same calls");
  }

  // Every lane's value, once all have offered one.
  template <class Value>
  std::array<Value, lane_count> meet(Value value) {
    auto& offers = offers_[meetings_ % 2];
    std::memcpy(&offers[lane_], &value, sizeof value);
    swapcontext(&contexts_[lane_], &scheduler_);
    std::array<Value, lane_count> values{};
    for (int lane = 0; lane < lane_count; ++lane)
      std::memcpy(&values[lane], &offers[lane], sizeof value);
    return values;
  }

 private:
  static constexpr size_t stack_bytes = size_t{64} << 10;
  static inline Warp* active = nullptr;

  void prepare(int lane) {
    ucontext_t& context = contexts_[lane];
    if (!context.uc_link) getcontext(&context);
    context.uc_stack = {.ss_sp = &stacks_[lane * stack_bytes], .ss_size = stack_bytes};
    context.uc_link = &scheduler_;
    makecontext(&context, run_lane, 0);
  }

  static void run_lane() {
    active->body_(active->lane_);
    ++active->finished_;
  }

  std::function<void(int)> body_;
  std::vector<char> stacks_ = std::vector<char>(lane_count * stack_bytes);
  std::array<ucontext_t, lane_count> contexts_{};
  ucontext_t scheduler_{};
  std::array<std::array<uint64_t, lane_count>, 2> offers_{};
  int lane_ = 0;
  int finished_ = 0;
  int64_t meetings_ = 0;
};

struct Lanes {
  static constexpr int count = lane_count;
  Warp* warp;
  int lane;

  [[nodiscard]] int index() const { return lane; }
  void sync() const { warp->meet(0); }

  template <class Value>
  [[nodiscard]] Value sum(Value value, int team = count) const {
    const auto values = warp->meet(value);
    Value total = 0;
    for (int i = 0; i < team; ++i) total += values[lane - lane % team + i];
    return total;
  }

  template <class Value>
  [[nodiscard]] Value max(Value value) const {
    return std::ranges::max(warp->meet(value));
  }
};

class Emulator final : public gpu::Runner {
 public:
  explicit Emulator(bool has_grouped_product) : has_grouped_product_(has_grouped_product) {}

  void run(const warp::Kernel& kernel, int64_t warps) const override {
    for (int64_t index = warps - 1; index >= 0; --index) {
      warp_.run(index % 2 == 0, [&](int lane) {
        std::visit([&](const auto& body) { body(index, Lanes{&warp_, lane}); }, kernel);
      });
    }
  }

  void multiply(const Tensor& left, const Tensor& right, const Tensor& out,
                bool add) const override {
    const gpu::ColumnMajorProduct product(left, right, out);
    const auto view = [](const gpu::ColumnMajorProduct::Operand& operand, const Tensor& original,
                         int64_t rows, int64_t columns) {
      if (operand.transposed) std::swap(rows, columns);
      if (operand.leading < rows) fail("BLAS refuses a leading dimension below the row count");
      const Tensor stored =
          at::from_blob(operand.data, {rows, columns}, {1, operand.leading}, original.options());
      return operand.transposed ? stored.t() : stored;
    };
    if (left.dtype() != right.dtype() || product.c.transposed) fail("cuBLAS has no such product");
    const Tensor c = view(product.c, out, product.m, product.n);
    const Tensor result = view(product.a, right, product.m, product.k)
                              .to(at::kFloat)
                              .mm(view(product.b, left, product.k, product.n).to(at::kFloat));
    c.copy_(add ? result.add(c) : result);
  }

  [[nodiscard]] bool has_grouped_product() const override { return has_grouped_product_; }

 private:
  bool has_grouped_product_;
  mutable Warp warp_;
};

}  // namespace

Kernels emulated_gpu_kernels(bool has_grouped_product) {
  return gpu::make_kernels(has_grouped_product ? "emulated_sm90" : "emulated_sm80",
                           std::make_shared<Emulator>(has_grouped_product));
}

}  // namespace conclave
