#include "core/kernels/gpu/heads.h"

#include "core/kernels/gpu/kernels.h"

namespace conclave::gpu {

warp::HeadArgs Heads::arguments(const Tensor& raw, const Weight& norm,
                                const Tensor& inverses) const {
  return {.length = spec_.length,
          .positions = positions_,
          .heads = raw.size(1) / spec_.head_dim,
          .head_dim = spec_.head_dim,
          .rope_dim = spec_.rope.defined() ? spec_.rope.size(1) : 0,
          .qkv_width = spec_.qkv_width(),
          .eps = spec_.eps,
          .rope = array(spec_.rope),
          .gamma = array(norm.value),
          .raw = array(raw),
          .rstd = pointer<float>(inverses)};
}

Heads::Prepared Heads::prepare(const Tensor& raw, const Weight& norm) const {
  const Tensor by_head = raw.unflatten(1, {-1, spec_.head_dim});
  if (!norm.defined() && !spec_.rope.defined()) return {by_head};
  Prepared prepared{raw.new_empty(by_head.sizes())};
  if (norm.defined()) prepared.inverses = allocate(raw, by_head.sizes().slice(0, 2), at::kFloat);
  runner_.run(warp::HeadsForward{arguments(raw, norm, prepared.inverses), array(prepared.heads)},
              raw.size(0));
  return prepared;
}

Tensor Heads::backward(const Prepared& d_queries, const Prepared& d_keys,
                       const Tensor& d_values) const {
  Tensor d_qkv = qkv_.new_empty(qkv_.sizes());
  const std::vector<Tensor> d_raw = d_qkv.split_with_sizes(spec_.widths(), 1);
  const auto undo = [&](int part, const Prepared& d_prepared, const Weight& norm) {
    const Tensor upstream = d_prepared.heads.contiguous().view(raw_[part].sizes());
    runner_.run(warp::HeadsBackward{arguments(raw_[part], norm, d_prepared.inverses),
                                    array(upstream), array(d_raw[part])},
                qkv_.size(0));
    add_gamma_gradient(runner_, raw_[part], upstream, d_prepared.inverses, norm);
  };
  undo(0, d_queries, spec_.query_norm);
  undo(1, d_keys, spec_.key_norm);
  d_raw[2].view(d_values.sizes()).copy_(d_values);
  return d_qkv;
}

}  // namespace conclave::gpu
