#pragma once

#include "core/util/json.h"
#include "launch/run/inference_model.h"
#include "launch/run/stored_model.h"
#include "parallel/generate/single_generator.h"

namespace conclave {

struct DecodeRequest {
  int64_t max_tokens = 0;
  SamplingOptions sampling;
  int32_t stop_token = -1;  // besides the model's own
  std::string stop_text;    // may be empty
  // Gets the text in pieces of valid UTF-8, as it is drawn.
  std::function<void(const std::string&)> on_text;
  // If set, it gets each step's logits.
  std::function<void(std::span<const float>)> on_logits;
};

struct Continuation {
  std::vector<int32_t> tokens;  // without the token that stopped it
  std::string text;
  bool has_ended = false;  // it stopped by itself, and not at `max_tokens`
  // The prompt's tokens whose keys and values were in the cache, and those that were not.
  int64_t reused = 0;
  int64_t computed = 0;
  double prompt_seconds = 0;  // until the first token's logits
  int64_t later_steps = 0;
  double later_seconds = 0;

  // prompt_tokens_per_second and tokens_per_second. Each is zero if there was no such step.
  [[nodiscard]] Json speeds() const;
};

// Raises an AgreedError if the model lacks a token of `prompt`, which `name` names. Warns if the
// prompt is longer than the context.
void check_prompt(const StoredModel& stored, const std::vector<int32_t>& prompt,
                  const std::string& name);

// Loads a model, and turns what a SingleGenerator draws from it into text that ends where it
// should.
class Decoder {
 public:
  // Collective.
  Decoder(Job& job, const StoredModel& stored);

  // Collective. `prompt` must not be empty.
  Continuation continue_from(std::span<const int32_t> prompt, const DecodeRequest& request);

 private:
  SharedTokenizer tokenizer_;
  InferenceModel loaded_;
  SingleGenerator generator_;
  std::vector<int32_t> stops_;
};

}  // namespace conclave
