#pragma once

// The model's parameters by name and global shape, whatever the layout. Nothing is allocated.

#include <span>

#include "core/config.h"

namespace conclave {

// Parameters of one kind share a type, a weight decay and a set of replicas.
enum class ParameterKind : std::uint8_t {
  matrix,  // compute type
  router,  // fp32
  vector,  // fp32, no decay
  expert,  // compute type; the first dimension is the expert, and is sharded
};

// The forward pass needs parameters in order of unit. Unit 0 has the embeddings, and all routers
// and vectors, which are small. Each layer's matrices follow, and then the head, as one more layer.
constexpr int64_t layer_unit(int64_t layer) { return layer + 1; }

struct ParameterInfo {
  std::string name;
  std::vector<int64_t> shape;
  ParameterKind kind;
  // At the start, the first `random_count` elements are random and the others are `constant`.
  int64_t random_count;
  float constant;
  int64_t unit;
  // If not, it never has a gradient: it follows the load, and is not counted among the parameters.
  bool is_learned = true;

  [[nodiscard]] int64_t size() const;
};

using Catalogue = std::vector<ParameterInfo>;

Catalogue list_parameters(const ModelConfig& model, const MoeConfig& moe);

std::string layer_prefix(int64_t layer);  // "layers.3."

struct ParameterCounts {
  int64_t total = 0;
  int64_t active = 0;  // per token: everything but the experts that it does not visit
  int64_t in_experts = 0;
};

ParameterCounts count_parameters(const ModelConfig& model, const MoeConfig& moe);

// The arithmetic of a token's matrix products, forward and backward, with attention's masked half
// and recomputing left out.
struct Flops {
  int64_t attention = 0;
  int64_t router = 0;
  int64_t experts = 0;
  int64_t head = 0;

  [[nodiscard]] int64_t total() const { return attention + router + experts + head; }
};

Flops flops_per_token(const ModelConfig& model, const MoeConfig& moe);

// Somewhere that parameter values can be read from, in any pieces.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // Elements [start, start + out.size()) of the flattened tensor.
  virtual void read(const std::string& name, int64_t start, std::span<float> out) const = 0;
};

// Initial values, as a function of the seed, the name and the global index.
class RandomWeights final : public TensorSource {
 public:
  RandomWeights(Catalogue catalogue, uint64_t seed)
      : catalogue_(std::move(catalogue)), seed_(seed) {}
  void read(const std::string& name, int64_t start, std::span<float> out) const override;

 private:
  Catalogue catalogue_;
  uint64_t seed_;
};

}  // namespace conclave
