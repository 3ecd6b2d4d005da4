#include "core/tokenizer/files/tiktoken_file.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <sstream>
#include <unordered_map>

#include "core/tokenizer/files/hf_metadata.h"
#include "core/tokenizer/files/tokenizer_json.h"
#include "core/tokenizer/known_patterns.h"
#include "core/tokenizer/unicode.h"

namespace conclave {
namespace {

using nlohmann::json;
using Ranks = std::unordered_map<std::string_view, int64_t>;

// Finding a token's merge takes quadratic time.
constexpr size_t longest_ranked_token = 2048;

// Empty if `text` is not Base64.
std::string from_base64(std::string_view text) {
  constexpr std::string_view digits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  if (text.size() % 4 != 0) return "";
  for (int padding = 0; padding < 2 && text.ends_with('='); ++padding) text.remove_suffix(1);
  std::string bytes;
  size_t bits = 0;
  int count = 0;
  for (const char digit : text) {
    const size_t value = digits.find(digit);
    if (value == std::string_view::npos) return "";
    bits = (bits << 6 | value) & 0xffff;
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

// The tokens by rank. The special ones follow the last, so no rank may be missing.
std::vector<std::string> read_ranked_tokens(const Path& file) {
  std::istringstream lines{std::string(without_bom(read_file(file, largest_json_file)))};
  std::vector<std::string> tokens;
  int64_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    line.erase(line.find_last_not_of(" \t\r") + 1);
    if (line.empty()) continue;
    const auto refuse = [&](const auto&... parts) {
      reject(file.string(), ":", number, ": ", parts...);
    };
    const size_t space = line.find(' ');
    std::string token = from_base64(std::string_view(line).substr(0, space));
    if (space == std::string::npos || token.empty())
      refuse("expected a token in Base64, a space and its rank");
    if (line.substr(space + 1) != std::to_string(tokens.size()))
      refuse("expected the rank ", tokens.size());
    if (token.size() > longest_ranked_token)
      refuse("this token has over ", longest_ranked_token, " bytes");
    tokens.push_back(std::move(token));
  }
  return tokens;
}

Ranks rank_tokens(const std::vector<std::string>& tokens, const Path& file) {
  Ranks ranks;
  for (int64_t rank = 0; rank < std::ssize(tokens); ++rank) {
    if (const auto [earlier, is_new] = ranks.emplace(tokens[rank], rank); !is_new)
      reject(file.string(), ": the ranks ", earlier->second, " and ", rank, " have the same token");
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (!ranks.contains(std::string(1, static_cast<char>(byte))))
      reject(file.string(), ": there is no token for the byte ", byte);
  }
  return ranks;
}

// tiktoken joins any two neighbours that spell a token, lowest rank first. In any text, a token is
// made from the two parts that are left last when it is encoded alone, so that one merge gives the
// same ids. Returns the size of the first part, or nothing if merging stops short of two parts.
std::optional<size_t> last_cut(std::string_view token, const Ranks& ranks) {
  std::vector<size_t> edges(token.size() + 1);
  std::iota(edges.begin(), edges.end(), size_t{0});
  const auto rank_of_pair = [&](size_t first) {
    const auto found = ranks.find(token.substr(edges[first], edges[first + 2] - edges[first]));
    return found == ranks.end() ? INT64_MAX : found->second;
  };
  std::vector<int64_t> pairs(token.size() - 1);
  for (size_t i = 0; i < pairs.size(); ++i) pairs[i] = rank_of_pair(i);
  while (pairs.size() > 1) {
    const auto best = std::ranges::min_element(pairs) - pairs.begin();
    if (pairs[best] == INT64_MAX) return std::nullopt;
    edges.erase(edges.begin() + best + 1);
    pairs.erase(pairs.begin() + best);
    if (best > 0) pairs[best - 1] = rank_of_pair(best - 1);
    if (best < std::ssize(pairs)) pairs[best] = rank_of_pair(best);
  }
  return pairs.empty() ? std::nullopt : std::optional(edges[1]);
}

// The class has 256 special tokens, and in its first version two more. The settings name a few.
json kimi_special_tokens(const json& config, const json& ids, const Path& file) {
  constexpr int64_t reserved = 256;
  const auto first = static_cast<int64_t>(ids.size());
  const auto refuse = [&](int64_t id) {
    reject(file.string(), ": it has ", with_commas(first), " tokens, which does not fit the id ",
           id, " in the added_tokens_decoder of tokenizer_config.json. It may be cut short");
  };
  std::map<int64_t, json> by_id;
  for (const json named = config.value("added_tokens_decoder", json::object());
       const auto& [key, token] : named.items()) {
    const int64_t id = with_json(key, file.string(), whole_number<json>);
    if (id < first || id >= first + reserved + 2) refuse(id);
    by_id[id] = {{"content", token.at("content")}, {"special", token.value("special", true)}};
  }
  // Ids that start late mean that lines were lost from the file's end.
  if (!by_id.empty() && by_id.begin()->first != first) refuse(by_id.begin()->first);
  const int64_t end = std::max(first + reserved, by_id.empty() ? 0 : by_id.rbegin()->first + 1);
  json tokens = json::array();
  std::set<std::string> seen;
  for (int64_t id = first; id < end; ++id) {
    by_id.emplace(id, json{{"content", concat("<|reserved_token_", id, "|>")}, {"special", true}});
    const std::string text = by_id[id]["content"];
    if (ids.contains(text) || !seen.insert(text).second)
      reject(file.string(), ": tokenizer_config.json gives a second id to ", text);
    by_id[id]["normalized"] = false;
    tokens.push_back(by_id[id]);
  }
  return tokens;
}

bool names_kimi_class(const json& config) {
  const std::string classes = config.value("auto_map", json()).dump();
  return classes.find("tokenization_kimi.TikTokenTokenizer") != std::string::npos;
}

}  // namespace

bool holds_kimi_tokenizer(const Path& folder) {
  return std::filesystem::exists(folder / tiktoken_file_name) &&
         names_kimi_class(read_settings_file(folder / "tokenizer_config.json"));
}

std::string json_from_tiktoken_file(const Path& file, const json& config) try {
  if (!names_kimi_class(config)) {
    reject(file.string(), ": this file lacks its split pattern, and no tokenizer_config.json ",
           "beside it names Kimi's class, whose pattern Conclave knows. Make a tokenizer.json ",
           "with convert_tiktoken_to_fast of transformers");
  }
  const std::vector<std::string> tokens = read_ranked_tokens(file);
  const Ranks ranks = rank_tokens(tokens, file);
  json ids = json::object();
  json merges = json::array();
  for (size_t rank = 0; rank < tokens.size(); ++rank) {
    const std::string_view token = tokens[rank];
    ids[to_printable(token)] = rank;
    if (const std::optional<size_t> cut = last_cut(token, ranks))
      merges.push_back(to_printable(token.substr(0, *cut)) + " " +
                       to_printable(token.substr(*cut)));
  }
  json fields = tokenizer_json(ids, merges, false);
  fields["model"]["ignore_merges"] = true;
  fields["added_tokens"] = json::array();
  set_split_pattern(fields, kimi_pattern);
  add_tokens(fields, kimi_special_tokens(config, ids, file), INT32_MAX);
  return fields.dump();
} catch (const json::exception& error) {
  reject(file.string(), ": the added_tokens_decoder of tokenizer_config.json is not what was ",
         "expected: ", std::string_view(error.what()).substr(0, 200));
}

}  // namespace conclave
