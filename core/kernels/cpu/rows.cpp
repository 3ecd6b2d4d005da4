#include <cstring>
#include <numeric>
#include <span>

#include "core/kernels/cpu/kernels.h"

namespace conclave::cpu {
namespace {

constexpr int64_t gathered_rows = 64;

class Rows final : public RowsKernel {
 public:
  explicit Rows(const Routines& simd) : simd_(simd) {}

  Tensor gather_sum(const Tensor& rows, const Tensor& slots) const override {
    Tensor result = rows.new_empty({slots.size(0), rows.size(1)});
    const Matrix source = matrix(rows);
    const Matrix target = matrix(result);
    const auto* slot = pointer<int32_t>(slots);
    const int64_t count = slots.size(1);
    // The hardware prefetches the rest of a long row.
    const int64_t prefetched = std::min<int64_t>(512, source.stride * size_of(source.type));
    parallel_blocks(slots.size(0), gathered_rows, [&](Range block) {
      std::vector<const char*> present(count);
      for (int64_t i = block.begin; i < block.end; ++i) {
        for (int64_t j = (i + 2) * count; j < std::min(i + 3, block.end) * count; ++j) {
          const char* upcoming = source.row(std::max(slot[j], 0));
          for (int64_t at = 0; at < prefetched; at += 64) __builtin_prefetch(upcoming + at, 0, 2);
        }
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

  Tensor gather_decoded(const Weight& table, const Tensor& indices,
                        at::ScalarType type) const override {
    const int64_t width = table.columns();
    Tensor result = allocate(indices, {indices.size(0), width}, type);
    const Matrix source = matrix(table).rows(pointer<int32_t>(indices));
    const Matrix target = matrix(result);
    parallel_blocks(indices.size(0), gathered_rows, [&](Range block) {
      thread_local Scratch storage;
      float* values = storage.reserve(width);
      for (int64_t i = block.begin; i < block.end; ++i) {
        simd_.blocks->decode(source, i, width, values);
        simd_.copy(dense(values, width), target.from(i), 1, width);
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

  SendPlan plan_send(const Tensor& experts, const Tensor& gates, const ExpertTable& table,
                     const Tensor& counts) const override {
    const int64_t tokens = experts.size(0);
    const int64_t k = experts.size(1);
    const int64_t destinations = counts.size(0);
    const auto* chosen = pointer<int32_t>(experts);
    const auto* destination_of = pointer<int32_t>(table.destinations);
    // Each choice's destination, and [1 + P, N] assignments, whose first row is for none.
    std::vector<int32_t> targets(tokens * k);
    std::vector<int32_t> visits((1 + destinations) * tokens);
    for (int64_t token = 0, i = 0; token < tokens; ++token) {
      for (; i < (token + 1) * k; ++i) {
        targets[i] = chosen[i] < 0 ? -1 : destination_of[chosen[i]];
        ++visits[(1 + targets[i]) * tokens + token];
      }
    }
    SendPlan plan = SendPlan::allocate(experts, destinations);
    auto* count = pointer<int32_t>(counts);
    auto* token_in = pointer<int32_t>(plan.tokens);
    auto* slots = pointer<int32_t>(plan.slots);
    // To avoid a branch, every token is written at `row`, which advances only if the token is sent.
    int32_t row = 0;
    for (int64_t destination = 0; destination < destinations; ++destination) {
      const int32_t* own = visits.data() + (1 + destination) * tokens;
      const int32_t first_row = row;
      for (int32_t token = 0; token < tokens; ++token) {
        const int32_t goes = std::min(own[token], 1);
        token_in[row] = token;
        row += goes;
        slots[token * destinations + destination] = row * goes - 1;
      }
      count[2 * destination] = row - first_row;
      count[2 * destination + 1] = std::reduce(own, own + tokens);
    }
    if (!gates.defined()) return {};

    const auto* number_of = pointer<int32_t>(table.numbers);
    const auto* gate = pointer<float>(gates);
    auto* sent_expert = pointer<int32_t>(plan.experts);
    auto* sent_gate = pointer<float>(plan.gates);
    for (int64_t destination = 0; destination < destinations; ++destination) {
      for (int32_t left = count[2 * destination]; left > 0; --left, ++token_in) {
        for (int64_t i = *token_in * k; i < (*token_in + 1) * k; ++i) {
          const int32_t number = number_of[std::max(chosen[i], 0)];
          *sent_expert++ = targets[i] == destination ? number : -1;
          *sent_gate++ = gate[i];
        }
      }
    }
    return plan;
  }

  Tensor sort_choices(const Tensor& experts, const Tensor& order) const override {
    const std::span chosen(pointer<int32_t>(experts), experts.numel());
    const auto* position = pointer<int32_t>(order);
    std::vector<int32_t> next(order.numel());
    for (const int32_t expert : chosen) {
      if (expert >= 0) ++next[position[expert]];
    }
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    Tensor slots = experts.new_empty(experts.sizes());
    auto* slot = pointer<int32_t>(slots);
    for (const int32_t expert : chosen) *slot++ = expert < 0 ? -1 : next[position[expert]]++;
    return slots;
  }

 private:
  const Routines& simd_;
};

}  // namespace

std::shared_ptr<const RowsKernel> make_rows(const Routines& simd) {
  return std::make_shared<Rows>(simd);
}

}  // namespace conclave::cpu
