#pragma once

#include <memory>

#include "core/kernels/ops/adamw.h"
#include "core/kernels/ops/attention.h"
#include "core/kernels/ops/experts.h"
#include "core/kernels/ops/gate.h"
#include "core/kernels/ops/head.h"
#include "core/kernels/ops/linear.h"
#include "core/kernels/ops/logits.h"
#include "core/kernels/ops/muon.h"
#include "core/kernels/ops/norm.h"
#include "core/kernels/ops/recurrent.h"
#include "core/kernels/ops/router.h"
#include "core/kernels/ops/rows.h"

namespace conclave {

// One implementation of every fused operation. ops/ has their contracts. Each is written three
// times: plainly in reference/, which is the one to read first, and tuned in cpu/ and in gpu/.
struct Kernels {
  std::string name;
  std::shared_ptr<const LinearKernel> linear;
  std::shared_ptr<const NormKernel> norm;
  std::shared_ptr<const AttentionKernel> attention;
  std::shared_ptr<const GateKernel> gate;
  std::shared_ptr<const RecurrentKernel> recurrent;
  std::shared_ptr<const RouterKernel> router;
  std::shared_ptr<const ExpertsKernel> experts;
  std::shared_ptr<const RowsKernel> rows;
  std::shared_ptr<const HeadKernel> head;
  std::shared_ptr<const LogitsKernel> logits;
  std::shared_ptr<const AdamWKernel> adamw;
  std::shared_ptr<const MuonKernel> muon;
  int64_t token_block = 0;  // as in ops/token_blocks.h; 0 if a micro-batch is one block
};

// Plain ATen on any device, differentiated by autograd: the oracle for the tuned forms.
Kernels reference_kernels();

}  // namespace conclave
