#pragma once

#include "core/config.h"
#include "core/kernels/device.h"
#include "core/kernels/ops/token_blocks.h"
#include "core/model/parameters.h"
#include "parallel/topology/mesh.h"

namespace conclave {

// What a rank computes with, once the ranks have connected. Every model is built from one, so no
// rank can choose an element type of its own. The device and the mesh must outlive it.
struct Runtime {
  Runtime(const Config& config, const Device& device, const Mesh& mesh, at::ScalarType compute_type,
          const GpuOptions& gpu = {})
      : device(device),
        mesh(mesh),
        compute_type(compute_type),
        gpu(gpu),
        kernels(in_token_blocks(config.parallel.reproducible
                                    ? device.reproducible_kernels(gpu)
                                    : device.kernels(config.train.kernels, gpu),
                                config.token_block(!device.location().is_cpu()))),
        reproducible(config.parallel.reproducible),
        spare_experts(std::max<int64_t>(0, config.parallel.spare_experts)) {}

  // The ranks that hold the same parameters of this kind as this rank does.
  [[nodiscard]] const std::shared_ptr<Communicator>& replicas_of(ParameterKind kind) const {
    return kind == ParameterKind::expert ? mesh.expert_replicas : mesh.dense_replicas;
  }
  [[nodiscard]] const std::shared_ptr<Communicator>& replicas_of(const Bucket& bucket) const {
    return bucket.spans_stages ? mesh.tied_replicas : replicas_of(bucket.kind);
  }

  const Device& device;
  const Mesh& mesh;
  at::ScalarType compute_type;  // the same on every rank of the mesh
  GpuOptions gpu;
  Kernels kernels;
  bool reproducible;
  int64_t spare_experts;  // slots in each layer; a job sets it, if the key is auto
};

}  // namespace conclave
