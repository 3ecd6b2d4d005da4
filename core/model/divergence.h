#pragma once

#include "core/model/lora/token_rows.h"

namespace conclave {

// Like HeadKernel::run, but each loss is the KL divergence between the student's distribution and
// the teacher's. Only a chunk of the vocabulary is held at a time, so the logits are made twice. If
// one model's vocabulary is padded further than the other's, the rest is left out. The gradient
// goes to any trained rows of `head` too.
HeadResult run_divergence(const Kernels& kernels, const HeadInputs& student,
                          const TokenMatrix& head, const HeadInputs& teacher, const Tensor& scale,
                          Divergence direction);

}  // namespace conclave
