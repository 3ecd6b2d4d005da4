#include "launch/hub/hub_client.h"

#include <algorithm>
#include <charconv>
#include <thread>

#include "launch/hub/hub_name.h"
#include "launch/hub/hub_settings.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

constexpr int most_redirects = 10;
constexpr int64_t longest_wait = 300;  // in seconds
constexpr size_t largest_small_file = size_t{256} << 20;

// Ends a transfer whose body is not the file that the Hub described.
struct WrongSize : std::exception {};

// The server's text, made safe for a terminal.
std::string printable(std::string text) {
  std::erase_if(text, [](char c) { return c < ' ' || c > '~'; });
  return text.substr(0, 200);
}

std::string fault_of(const HttpReply& reply) {
  if (reply.status < 300) return reply.fault;
  const std::string said = printable(reply.header("x-error-message"));
  return concat("HTTP status ", reply.status, said.empty() ? "" : " (" + said + ")");
}

bool is_success(const HttpReply& reply) { return reply.fault.empty() && reply.status / 100 == 2; }

// Returns -1 unless `text` is a byte count.
int64_t to_size(const std::string& text) {
  const char* end = text.data() + text.size();
  int64_t size = -1;
  const bool is_number = std::from_chars(text.data(), end, size).ptr == end;
  return is_number && size >= 0 && size < int64_t{1} << 50 ? size : -1;
}

