#pragma once

// The model's parameters by name and global shape, whatever the layout. Nothing is allocated.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/elements/element_type.h"
#include "core/options.h"

namespace conclave {

// Parameters of one kind share an element type, a weight decay and a group of replicas.
enum class ParameterKind : std::uint8_t {
  matrix,  // compute type
  router,  // fp32; also other small matrices, such as a convolution's taps
  vector,  // fp32, no weight decay
  expert,  // compute type; the first dimension is the expert, and is sharded over the ranks
};

// A unit, as in FSDP, is a set of parameters that are gathered and reduced together. The forward
// pass needs them in order. Unit 0 has the embeddings, and all routers and vectors, which are
// small. Each layer's matrices are one unit, and the head is the unit of one more layer.
constexpr int64_t layer_unit(int64_t layer) { return layer + 1; }

// Consecutive layers of a model: all of it, or one pipeline stage. Layer 0 brings the embeddings.
// A part that has the head may have no layer.
struct ModelPart {
  int64_t first_layer;
  int64_t end_layer;
  bool has_head;
  // The share of the head's targets that the first stage trains on, for the last. All parts of a
  // model have the same.
  double lent_head = 0;

  [[nodiscard]] bool has_embedding() const { return first_layer == 0; }
  [[nodiscard]] bool helps_with_head() const { return has_embedding() && lent_head > 0; }
  [[nodiscard]] bool has_layer(int64_t layer) const {
    return layer >= first_layer && layer < end_layer;
  }
  [[nodiscard]] bool has_unit(int64_t unit) const {
    if (unit == 0) return has_embedding();
    return has_layer(unit - 1) || (has_head && unit == layer_unit(end_layer));
  }
  bool operator==(const ModelPart&) const = default;
};

// Consecutive rows of a fused parameter that are a projection of their own, such as the queries
// within `qkv`. For experts they are rows of each expert's matrix. A name may recur, once for each
// head.
struct ParameterPart {
  std::string name;
  int64_t rows;
  bool is_training_only = false;  // if so, exports leave it out
};

// Whether a parameter is the model's own, or one that LoRA adds to a frozen matrix.
enum class ParameterRole : std::uint8_t { base, adapter_a, adapter_b, token_rows };

// An element's initial value, from the parameter's random key and the element's global index.
using Initialiser = std::function<float(uint64_t key, int64_t index)>;

// Normal, with a deviation of 0.02.
float small_normal(uint64_t key, int64_t index);
Initialiser filled_with(float value);

struct ParameterInfo {
  std::string name;
  std::vector<int64_t> shape;
  ParameterKind kind;
  int64_t unit;
  std::vector<ParameterPart> parts;  // they cover all rows; a plain parameter has one, unnamed
  Initialiser initial;
  ParameterRole role = ParameterRole::base;
  // If false it is a buffer, in PyTorch's sense: saved, but with no gradient, and not counted.
  bool is_learned = true;
  bool is_frozen = false;  // it has no gradient or optimizer state, and checkpoints leave it out
  bool is_projection = false;      // a matrix of a mixer or of an MLP, or a factor of one's adapter
  bool belongs_to_router = false;  // it has a row for each expert, and decides which are chosen
  bool is_norm = false;            // the weight of an RMSNorm
  bool is_zero_centered = false;   // it acts as 1 + its value

  // Its format in memory, if it is quantised, and whether those bytes are its publisher's own.
  std::optional<ElementType> format;
  bool is_published = false;

  // How LoRA could adapt it, and what it has been given.
  LoraTarget lora_target = LoraTarget::none;  // the entry of lora.targets that gives it an adapter
  bool has_adapter_per_part = false;
  std::optional<float> adapter_scale;
  std::vector<int64_t> trained_rows;  // sorted: those that a parameter of token rows replaces

  int64_t used_in = 0;        // the unit of the layer that reads it, even if it is kept in unit 0
  bool spans_stages = false;  // the first and the last pipeline stage both hold it
  // The rows of each linear map in it, if it is a trained matrix of a block.
  std::vector<int64_t> projections;
  OptimizerName optimizer = OptimizerName::adamw;

  [[nodiscard]] int64_t size() const;
  [[nodiscard]] bool has_adapter() const { return adapter_scale.has_value(); }
};

using Catalogue = std::vector<ParameterInfo>;

// Fails if there is no parameter of that name.
const ParameterInfo& find_parameter(const Catalogue& catalogue, const std::string& name);

// Appends a layer's parameters to a catalogue, each named `prefix` + name. A reference that a
// method returns is valid until the next call.
struct Declarer {
  Catalogue& catalogue;
  std::string prefix;
  int64_t unit;

  // It starts out as `small_normal`.
  ParameterInfo& matrix(const std::string& name, std::vector<int64_t> shape,
                        std::vector<ParameterPart> parts = {},
                        ParameterKind kind = ParameterKind::matrix) const;

  // One of a mixer's matrices.
  ParameterInfo& projection(const std::string& name, std::vector<int64_t> shape,
                            std::vector<ParameterPart> parts = {}) const {
    ParameterInfo& info = matrix(name, std::move(shape), std::move(parts));
    info.is_projection = true;
    info.lora_target = LoraTarget::attention;
    return info;
  }

  // It starts out as `value` everywhere.
  ParameterInfo& vector(const std::string& name, int64_t size, float value,
                        std::vector<ParameterPart> parts = {}) const;

  // The weight of an RMSNorm, which model.zero_centered_norms applies to.
  void norm(const std::string& name, int64_t size) const { vector(name, size, 1).is_norm = true; }
};

// Anything that parameter values can be read from, in pieces of any size.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // Reads elements [start, start + out.size()) of the flattened tensor.
  virtual void read(const std::string& name, int64_t start, std::span<float> out) const = 0;

  // If the tensor is stored in this quantised format, it fills `out` with the whole blocks from
  // element `start` on, and returns true.
  virtual bool read_blocks(const std::string& /*name*/, ElementType /*format*/, int64_t /*start*/,
                           std::span<char> /*out*/) const {
    return false;
  }
};

// Initial values, as a function of the seed, the parameter's name and the global index.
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
