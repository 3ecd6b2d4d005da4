#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include "core/data/tokenizer.h"
#include "launch/json.h"
#include "launch/log.h"
#include "launch/stored_model.h"
#include "parallel/sharded_model.h"

namespace conclave {
namespace {

// A growing sequence of tokens, and the model's view of what comes next.
class Decoder {
 public:
  Decoder(const Transformer& model, int64_t context_length, at::Device device,
          std::vector<int32_t> prompt)
      : model_(model), context_(context_length), device_(device), tokens_(std::move(prompt)) {}

  void append(int32_t token) { tokens_.push_back(token); }

  // On the host. When the context is full, the cache starts again from its newer half.
  Tensor next_logits() {
    int64_t count = cache_.length == 0 ? std::min(std::ssize(tokens_), context_) : 1;
    if (cache_.length == context_) {
      cache_.length = 0;
      count = ceil_div(context_, 2);
    }
    const at::ArrayRef<int32_t> fresh(&tokens_[tokens_.size() - count], count);
    return model_.extend(at::tensor(fresh, at::kInt).to(device_), cache_).cpu();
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
  std::vector<int32_t> tokens = ByteTokenizer::encode(prompt);
  if (tokens.empty()) tokens.push_back(ByteTokenizer::end_of_text);
  if (std::ranges::max(tokens) >= model.vocab_size) {
    throw AgreedError(concat("--prompt needs token ", std::ranges::max(tokens),
                             ", but the model in ", stored.path.string(), " has a vocabulary of ",
                             model.vocab_size));
  }
  if (model.vocab_size > ByteTokenizer::vocab_size) {
    log::warn(concat("the model has ", plural(model.vocab_size, "token"), ", of which only the ",
                     ByteTokenizer::vocab_size, " of the bytes tokenizer are drawn"));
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
  const Hardware hardware = job.connect(config);
  const ShardedModel model(config, hardware.mesh, *hardware.device, ShardedModel::Use::inference);
  job.together([&] { model.parameters().load(*stored.weights); });

  Decoder decoder(model.transformer(), config.model.context_length, hardware.device->location(),
                  prompt);
  const int64_t choices = std::min(config.model.vocab_size, ByteTokenizer::vocab_size);
  std::vector<int32_t> tokens;
  std::string text;
  Utf8Stream stream;
  const auto emit = [&](const std::string& piece) {
    text += piece;
    if (!options.model.json) job.print(piece);
  };
  if (!options.model.json) job.print(options.prompt);
  while (std::ssize(tokens) < options.max_tokens) {
    const Tensor logits = decoder.next_logits();
    const int32_t token =
        leaders_choice(job, sample_token(std::span(pointer<float>(logits), choices),
                                         options.sampling, std::ssize(tokens)));
    if (token == ByteTokenizer::end_of_text) break;
    tokens.push_back(token);
    decoder.append(token);
    emit(stream.push(static_cast<char>(token)));
  }
  emit(stream.finish());
  if (options.model.json) {
    job.print(to_line({{"prompt", options.prompt}, {"text", text}, {"tokens", tokens}}));
  }
  job.print("\n");
}

}  // namespace conclave