std::string etag_of(const HttpReply& reply) {
  std::string etag = reply.header("x-linked-etag");
  if (etag.empty()) etag = reply.header("etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

// The position in the file at which a reply's body starts.
int64_t start_of_body(const HttpReply& reply, int64_t asked, int64_t size) {
  const bool is_part = reply.status == 206;
  const int64_t start = is_part ? asked : 0;
  const int64_t length = to_size(reply.header("content-length"));
  if (is_part && reply.header("content-range") != concat("bytes ", asked, "-", size - 1, "/", size))
    throw WrongSize();
  if (length >= 0 && start + length != size) throw WrongSize();
  return start;
}

}  // namespace

HubClient::HubClient(std::string repository, int most_tries)
    : repository_(std::move(repository)),
      most_tries_(most_tries),
      endpoint_(hub_endpoint()),
      token_(hub_token()) {}

void HubClient::expect_online() {
  if (const std::string variable = hub_offline_variable(); !variable.empty())
    throw HubUnreachable(variable + " is set");
}

HubFile HubClient::describe(const std::string& revision, const std::string& file) {
  const std::string url = url_of(revision, file);
  HttpReply reply;
  for (int tries = 1;; ++tries) {
    reply = follow_redirects({url, token_, 0, hub_lookup_timeout(), nullptr});
    if (is_success(reply) || !reply.redirect.empty()) break;
    wait_or_give_up(url, reply, tries);
  }
  const std::string linked_size = reply.header("x-linked-size");
  HubFile found{file, reply.header("x-repo-commit"), etag_of(reply),
                to_size(linked_size.empty() ? reply.header("content-length") : linked_size)};
  const auto expect = [&](bool is_good, const char* what) {
    if (is_good) return;
    reject(url, ": the answer has no valid ", what,
           ", so it is not a Hub's. Check HF_ENDPOINT and your proxy");
  };
  expect(is_commit(found.commit) && (!is_commit(revision) || found.commit == revision), "commit");
  expect(is_plain_name(found.etag), "ETag");
  expect(found.size >= 0, "size");
  return found;
}

std::optional<std::string> HubClient::read(const std::string& revision,
                                           const std::string& file) try {
  return read_url(url_of(revision, file));
} catch (const HubRefusal& refusal) {
  if (refusal.status != 404) throw;
  return {};
}

std::string HubClient::list(const std::string& revision, const std::string& folder) {
  return read_url(concat(endpoint_, "/api/models/", repository_, "/tree/",
                         without_slashes(revision), "/", folder));
}

bool HubClient::download(const HubFile& file, int64_t first_byte, const Sink& sink) try {
  const std::string url = url_of(file.commit, file.name);
  for (int tries = 1; first_byte < file.size; ++tries) {
    int64_t position = -1;
    const auto receive = [&](const HttpReply& reply, std::string_view piece) {
      if (position < 0) position = start_of_body(reply, first_byte, file.size);
      if (position + std::ssize(piece) > file.size) throw WrongSize();
      sink.write(position, piece);
      position += std::ssize(piece);
    };
    const HttpReply reply =
        follow_redirects({url, token_, first_byte, hub_download_timeout(), receive});
    if (is_success(reply) || position == file.size) return position == file.size;
    if (position > first_byte) {
      first_byte = position;
      tries = 1;
    }
    sink.pause();
    wait_or_give_up(url, reply, tries);
  }
  return true;
} catch (const WrongSize&) {
  return false;
}

std::string HubClient::url_of(const std::string& revision, const std::string& file) const {
  return concat(endpoint_, "/", repository_, "/resolve/", without_slashes(revision), "/", file);
}

std::string HubClient::read_url(const std::string& url) {
  for (int tries = 1;; ++tries) {
    std::string body;
    const auto append = [&](const HttpReply& /*reply*/, std::string_view piece) {
      body += piece;
      if (body.size() > largest_small_file)
        reject(url, ": this file is larger than ", as_bytes(largest_small_file));
    };
    const HttpReply reply = follow_redirects({url, token_, 0, hub_download_timeout(), append});
    if (is_success(reply)) return body;
    wait_or_give_up(url, reply, tries);
  }
}

// The Hub describes a file in its own replies, which the host that stores it does not repeat. So
// those headers are carried along, and a HEAD stops at the first redirect that has them all.
HttpReply HubClient::follow_redirects(HttpRequest request) {
  expect_online();
  const std::string origin = endpoint_.substr(0, endpoint_.find('/', endpoint_.find("//") + 2));
  HttpReply earlier;
  for (int redirects = 0; redirects <= most_redirects; ++redirects) {
    HttpReply reply = send_request(request);
    has_answered_ = has_answered_ || reply.status != 0;
    for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size"}) {
      if (earlier.headers.contains(name)) reply.headers[name] = earlier.header(name);
    }
    const bool is_described = reply.headers.contains("x-repo-commit") &&
                              reply.headers.contains("x-linked-size") && !etag_of(reply).empty();
    if (reply.redirect.empty() || (!request.receive && is_described)) return reply;
    request.url = reply.redirect;
    if (!request.url.starts_with(origin + "/")) request.token.clear();
    earlier = std::move(reply);
  }
  reject(endpoint_, ": more than ", most_redirects, " redirects. Check HF_ENDPOINT and your proxy");
}

void HubClient::wait_or_give_up(const std::string& url, const HttpReply& reply, int tries) const {
  const std::string fault = concat(url, ": ", fault_of(reply));
  const long status = reply.status;
  if (status == 401 || status == 403)
    throw HubRefusal(fault + (token_.empty() ? ", with no token" : ", with your token"), reply);
  const bool is_busy = status == 408 || status == 429 || status >= 500;
  if (status >= 300 && !is_busy) throw HubRefusal(fault, reply);
  // A server that was there a moment ago may be restarting.
  const bool may_return = !reply.has_connected && (has_answered_ || tries > 1);
  if (!is_busy && !reply.was_dropped && !may_return) throw HubUnreachable(fault);

  const int64_t wait = std::max(reply.retry_after, int64_t{1} << std::min(tries - 1, 3));
  if (wait > longest_wait) fail(fault, "; try again in ", as_duration(static_cast<double>(wait)));
  if (most_tries_ == 1) fail(fault);
  if (tries == most_tries_) fail(fault, ", after ", tries, " tries; try again later");
  log::warn(concat(fault, "; trying again in ", wait, " s"));
  std::this_thread::sleep_for(std::chrono::seconds(wait));
}

}  // namespace conclave
