#pragma once

#include <stdexcept>

#include "core/util/text.h"

namespace conclave {

// Something that the user gave us is wrong. The message names the file or key. Exit status 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw InputError(concat(parts...));
}

// Any other failure. Exit status 1.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(concat(parts...));
}

}  // namespace conclave
