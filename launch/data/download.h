#pragma once

#include <optional>
#include <string>

namespace conclave {

// Returns the body at an HTTP or HTTPS URL, or nullopt for a 404. A busy server or a dropped
// connection is retried a few times, and is then a std::runtime_error. A rejected request, or an
// unreachable server, is an InputError. `token` is a bearer token, and may be empty.
std::optional<std::string> download(const std::string& url, const std::string& token,
                                    int64_t most_bytes);

}  // namespace conclave
