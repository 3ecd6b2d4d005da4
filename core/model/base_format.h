#pragma once

// Frozen matrices that stay quantised in memory, as lora.base_format and --quantize ask.

#include "core/config.h"
#include "core/model/catalogue.h"

namespace conclave {

// Gives each matrix its format. Only those that no optimizer changes may have one, so `lora` must
// either freeze the model, or belong to one that is not trained.
void assign_formats(const LoraConfig& lora, Catalogue& catalogue);

// The formats in use, the one with most weights first, as in "q4_k and q8_0"; or "bf16" for none.
std::string name_formats(const Catalogue& catalogue);

// For a summary: how many weights each format has, and which matrices were too narrow for the one
// that was asked for. It is empty if nothing is quantised, nor was asked to be.
std::vector<std::string> describe_formats(const LoraConfig& lora, const Catalogue& catalogue);

// Fills `out` with a quantised parameter's whole blocks from element `start` on. They are the
// source's own if it has them. Values that the format cannot hold are an InputError.
void read_quantised(const TensorSource& source, const ParameterInfo& info, int64_t start,
                    std::span<char> out);

// The values that `config`'s model computes with: its quantised matrices are decoded again.
std::shared_ptr<const TensorSource> as_held(std::shared_ptr<const TensorSource> source,
                                            const Config& config);

}  // namespace conclave
