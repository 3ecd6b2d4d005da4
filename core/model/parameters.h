#pragma once

#include <map>

#include "core/kernels/tensor.h"
#include "core/model/catalogue.h"

namespace conclave {

// A run of one parameter's elements, and where a flat buffer keeps it.
struct Segment {
  std::string name;
  int64_t start;   // in the flattened global tensor
  int64_t offset;  // in the buffer
  int64_t size;
};

// The part of a parameter that this process holds.
struct View {
  std::string name;
  int64_t offset;
  std::vector<int64_t> shape;

  // In a tensor that is laid out like its bucket; undefined if that is.
  [[nodiscard]] Tensor in(const Tensor& flat) const;
};

// All parameters of one unit and kind, end to end. The gaps that align them stay zero.
struct Bucket {
  int64_t unit;
  ParameterKind kind;
  Tensor value;
  Tensor grad;  // undefined unless the parameters are trainable
  std::vector<View> views;
  std::vector<Segment> segments;

  // The segments' parts within [begin, begin + size), with offsets counted from `begin`.
  [[nodiscard]] std::vector<Segment> segments_in(int64_t begin, int64_t size) const;
};

struct Storage {
  at::Device device;
  at::ScalarType compute_type;
  std::vector<std::vector<int64_t>> experts;  // by layer: global numbers, in local order
  bool trainable;
  int64_t divisible_by = 1;  // every bucket can be cut into this many equal, aligned parts
  bool has_exact_gradients = false;
};

// The parameters that this process holds, as views of flat buffers. They start at zero.
class Parameters {
 public:
  Parameters(Catalogue catalogue, Storage storage);

  // Undefined if the model has no such parameter.
  [[nodiscard]] Weight operator[](const std::string& name) const;
  // In order of unit.
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }

  void load(const TensorSource& source) const;

  // Makes a layer's expert bucket anew, for other experts. Earlier views keep the old one.
  const Bucket& replace_experts(int64_t layer, std::vector<int64_t> experts);

 private:
  Bucket allocate_bucket(int64_t unit, ParameterKind kind);

  Catalogue catalogue_;
  Storage storage_;
  std::vector<Bucket> buckets_;
  std::map<std::string, Weight> weights_;
};

// Fills the segments of a flat tensor, on any device, from the tensors named prefix + name.
void read_segments(const TensorSource& source, const std::string& prefix,
                   const std::vector<Segment>& segments, const Tensor& target);

}  // namespace conclave
