#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include "core/tokenizer/encoder.h"
#include "core/tokenizer/files/hf_metadata.h"
#include "core/tokenizer/unicode.h"
#include "core/util/json.h"
#include "launch/data/tokenizer_choice.h"
#include "launch/job/log.h"
#include "launch/run/inference_model.h"
#include "launch/run/stored_model.h"

namespace conclave {
namespace {

// A growing sequence of tokens, with the model's cache for it.
class Decoder {
 public:
  Decoder(const Transformer& model, int64_t context_length, at::Device device,
          std::vector<int32_t> prompt)
      : model_(model), context_(context_length), device_(device), tokens_(std::move(prompt)) {}

  void append(int32_t token) { tokens_.push_back(token); }

  // Returns the next token's logits, on the host. When the context is full, the cache starts again
  // from its newer half.
  Tensor next_logits() {
    int64_t count = cache_.length == 0 ? std::min(std::ssize(tokens_), context_) : 1;
    if (cache_.length == context_) {
      cache_.length = 0;
      count = ceil_div(context_, 2);
    }
    const at::ArrayRef<int32_t> fresh(&tokens_[tokens_.size() - count], count);
    return model_.decode(at::tensor(fresh, at::kInt).to(device_), cache_).cpu();
  }

 private:
  const Transformer& model_;
  int64_t context_;
  at::Device device_;
  std::vector<int32_t> tokens_;
  Transformer::Cache cache_;
};

std::vector<int32_t> encode_prompt(const std::string& prompt, const StoredModel& stored) {
  const ModelConfig& model = stored.config.model;
  if (find_invalid_utf8(prompt) != std::string::npos) throw AgreedError("--prompt is not UTF-8");
  std::vector<int32_t> tokens;
  Encoder encoder(stored.tokenizer);
  encoder.encode(prompt, tokens);
  warn_of_unknown_bytes(*stored.tokenizer, encoder.unknown_bytes());
  if (tokens.empty()) tokens.push_back(stored.tokenizer->end_of_text());
  if (std::ranges::max(tokens) >= model.vocab_size) {
    throw AgreedError(concat("--prompt needs token ", std::ranges::max(tokens),
                             ", but the model in ", stored.path.string(), " has a vocabulary of ",
                             model.vocab_size));
  }
  if (stored.tokenizer->is_bytes() && model.vocab_size > stored.tokenizer->size()) {
    log::warn(concat("the model has ", plural(model.vocab_size, "token"), ", of which only the ",
                     stored.tokenizer->size(), " of the bytes tokenizer are drawn"));
  }
  if (std::ssize(tokens) > model.context_length) {
    log::warn(
        concat("the model sees only the last ", model.context_length, " tokens of the prompt"));
  }
  return tokens;
}

// Every rank must go on with the same token, whatever its own rounding.
int32_t leaders_choice(const Job& job, int32_t token) {
  const Tensor choice = at::scalar_tensor(job.is_leader() ? token : 0, at::kInt);
  job.world()->all_reduce(choice)->wait();
  return choice.item<int32_t>();
}

}  // namespace

void generate(Job& job, const GenerateOptions& options) {
  const StoredModel stored = open_model(job, options.model);
  const Config& config = stored.config;
  const std::vector<int32_t> prompt = encode_prompt(options.prompt, stored);
  const InferenceModel loaded(job, config, *stored.weights(config));

  Decoder decoder(loaded.model.transformer(), config.model.context_length,
                  loaded.hardware.device->location(), prompt);
  const int64_t choices = std::min(config.model.vocab_size, stored.tokenizer->size());
  std::vector<int32_t> stops = HfMetadata::of(*stored.tokenizer).stop_tokens();
  stops.push_back(stored.tokenizer->end_of_text());
  std::vector<int32_t> tokens;
  Json all_logits = Json::array();
  std::string text;
  Utf8Stream stream;
  const auto emit = [&](const std::string& piece) {
    text += piece;
    if (!options.model.json) job.print(piece);
  };
  if (!options.model.json) job.print(options.prompt);
  while (std::ssize(tokens) < options.max_tokens) {
    const Tensor logits = decoder.next_logits();
    if (options.logits) all_logits.push_back(std::span(pointer<float>(logits), logits.numel()));
    const int32_t token =
        leaders_choice(job, sample_token(std::span(pointer<float>(logits), choices),
                                         options.sampling, std::ssize(tokens)));
    if (std::ranges::count(stops, token) > 0) break;
    tokens.push_back(token);
    decoder.append(token);
    emit(stream.push(stored.tokenizer->vocabulary().tokens[token]));
  }
  emit(stream.finish());
  if (options.model.json) {
    Json result = {{"prompt", options.prompt}, {"text", text}, {"tokens", tokens}};
    if (options.logits) result["logits"] = all_logits;
    job.print(to_line(result));
  }
  job.print("\n");
}

}  // namespace conclave
