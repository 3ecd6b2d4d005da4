#pragma once

// LoRA: a frozen matrix W acts as W + scale·B·A, and only A and B are trained.

#include <memory>

#include "core/config.h"
#include "core/model/catalogue.h"

namespace conclave {

// What follows a matrix's name in the names of its adapter's A, [any experts, count · rank, in],
// and B, [any experts, out, rank].
constexpr std::string_view a_suffix = ".lora_a";
constexpr std::string_view b_suffix = ".lora_b";
// And after the embeddings' or the head's name: the rows of lora.tokens, which replace the frozen
// ones.
constexpr std::string_view rows_suffix = ".lora_rows";

// The rows of a matrix that each of its `count` adapters has. Fused queries, keys and values have
// one each, and any other matrix has one in all.
std::vector<int64_t> adapter_rows(const ParameterInfo& matrix);

// Which of them has this row.
int64_t adapter_of_row(const ParameterInfo& matrix, int64_t row);

// Freezes every parameter, and appends the adapters of the matrices that `lora` targets, and the
// rows of its tokens. Layers learn of them from the catalogue. Without a rank it does nothing.
void add_adapters(const LoraConfig& lora, Catalogue& catalogue);

// A model with adapters, which come from one source and the frozen weights from another.
std::shared_ptr<const TensorSource> with_adapters(std::shared_ptr<const TensorSource> base,
                                                  std::shared_ptr<const TensorSource> adapters);

// The model at the start of its LoRA run, when it computes the same as `base`.
std::shared_ptr<const TensorSource> with_new_adapters(
    const std::shared_ptr<const TensorSource>& base, const Config& config);

// The weights of the model without adapters that computes the same as `adapted`, which is
// `config`'s.
std::shared_ptr<const TensorSource> merge_adapters(std::shared_ptr<const TensorSource> adapted,
                                                   const Config& config);

}  // namespace conclave
