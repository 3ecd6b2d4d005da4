#include "launch/run/routing_record.h"

#include <iomanip>
#include <numeric>

#include "core/tokenizer/unicode.h"

namespace conclave {
namespace {

// A byte that is not part of a whole character is written as \xNN.
std::string text_of_token(const Tokenizer& tokenizer, int32_t token, bool is_known) {
  if (!is_known || token >= tokenizer.size()) return concat("#", token);
  std::string text;
  for (std::string_view rest = tokenizer.vocabulary().tokens[token]; !rest.empty();) {
    const size_t valid = std::min(rest.size(), find_invalid_utf8(rest));
    text += rest.substr(0, valid);
    if (valid == rest.size()) break;
    text += concat("\\x", std::hex, rest[valid] & 0xff);
    rest.remove_prefix(valid + 1);
  }
  return text;
}

// `counts` is [tokens, experts]. A token's share is the part of its occurrences that the expert
// got. Ranking adds some occurrences to each token, so that a rare one does not lead by chance.
Json favourites_of(const Tensor& counts, int64_t top_k, const std::vector<Json>& tokens) {
  constexpr int64_t listed = 8;
  constexpr double added_occurrences = 10;
  const Tensor occurrences = counts.sum(1, /*keepdim=*/true).div(top_k);
  const Tensor order = counts.div(occurrences.add(added_occurrences))
                           .argsort(/*stable=*/true, 0, /*descending=*/true);
  const auto count_of = counts.accessor<double, 2>();
  const auto token_at = order.accessor<int64_t, 2>();
  Json experts = Json::array();
  for (int64_t expert = 0; expert < counts.size(1); ++expert) {
    Json& favourites = experts.emplace_back(Json::array());
    for (int64_t place = 0; place < std::min(listed, counts.size(0)); ++place) {
      const int64_t slot = token_at[place][expert];
      const double count = count_of[slot][expert];
      if (count == 0) break;
      favourites.emplace_back(tokens[slot])
          .update({{"count", std::llround(count)},
                   {"share", count / pointer<double>(occurrences)[slot]}});
    }
  }
  return experts;
}

}  // namespace

TokenRouting watch_frequent_tokens(const ShardedModel& model,
                                   const std::vector<ValidationSet>& sets) {
  constexpr int64_t sampled_tokens = 1 << 18;  // of each set
  const Config& config = model.config();
  const int64_t cells = config.model.num_layers * config.moe.num_experts;
  const int64_t most_watched = std::clamp<int64_t>((1 << 21) / cells, 1, 1024);
  std::vector<int64_t> frequencies(config.model.vocab_size);
  for (const ValidationSet& set : sets) {
    const Sequences& data = set.sequences;
    const int64_t count = std::min(data.per_epoch(), ceil_div(sampled_tokens, data.length()));
    for (const int32_t token : data.sample(count).read_documents(0, count).inputs)
      ++frequencies[token];
  }
  std::vector<int32_t> tokens(frequencies.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::erase_if(tokens, [&](int32_t token) { return frequencies[token] == 0; });
  std::ranges::stable_sort(tokens, std::greater<>(),
                           [&](int32_t token) { return frequencies[token]; });
  tokens.resize(std::min(std::ssize(tokens), most_watched));
  return {tokens, config, model.runtime().device.location()};
}

Json describe_routing(const ShardedModel& model, const Validation& validation,
                      const std::vector<Evaluation>& results, const TokenRouting& routing,
                      int64_t step) {
  model.runtime().mesh.world->all_reduce(routing.counts)->wait();
  const Tensor counts = routing.counts.cpu().slice(1, 0, -1);
  std::vector<Json> tokens;
  tokens.reserve(routing.watched.size());
  for (const int32_t token : routing.watched) {
    const bool is_known = !validation.sets[0].token_bytes.empty();
    tokens.push_back(
        {{"token", token}, {"text", text_of_token(*validation.tokenizer, token, is_known)}});
  }
  Json record = {{"format", "conclave-routing"},
                 {"version", routing_version},
                 {"step", step},
                 {"layers", model.spec().moe_layers}};
  for (size_t i = 0; i < results.size(); ++i) {
    record["sets"].push_back(
        {{"name", validation.sets[i].name}, {"expert_tokens", results[i].expert_tokens}});
  }
  for (const int64_t layer : model.spec().moe_layers)
    record["favourites"].push_back(favourites_of(counts[layer], model.config().moe.top_k, tokens));
  return record;
}

}  // namespace conclave
