#pragma once

#include <array>
#include <span>

namespace conclave {

// AdamW keeps these tensors for each parameter. A checkpoint names them prefix + parameter.
inline constexpr std::array adamw_state_prefixes{"first_moment.", "second_moment."};

// Muon keeps only the first: its momentum is a moving average of the gradient too.
constexpr std::span<const char* const> state_prefixes(bool is_orthogonalised) {
  return std::span(adamw_state_prefixes).first(is_orthogonalised ? 1 : 2);
}

}  // namespace conclave
