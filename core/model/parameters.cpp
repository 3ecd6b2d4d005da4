#include "core/model/parameters.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <set>

#include "core/model/base_format.h"
#include "core/util/error.h"
#include "core/util/portable.h"

namespace conclave {
namespace {

constexpr int64_t alignment = 64;  // elements

// Appends the local part of a parameter at `offset`, and returns its size.
int64_t place(const ParameterInfo& info, int64_t offset, const Storage& storage, Bucket& bucket) {
  View& view =
      bucket.views.emplace_back(View{info.name, offset, info.shape, info.projections, info.format});
  if (info.format) view.shape.back() = bytes_of(*info.format, view.shape.back());
  const int64_t size = c10::multiply_integers(view.shape);
  if (info.kind != ParameterKind::expert) {
    bucket.segments.push_back({info.name, 0, offset, size});
    return size;
  }
  const std::vector<int64_t>& experts = storage.experts[info.unit - layer_unit(0)];
  const int64_t each = size / info.shape[0];
  view.shape[0] = std::ssize(experts);
  for (int64_t i = 0; i < std::ssize(experts); ++i) {
    if (i > 0 && experts[i] == experts[i - 1] + 1) {
      bucket.segments.back().size += each;
    } else {
      bucket.segments.push_back({info.name, experts[i] * each, offset + i * each, each});
    }
  }
  return each * std::ssize(experts);
}

BucketKey key_of(const ParameterInfo& info) {
  return {info.unit,         info.kind,      info.is_frozen,
          info.spans_stages, info.optimizer, info.format.has_value()};
}

// A slice of a bucket may begin and end within a block, so whole blocks are read, and then cut.
void load_blocks(const TensorSource& source, const ParameterInfo& info, const Segment& segment,
                 const Tensor& bucket) {
  const ElementType format = info.format.value();
  const int64_t block = bytes_of(format);
  const int64_t end = segment.start + segment.size;
  const Tensor buffer = at::empty({bytes_of(format, 1 << 20)}, at::kByte);
  for (int64_t first = segment.start / block * block; first < end; first += buffer.numel()) {
    const int64_t count = std::min(buffer.numel(), round_up(end, block) - first);
    read_quantised(source, info, elements_in(format, first),
                   std::span(static_cast<char*>(buffer.data_ptr()), count));
    const int64_t from = std::max(first, segment.start);
    const int64_t size = std::min(first + count, end) - from;
    bucket.narrow(0, segment.offset + from - segment.start, size)
        .copy_(buffer.narrow(0, from - first, size));
  }
}

}  // namespace

Tensor View::in(const Tensor& flat) const {
  return flat.defined() ? flat.narrow(0, offset, c10::multiply_integers(shape)).view(shape) : flat;
}

std::vector<Segment> Bucket::segments_in(int64_t begin, int64_t count) const {
  begin += start;
  std::vector<Segment> parts;
  for (const Segment& segment : segments) {
    const int64_t first = std::max(begin, segment.offset);
    const int64_t end = std::min(begin + count, segment.offset + segment.size);
    if (first >= end) continue;
    parts.push_back(
        {segment.name, segment.start + first - segment.offset, first - begin, end - first});
  }
  return parts;
}

Parameters::Parameters(Catalogue catalogue, Storage storage)
    : catalogue_(std::move(catalogue)), storage_(std::move(storage)) {
  std::set<BucketKey> keys;
  for (const ParameterInfo& info : catalogue_) keys.insert(key_of(info));
  for (const BucketKey& key : keys) buckets_.push_back(allocate_bucket(key));
}

Bucket Parameters::allocate_bucket(const BucketKey& key) {
  Bucket bucket{key};
  for (const ParameterInfo& info : catalogue_) {
    if (key_of(info) == key)
      bucket.size += round_up(place(info, bucket.size, storage_, bucket), alignment);
  }
  const ParameterKind kind = key.kind;
  bucket.size = round_up(bucket.size, alignment * storage_.divisible_by);
  const bool narrow = kind == ParameterKind::matrix || kind == ParameterKind::expert;
  const BucketSlice slice = !narrow || key.spans_stages     ? BucketSlice{}
                            : kind == ParameterKind::expert ? storage_.of_experts
                                                            : storage_.of_matrices;
  const int64_t kept = bucket.size / slice.count;
  bucket.start = slice.index * kept;
  const at::TensorOptions fp32 = at::device(storage_.device).dtype(at::kFloat);
  const at::ScalarType type = key.is_quantised ? at::kByte : storage_.compute_type;
  bucket.value = at::zeros({kept}, narrow ? fp32.dtype(type) : fp32);
  for (const View& view : bucket.views) weights_[view.name].format = view.format;
  if (storage_.trainable && !key.is_frozen) {
    if (key.is_quantised) fail(bucket.views[0].name, " is quantised, and cannot be trained");
    bucket.grad = at::zeros({kept}, storage_.has_exact_gradients ? fp32.dtype(at::kDouble) : fp32);
  }
  bind(bucket, &Weight::value, bucket.is_sharded() ? Tensor() : bucket.value);
  bind(bucket, &Weight::grad, bucket.is_sharded() ? Tensor() : bucket.grad);
  return bucket;
}

void Parameters::bind(const Bucket& bucket, Tensor Weight::* field, const Tensor& whole) {
  const Tensor& own = field == &Weight::value ? bucket.value : bucket.grad;
  for (const View& view : bucket.views) {
    weights_[view.name].*field =
        whole.defined() || !own.defined() ? view.in(whole) : own[0].expand(view.shape);
  }
}

void Parameters::replace_experts(int64_t layer, std::vector<int64_t> experts,
                                 const std::function<void(const Bucket&, const Bucket&)>& fill) {
  storage_.experts[layer] = std::move(experts);
  for (Bucket& bucket : buckets_) {
    if (bucket.unit != layer_unit(layer) || bucket.kind != ParameterKind::expert) continue;
    const Bucket old = std::exchange(bucket, allocate_bucket(bucket));
    fill(old, bucket);
  }
}

const Weight& Parameters::at(const std::string& name) const {
  const auto found = weights_.find(name);
  if (found == weights_.end()) fail("the model has no parameter ", name);
  return found->second;
}

const Weight& Parameters::at_if(bool is_declared, const std::string& name) const {
  static const Weight absent;
  if (is_declared) return at(name);
  if (weights_.contains(name)) fail("the model has a parameter ", name, " that its layer ignores");
  return absent;
}

void Parameters::load_bucket(const TensorSource& source, const Bucket& bucket) const {
  const std::vector<Segment> segments = bucket.segments_in(0, bucket.value.numel());
  if (bucket.is_quantised) {
    for (const Segment& segment : segments)
      load_blocks(source, info(segment.name), segment, bucket.value);
    return;
  }
  read_segments(source, "", segments, [&](int64_t offset, const Tensor& piece) {
    bucket.value.narrow(0, offset, piece.numel()).copy_(piece);
  });
}

void Parameters::load(const TensorSource& source) const {
  for (const Bucket& bucket : buckets_) load_bucket(source, bucket);
}

void Parameters::load_frozen(const TensorSource& source) const {
  for (const Bucket& bucket : buckets_) {
    if (bucket.is_frozen) load_bucket(source, bucket);
  }
}

void read_segments(const TensorSource& source, const std::string& prefix,
                   const std::vector<Segment>& segments,
                   const std::function<void(int64_t offset, const Tensor& piece)>& take) {
  constexpr int64_t piece = int64_t{1} << 18;
  const Tensor buffer = at::empty({piece}, at::kFloat);
  for (const Segment& segment : segments) {
    for (int64_t done = 0; done < segment.size; done += piece) {
      const int64_t count = std::min(piece, segment.size - done);
      source.read(prefix + segment.name, segment.start + done,
                  std::span(pointer<float>(buffer), count));
      take(segment.offset + done, buffer.narrow(0, 0, count));
    }
  }
}

}  // namespace conclave
