#include "launch/hub/download.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <memory>

#include "core/util/text.h"

namespace conclave {
namespace {

struct Transfer {
  CURL* curl;
  const HttpReceiver& receive;
  HttpReply reply;
  std::exception_ptr error;  // an exception must not pass through libcurl
};

size_t take_header(char* data, size_t /*one*/, size_t count, void* target) {
  Transfer& transfer = *static_cast<Transfer*>(target);
  curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &transfer.reply.status);
  const std::string line(data, count);
  if (const size_t colon = line.find(':'); colon != std::string::npos) {
    std::string value = line.substr(colon + 1);
    value.erase(0, value.find_first_not_of(" \t"));
    value.erase(value.find_last_not_of(" \t\r\n") + 1);
    transfer.reply.headers[lower_case(line.substr(0, colon))] = value;
  }
  return count;
}

size_t take_body(char* data, size_t /*one*/, size_t count, void* target) {
  Transfer& transfer = *static_cast<Transfer*>(target);
  try {
    if (transfer.reply.status / 100 == 2) transfer.receive(transfer.reply, {data, count});
    return count;
  } catch (...) {
    transfer.error = std::current_exception();
    return 0;
  }
}

}  // namespace

HttpReply send_request(const HttpRequest& request) {
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* curl = handle.get();
  Transfer transfer{curl, request.receive, {}, {}};
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.receive ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "conclave");
  curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");  // sizes must be the file's own
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 10L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, static_cast<long>(request.silent_seconds));
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  if (request.first_byte > 0)
    curl_easy_setopt(curl, CURLOPT_RANGE, concat(request.first_byte, "-").c_str());
  if (const char* bundle = std::getenv("SSL_CERT_FILE"))
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  if (!request.token.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }
  const CURLcode result = curl_easy_perform(curl);
  if (transfer.error) std::rethrow_exception(transfer.error);

  long request_bytes = 0;
  curl_off_t retry_after = 0;
  const char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REQUEST_SIZE, &request_bytes);
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &retry_after);
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  constexpr std::array drops{CURLE_GOT_NOTHING,      CURLE_SEND_ERROR, CURLE_RECV_ERROR,
                             CURLE_PARTIAL_FILE,     CURLE_HTTP2,      CURLE_HTTP2_STREAM,
                             CURLE_SSL_CONNECT_ERROR};
  HttpReply& reply = transfer.reply;
  if (redirect) reply.redirect = redirect;
  reply.retry_after = retry_after;
  if (result != CURLE_OK) reply.fault = curl_easy_strerror(result);
  reply.has_connected = request_bytes > 0;
  reply.was_dropped = std::ranges::count(drops, result) > 0 ||
                      (result == CURLE_OPERATION_TIMEDOUT && reply.has_connected);
  return std::move(reply);
}

}  // namespace conclave
