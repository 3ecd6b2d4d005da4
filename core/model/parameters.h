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

// All parameters of one kind, end to end. The gaps that align them stay zero.
struct Bucket {
  ParameterKind kind;
  Tensor value;
  Tensor grad;  // fp32; undefined unless the parameters are trainable
  std::vector<Segment> segments;

  // The segments' parts within [begin, begin + size), with offsets counted from `begin`.
  [[nodiscard]] std::vector<Segment> segments_in(int64_t begin, int64_t size) const;
};

struct Storage {
  at::Device device;
  at::ScalarType compute_type;
  std::vector<int64_t> experts;  // global numbers of the experts to allocate, in local order
  bool trainable;
  int64_t divisible_by = 1;  // every bucket can be cut into this many equal, aligned parts
};

// The parameters that this process holds, as views of a few flat buffers. They start at zero.
class Parameters {
 public:
  Parameters(const Catalogue& catalogue, const Storage& storage);

  // Undefined if the model has no such parameter.
  [[nodiscard]] Weight operator[](const std::string& name) const;
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }

  void load(const TensorSource& source) const;

 private:
  std::vector<Bucket> buckets_;
  std::map<std::string, Weight> weights_;
};

// Fills the segments of a flat tensor, on any device, from the tensors named prefix + name.
void read_segments(const TensorSource& source, const std::string& prefix,
                   const std::vector<Segment>& segments, const Tensor& target);

}  // namespace conclave
