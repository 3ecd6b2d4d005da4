#include "core/model/upcycling.h"

#include <algorithm>

#include "core/model/spec.h"

namespace conclave {
namespace {

class UpcycledWeights final : public TensorSource {
 public:
  UpcycledWeights(std::shared_ptr<const TensorSource> dense, const Config& config)
      : dense_(std::move(dense)), spec_(config), fresh_(initial_weights(config)) {}

  void read(const std::string& name, int64_t start, std::span<float> out) const override {
    const ParameterInfo& info = find_parameter(spec_.parameters, name);
    if (info.belongs_to_router) return fresh_.read(name, start, out);
    const int64_t each = info.size() / (info.kind == ParameterKind::expert ? info.shape[0] : 1);
    for (int64_t at = start % each; !out.empty(); at = 0) {
      const int64_t count = std::min(std::ssize(out), each - at);
      dense_->read(name, at, out.first(count));
      out = out.subspan(count);
    }
  }

 private:
  std::shared_ptr<const TensorSource> dense_;
  ModelSpec spec_;
  RandomWeights fresh_;
};

}  // namespace

std::shared_ptr<const TensorSource> upcycle(std::shared_ptr<const TensorSource> dense,
                                            const Config& config) {
  return std::make_shared<UpcycledWeights>(std::move(dense), config);
}

}  // namespace conclave
