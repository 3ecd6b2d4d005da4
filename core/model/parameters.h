#pragma once

#include <map>

#include "core/kernels/tensor.h"
#include "core/model/catalogue.h"

namespace conclave {

// Consecutive elements of one parameter, and their place in a flat buffer. Here and below, the
// elements of a quantised parameter are its bytes.
struct Segment {
  std::string name;
  int64_t start;   // in the flattened global tensor
  int64_t offset;  // in the buffer
  int64_t size;
};

// The part of a parameter that this rank holds, and its place in its bucket.
struct View {
  std::string name;
  int64_t offset;
  std::vector<int64_t> shape;
  std::vector<int64_t> projections;  // as in ParameterInfo
  std::optional<ElementType> format;

  // The parameter as a view of `flat`, which is laid out like its bucket. Undefined if `flat` is.
  [[nodiscard]] Tensor in(const Tensor& flat) const;
};

// What the parameters of one bucket have in common.
struct BucketKey {
  int64_t unit;
  ParameterKind kind;
  bool is_frozen;
  bool spans_stages;
  OptimizerName optimizer;
  bool is_quantised;

  auto operator<=>(const BucketKey&) const = default;
};

// Parameters in one flat buffer. The padding that aligns them stays zero. Of a sharded bucket, the
// rank keeps only a slice.
struct Bucket : BucketKey {
  int64_t size;   // of the whole bucket
  int64_t start;  // of `value` and `grad` within it
  Tensor value;
  Tensor grad;  // undefined if they are frozen, or not trainable
  std::vector<View> views;
  std::vector<Segment> segments;

  [[nodiscard]] bool is_sharded() const { return value.numel() < size; }
  // The segments' parts within [begin, begin + count) of `value`, with offsets counted from
  // `begin`.
  [[nodiscard]] std::vector<Segment> segments_in(int64_t begin, int64_t count) const;
};

// One of several equal slices of a bucket.
struct BucketSlice {
  int64_t index = 0;
  int64_t count = 1;
};

// Where and how a rank keeps its parameters.
struct Storage {
  at::Device device;
  at::ScalarType compute_type;
  std::vector<std::vector<int64_t>> experts;  // by layer: the global numbers of this rank's experts
  bool trainable;
  int64_t divisible_by = 1;          // every bucket can be cut into this many equal, aligned parts
  bool has_exact_gradients = false;  // fixed-point sums, for parallel.reproducible
  // What is kept of matrices and of experts. Routers, vectors and what spans stages stay whole.
  BucketSlice of_matrices;
  BucketSlice of_experts;
};

// Lets a model with adapters act as its base, in passes with no gradient.
struct AdapterSwitch {
  bool is_off = false;
  std::map<std::string, Tensor> base_rows;  // by matrix: what lora.tokens' rows have replaced
};

// The parameters that this rank holds, as views of flat buffers. They start at zero.
class Parameters {
 public:
  Parameters(Catalogue catalogue, Storage storage);

  // Fails if there is no such parameter. The reference stays valid, and follows the parameter
  // when it moves to other memory.
  [[nodiscard]] const Weight& at(const std::string& name) const;
  // For a parameter that an option adds: an undefined Weight unless `is_declared`. It fails if that
  // disagrees with the catalogue, so a misspelt name cannot switch the option off.
  [[nodiscard]] const Weight& at_if(bool is_declared, const std::string& name) const;
  [[nodiscard]] const ParameterInfo& info(const std::string& name) const {
    return find_parameter(catalogue_, name);
  }

  // The buckets, in order of unit.
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }

  [[nodiscard]] AdapterSwitch& adapter_switch() const { return adapter_switch_; }
  [[nodiscard]] at::Device device() const { return storage_.device; }
  [[nodiscard]] at::ScalarType compute_type() const { return storage_.compute_type; }

  // Points the values or the gradients of a sharded bucket's Weights into a buffer of the whole
  // bucket. With an undefined one they have their shapes but no memory, as they do at first.
  void bind(const Bucket& bucket, Tensor Weight::* field, const Tensor& whole);

  void load(const TensorSource& source) const;
  void load_frozen(const TensorSource& source) const;

  // Allocates a layer's expert buckets again, filled with zeros, for another set of experts.
  void replace_experts(int64_t layer, std::vector<int64_t> experts,
                       const std::function<void(const Bucket& old, const Bucket& fresh)>& fill);

 private:
  Bucket allocate_bucket(const BucketKey& key);
  void load_bucket(const TensorSource& source, const Bucket& bucket) const;

  Catalogue catalogue_;
  Storage storage_;
  std::vector<Bucket> buckets_;
  std::map<std::string, Weight> weights_;
  mutable AdapterSwitch adapter_switch_;
};

// Reads the segments from the tensors named prefix + name, and hands them to `take` in pieces, each
// with its offset in the flat buffer.
void read_segments(const TensorSource& source, const std::string& prefix,
                   const std::vector<Segment>& segments,
                   const std::function<void(int64_t offset, const Tensor& piece)>& take);

}  // namespace conclave
