#pragma once

// Which format each tensor of a quantised GGUF file takes. The mixtures are llama.cpp's.

#include "core/formats/families/foreign_tensors.h"

namespace conclave {

// `wanted` is the export's type, where q4_k stands for Q4_K_M. Routers, vectors and biases stay in
// fp32, and a row that is not whole blocks takes the next format.
ElementType type_in_gguf(const ForeignTensor& tensor, ElementType wanted, const Config& config);

// The value of general.file_type.
int64_t gguf_file_type(ElementType type);

}  // namespace conclave
