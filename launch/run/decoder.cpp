#include "launch/run/decoder.h"

#include "core/tokenizer/unicode.h"
#include "core/util/stopwatch.h"
#include "launch/job/log.h"
#include "launch/run/answering.h"

namespace conclave {
namespace {

// The length of the longest end of `text` that `stop` starts with.
size_t partial_stop(std::string_view text, std::string_view stop) {
  size_t size = std::min(text.size(), stop.size());
  while (!text.ends_with(stop.substr(0, size))) --size;
  return size;
}

}  // namespace

Json Continuation::speeds() const {
  const auto rate = [](int64_t count, double seconds) {
    return seconds > 0 ? static_cast<double>(count) / seconds : 0.0;
  };
  return {{"prompt_tokens_per_second", rate(computed, prompt_seconds)},
          {"tokens_per_second", rate(later_steps, later_seconds)}};
}

void check_prompt(const StoredModel& stored, const std::vector<int32_t>& prompt,
                  const std::string& name) {
  const ModelConfig& model = stored.config.model;
  if (std::ranges::max(prompt) >= model.vocab_size) {
    throw AgreedError(concat(name, " needs token ", std::ranges::max(prompt), ", but the model in ",
                             stored.path.string(), " has a vocabulary of ", model.vocab_size));
  }
  if (std::ssize(prompt) > model.context_length) {
    log::warn(
        concat("the model sees only the last ", model.context_length, " tokens of the prompt"));
  }
}

Decoder::Decoder(Job& job, const StoredModel& stored)
    : tokenizer_(stored.tokenizer),
      loaded_(job, stored.config, stored.weights,
              {.operations = {Fusable::experts}, .is_decoding = true}),
      generator_(loaded_.model, *job.world(),
                 std::min(stored.config.model.vocab_size, tokenizer_->size())),
      stops_(stop_tokens_of(*tokenizer_)) {
  if (tokenizer_->is_bytes() && stored.config.model.vocab_size > tokenizer_->size()) {
    log::warn(concat("the model has ", plural(stored.config.model.vocab_size, "token"),
                     ", of which only the ", tokenizer_->size(),
                     " of the bytes tokenizer are drawn"));
  }
}

Continuation Decoder::continue_from(std::span<const int32_t> prompt, const DecodeRequest& request) {
  const auto [reused, computed] = generator_.submit(prompt);
  Continuation result{.reused = reused};
  Utf8Stream stream;
  std::string held;  // text that may turn out to be the start of `stop_text`
  const auto release = [&](size_t size) {
    result.text += held.substr(0, size);
    request.on_text(held.substr(0, size));
    held.erase(0, size);
  };
  while (std::ssize(result.tokens) < request.max_tokens) {
    const Stopwatch stopwatch;
    const auto [token, logits] = generator_.step(request.sampling);
    if (result.tokens.empty()) {
      result.computed = computed;
      result.prompt_seconds = stopwatch.seconds();
    } else {
      ++result.later_steps;
      result.later_seconds += stopwatch.seconds();
    }
    if (request.on_logits) {
      const Tensor on_host = logits.cpu();
      request.on_logits(std::span(pointer<float>(on_host), on_host.numel()));
    }

    result.has_ended = token == request.stop_token || std::ranges::count(stops_, token) > 0;
    if (result.has_ended) break;
    result.tokens.push_back(token);
    held += stream.push(tokenizer_->vocabulary().tokens[token]);
    const size_t stop =
        request.stop_text.empty() ? std::string::npos : held.find(request.stop_text);
    if (stop != std::string::npos) {
      release(stop);
      result.has_ended = true;
      return result;
    }
    release(held.size() - partial_stop(held, request.stop_text));
  }
  held += stream.finish();
  release(held.size());
  return result;
}

}  // namespace conclave
