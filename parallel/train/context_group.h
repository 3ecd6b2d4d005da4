#pragma once

#include "core/model/token_share.h"
#include "parallel/comm/messages.h"

namespace conclave {

// The ranks that share each micro-batch, as the model's link between its shares.
class ContextGroup final : public ContextLink {
 public:
  explicit ContextGroup(Communicator& group) : group_(group) {}

  [[nodiscard]] int64_t index() const override { return group_.rank(); }
  [[nodiscard]] int64_t count() const override { return group_.size(); }

  void exchange(const std::vector<Message>& sent,
                const std::vector<Message>& received) const override {
    Messages messages(group_);
    for (const auto& [rank, rows] : sent) messages.send(rank, rows);
    for (const auto& [rank, rows] : received) messages.receive(rank, rows);
    messages.start()->wait();
  }

  [[nodiscard]] Tensor gather(const Tensor& own) const override {
    std::vector<int64_t> shape{count()};
    shape.insert(shape.end(), own.sizes().begin(), own.sizes().end());
    Tensor all = own.new_empty(shape);
    all[index()].copy_(own);
    group_.all_gather(all.flatten())->wait();
    return all;
  }

 private:
  Communicator& group_;
};

}  // namespace conclave
