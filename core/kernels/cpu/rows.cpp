#include <cstring>

#include "core/kernels/cpu/kernels.h"

namespace conclave::cpu {
namespace {

constexpr int64_t block_rows = 64;

class Rows final : public RowsKernel {
 public:
  explicit Rows(const Routines& simd) : simd_(simd) {}

  Tensor gather_sum(const Tensor& rows, const Tensor& slots) const override {
    Tensor result = rows.new_empty({slots.size(0), rows.size(1)});
    const Matrix source = matrix(rows);
    const Matrix target = matrix(result);
    const auto* slot = pointer<int32_t>(slots);
    const int64_t count = slots.size(1);
    parallel_blocks(slots.size(0), block_rows, [&](Range block) {
      std::vector<const char*> present(count);
      for (int64_t i = block.begin; i < block.end; ++i) {
        int64_t found = 0;
        for (int64_t j = i * count; j < (i + 1) * count; ++j) {  // branchless: -1 is unpredictable
          present[found] = source.row(std::max(slot[j], 0));
          found += slot[j] >= 0 ? 1 : 0;
        }
        if (found == 1) {
          std::memcpy(target.row(i), present[0], source.stride * size_of(source.type));
        } else {
          simd_.gather_sum(present.data(), found, source.type, source.stride, target.row(i));
        }
      }
    });
    return result;
  }

  // Work is split by column, because several rows may add to the same target row.
  void scatter_add(const Tensor& rows, const Tensor& indices, const Tensor& target) const override {
    const Matrix source = matrix(rows);
    const Matrix sums = matrix(target).rows(pointer<int32_t>(indices));
    const int64_t count = rows.size(0);
    parallel_blocks(source.stride, 128, [&](Range columns) {
      for (int64_t i = 0; i < count; ++i) {
        simd_.add(source.from(i, columns.begin), sums.from(i, columns.begin), columns.size());
      }
    });
  }

  SendPlan plan_send(const Tensor& experts, const Tensor& table,
                     int64_t destinations) const override {
    const int64_t tokens = experts.size(0);
    const int64_t k = experts.size(1);
    const auto* chosen = pointer<int32_t>(experts);
    const auto* place_of = pointer<int64_t>(table) + 1;
    std::vector<int32_t> visits((destinations + 1) * tokens);
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t j = 0; j < k; ++j) ++visits[place_of[chosen[token * k + j]] * tokens + token];
    }
    SendPlan plan{.counts = table.new_empty({destinations, 2}),
                  .tokens = experts.new_empty({tokens * std::min(destinations, k) + 1, 1}),
                  .slots = experts.new_empty({tokens, destinations})};
    auto* counts = pointer<int64_t>(plan.counts);
    auto* token_in = pointer<int32_t>(plan.tokens);
    auto* slots = pointer<int32_t>(plan.slots);
    // To avoid a branch, every token is written at `row`, which advances only if the token is sent.
    // That is why `plan.tokens` has one extra row.
    int32_t row = 0;
    for (int64_t place = 0; place < destinations; ++place) {
      const int64_t first_row = row;
      int64_t assignments = 0;
      for (int32_t token = 0; token < tokens; ++token) {
        const int32_t goes = std::min(visits[place * tokens + token], 1);
        assignments += visits[place * tokens + token];
        token_in[row] = token;
        row += goes;
        slots[token * destinations + place] = row * goes - 1;
      }
      counts[2 * place] = row - first_row;
      counts[2 * place + 1] = assignments;
    }
    return plan;
  }

 private:
  const Routines& simd_;
};

}  // namespace

std::shared_ptr<const RowsKernel> make_rows(const Routines& simd) {
  return std::make_shared<Rows>(simd);
}

}  // namespace conclave::cpu
