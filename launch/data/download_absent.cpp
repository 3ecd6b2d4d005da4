// Stands in for download.cpp in a build without libcurl.

#include "core/util/error.h"
#include "launch/data/download.h"

namespace conclave {

std::optional<std::string> download(const std::string& /*url*/, const std::string& /*token*/,
                                    int64_t /*most_bytes*/) {
  reject("this build has no libcurl");
}

}  // namespace conclave
