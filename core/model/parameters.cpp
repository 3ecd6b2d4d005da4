#include "core/model/parameters.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "core/util/portable.h"

namespace conclave {
namespace {

constexpr int64_t alignment = 64;  // elements

struct View {
  std::string name;
  int64_t offset;
  std::vector<int64_t> shape;
  int64_t size;
};

// Appends the local part of a parameter at `offset`.
View place(const ParameterInfo& info, int64_t offset, const std::vector<int64_t>& experts,
           std::vector<Segment>& segments) {
  if (info.kind != ParameterKind::expert) {
    segments.push_back({info.name, 0, offset, info.size()});
    return {info.name, offset, info.shape, info.size()};
  }
  const int64_t each = info.size() / info.shape[0];
  View view{info.name, offset, info.shape, each * std::ssize(experts)};
  view.shape[0] = std::ssize(experts);
  for (int64_t i = 0; i < std::ssize(experts); ++i) {
    if (i > 0 && experts[i] == experts[i - 1] + 1) {
      segments.back().size += each;
    } else {
      segments.push_back({info.name, experts[i] * each, offset + i * each, each});
    }
  }
  return view;
}

}  // namespace

std::vector<Segment> Bucket::segments_in(int64_t begin, int64_t size) const {
  std::vector<Segment> parts;
  for (const Segment& segment : segments) {
    const int64_t first = std::max(begin, segment.offset);
    const int64_t end = std::min(begin + size, segment.offset + segment.size);
    if (first >= end) continue;
    parts.push_back(
        {segment.name, segment.start + first - segment.offset, first - begin, end - first});
  }
  return parts;
}

Parameters::Parameters(const Catalogue& catalogue, const Storage& storage) {
  using enum ParameterKind;
  for (const ParameterKind kind : {matrix, router, vector, expert}) {
    Bucket& bucket = buckets_.emplace_back(Bucket{.kind = kind});
    std::vector<View> views;
    int64_t size = 0;
    for (const ParameterInfo& info : catalogue) {
      if (info.kind != kind) continue;
      views.push_back(place(info, size, storage.experts, bucket.segments));
      size = round_up(size + views.back().size, alignment);
    }
    size = round_up(size, alignment * storage.divisible_by);
    const at::TensorOptions fp32 = at::device(storage.device).dtype(at::kFloat);
    const bool narrow = kind == matrix || kind == expert;
    bucket.value = at::zeros({size}, narrow ? fp32.dtype(storage.compute_type) : fp32);
    if (storage.trainable) bucket.grad = at::zeros({size}, fp32);
    for (const View& view : views) {
      const auto part = [&](const Tensor& flat) {
        return flat.defined() ? flat.narrow(0, view.offset, view.size).view(view.shape) : Tensor();
      };
      weights_[view.name] = {part(bucket.value), part(bucket.grad)};
    }
  }
}

Weight Parameters::operator[](const std::string& name) const {
  const auto found = weights_.find(name);
  return found == weights_.end() ? Weight{} : found->second;
}

void Parameters::load(const TensorSource& source) const {
  for (const Bucket& bucket : buckets_) read_segments(source, "", bucket.segments, bucket.value);
}

void read_segments(const TensorSource& source, const std::string& prefix,
                   const std::vector<Segment>& segments, const Tensor& target) {
  constexpr int64_t piece = int64_t{1} << 20;
  const Tensor buffer = at::empty({piece}, at::kFloat);
  for (const Segment& segment : segments) {
    for (int64_t done = 0; done < segment.size; done += piece) {
      const int64_t count = std::min(piece, segment.size - done);
      source.read(prefix + segment.name, segment.start + done,
                  std::span(pointer<float>(buffer), count));
      target.narrow(0, segment.offset + done, count).copy_(buffer.narrow(0, 0, count));
    }
  }
}

}  // namespace conclave
