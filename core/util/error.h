#pragma once

#include <stdexcept>

#include "core/util/text.h"

namespace conclave {

// The user's input is wrong. The message names the file or key. The exit status is 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws an InputError whose message is the concatenated parts.
template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw InputError(concat(parts...));
}

// Throws a std::runtime_error, for a failure that is not caused by input. The exit status is 1.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(concat(parts...));
}

}  // namespace conclave
