#pragma once

#include <optional>
#include <string>

namespace conclave {

// The body at an HTTP or HTTPS address, or nothing if the server says that there is none.
// A busy server or a dropped connection is tried a few times, and is then a failure. A refusal, or
// a server that cannot be reached at all, is an InputError. `token` may be empty.
std::optional<std::string> download(const std::string& url, const std::string& token,
                                    int64_t most_bytes);

}  // namespace conclave
