#pragma once

#include <array>

namespace conclave {

// AdamW keeps these tensors for each parameter. A checkpoint names them prefix + parameter.
constexpr std::array adamw_state_prefixes{"first_moment.", "second_moment."};

}  // namespace conclave
