#include "core/data/tokenizer.h"

#include <bit>
#include <nlohmann/json.hpp>
#include <utility>

namespace conclave {

std::vector<int32_t> ByteTokenizer::encode(std::string_view text) {
  std::vector<int32_t> tokens;
  tokens.reserve(text.size());
  for (const char byte : text) tokens.push_back(static_cast<unsigned char>(byte));
  return tokens;
}

std::string Utf8Stream::push(char byte) {
  const auto leading_ones = [](char c) { return std::countl_one(static_cast<unsigned char>(c)); };
  std::string ready = leading_ones(byte) == 1 ? "" : finish();
  pending_ += byte;
  if (std::ssize(pending_) >= leading_ones(pending_[0])) ready += finish();
  return ready;
}

std::string Utf8Stream::finish() {
  using nlohmann::json;
  const json text = std::exchange(pending_, {});
  return json::parse(text.dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace conclave
