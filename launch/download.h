#pragma once

#include <optional>
#include <string>

namespace conclave {

// The body at an HTTP or HTTPS address, or nothing if the server says that there is none.
// Any other failure is an InputError. `token` may be empty.
std::optional<std::string> download(const std::string& url, const std::string& token,
                                    int64_t most_bytes);

}  // namespace conclave
