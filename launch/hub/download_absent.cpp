// Stands in for download.cpp in a build without libcurl.

#include "launch/hub/download.h"

namespace conclave {

HttpReply send_request(const HttpRequest& /*request*/) {
  HttpReply reply;
  reply.fault = "this build has no libcurl";
  return reply;
}

}  // namespace conclave
