#include "launch/data/download.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <thread>

#include "core/util/error.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

constexpr int most_tries = 4;
constexpr int64_t longest_wait = 300;  // in seconds

struct Answer {
  CURLcode result;
  long status;
  bool has_connected;
  int64_t retry_after;  // zero if the server did not say
  std::string body;

  [[nodiscard]] std::string fault() const {
    return status >= 400 ? concat("HTTP status ", status) : curl_easy_strerror(result);
  }

  // Whether the failure may be transient, and so is worth a retry.
  [[nodiscard]] bool is_transient() const {
    constexpr std::array dropped{CURLE_GOT_NOTHING,      CURLE_SEND_ERROR, CURLE_RECV_ERROR,
                                 CURLE_PARTIAL_FILE,     CURLE_HTTP2,      CURLE_HTTP2_STREAM,
                                 CURLE_SSL_CONNECT_ERROR};
    if (status >= 400) return status == 408 || status == 429 || status >= 500;
    return std::ranges::count(dropped, result) > 0 ||
           (result == CURLE_OPERATION_TIMEDOUT && has_connected);
  }
};

Answer request(const std::string& url, const std::string& token, int64_t most_bytes) {
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* curl = handle.get();
  std::string body;
  const curl_write_callback append = [](char* data, size_t /*one*/, size_t count, void* target) {
    static_cast<std::string*>(target)->append(data, count);
    return count;
  };
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 10L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, 30L);
  curl_easy_setopt(curl, CURLOPT_MAXFILESIZE_LARGE, static_cast<curl_off_t>(most_bytes));
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, append);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &body);
  if (const char* bundle = std::getenv("SSL_CERT_FILE"))
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
  if (!token.empty()) {  // libcurl does not send the token to another host after a redirect
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token.c_str());
  }
  const CURLcode result = curl_easy_perform(curl);
  long status = 0;
  long request_bytes = 0;
  curl_off_t retry_after = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  curl_easy_getinfo(curl, CURLINFO_REQUEST_SIZE, &request_bytes);
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &retry_after);
  return {result, status, request_bytes > 0, retry_after, std::move(body)};
}

}  // namespace

std::optional<std::string> download(const std::string& url, const std::string& token,
                                    int64_t most_bytes) {
  for (int tries = 1;; ++tries) {
    Answer answer = request(url, token, most_bytes);
    if (answer.result == CURLE_OK) return std::move(answer.body);
    if (answer.status == 404) return {};
    if (answer.status == 401 || answer.status == 403) {
      reject(url, ": ", answer.fault(), token.empty() ? ", with no token" : ", with your token",
             ". If the name is right, the model is private or gated: accept its terms on the Hub, ",
             "and log in with `hf auth login` or set HF_TOKEN");
    }
    // A failure to connect on a retry is retried too, since the server may be restarting.
    if (!answer.is_transient() && (tries == 1 || answer.has_connected))
      reject(url, ": ", answer.fault());
    const int64_t wait = std::max(answer.retry_after, int64_t{1} << (tries - 1));
    if (wait > longest_wait)
      fail(url, ": ", answer.fault(), "; try again in ", as_duration(static_cast<double>(wait)));
    if (tries == most_tries)
      fail(url, ": ", answer.fault(), ", after ", tries, " tries; try again later");
    log::warn(concat(url, ": ", answer.fault(), "; trying again in ", wait, " s"));
    std::this_thread::sleep_for(std::chrono::seconds(wait));
  }
}

}  // namespace conclave
