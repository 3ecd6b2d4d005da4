#include "core/chat/terminal_text.h"
#include "core/tokenizer/encoder.h"
#include "core/tokenizer/unicode.h"
#include "launch/commands/answered_file.h"
#include "launch/data/unknown_bytes.h"
#include "launch/job/log.h"
#include "launch/run/decoder.h"
#include "launch/run/validation.h"

namespace conclave {
namespace {

std::vector<int32_t> encode_prompt(const std::string& prompt, const StoredModel& stored) {
  if (find_invalid_utf8(prompt) != std::string::npos) throw AgreedError("--prompt is not UTF-8");
  std::vector<int32_t> tokens;
  Encoder encoder(stored.tokenizer);
  encoder.encode(prompt, tokens);
  warn_of_unknown_bytes(*stored.tokenizer, encoder.unknown_bytes());
  if (tokens.empty()) tokens.push_back(stored.tokenizer->end_of_text());
  check_prompt(stored, tokens, "--prompt");
  return tokens;
}

void generate_for_rows(Job& job, const StoredModel& stored, const GenerateOptions& options) {
  const PromptFile file = open_prompts(job, stored, options.prompts.value(), "--prompts",
                                       reading_for(stored, options.reading));
  const InferenceModel loaded = load_for_answers(job, stored);
  const auto [samples, batch] = options.batching;
  const Stopwatch stopwatch;
  int64_t lines = 0;
  int64_t tokens = 0;
  const auto print = [&](const Answer& answer) {
    const Sample& sample = answer.sample;
    const Json line = {{"row", sample.row},
                       {"sample", sample.number},
                       {"text", answer.text},
                       {"tokens", answer.tokens()},
                       {"log_probs", std::span(sample.log_probs).first(answer.size)},
                       {"ended", sample.has_ended}};
    // JSON that is all ASCII has no raw control character. To a rank, mpirun looks like a terminal,
    // so the bytes must not depend on that.
    job.stream(to_line(line, escape_controls(answer.text) != answer.text) + "\n");
    ++lines;
    tokens += std::ssize(sample.tokens);
  };
  ProgressLines progress("generating");
  answer_rows(
      loaded.model, *stored.tokenizer, file.read(),
      {options.sampling, samples, options.max_tokens, batch, stored.config.model.context_length},
      print, [&] {
        progress.note(static_cast<double>(lines) / static_cast<double>(file.rows() * samples));
        return true;
      });
  log::info(concat(plural(lines, "completion"), " with ", plural(tokens, "token"), ", at ",
                   fixed(static_cast<double>(tokens) / stopwatch.seconds(), 1), " tokens/s"));
}

}  // namespace

void generate(Job& job, const GenerateOptions& options) {
  const StoredModel stored = open_for_decoding(job, options.model);
  if (options.prompts) return generate_for_rows(job, stored, options);
  const std::vector<int32_t> prompt = encode_prompt(options.prompt, stored);
  Decoder decoder(job, stored);

  Json all_logits = Json::array();
  DecodeRequest request{.max_tokens = options.max_tokens, .sampling = options.sampling};
  request.on_text = [&](const std::string& piece) {
    if (!options.model.json) job.stream(for_standard_output(piece));
  };
  if (options.logits)
    request.on_logits = [&](std::span<const float> logits) { all_logits.push_back(logits); };
  request.on_text(options.prompt);
  const Continuation drawn = decoder.continue_from(prompt, request);
  if (options.model.json) {
    Json result = {{"prompt", options.prompt}, {"text", drawn.text}, {"tokens", drawn.tokens}};
    result.update(drawn.speeds());
    if (options.logits) result["logits"] = all_logits;
    job.stream(to_line(result));
  }
  job.stream("\n");
}

}  // namespace conclave
