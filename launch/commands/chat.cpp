#include <unistd.h>

#include <cstdio>
#include <iostream>

#include "core/chat/date.h"
#include "core/chat/dialogue.h"
#include "core/chat/jinja/strings.h"
#include "core/chat/terminal_text.h"
#include "core/tokenizer/unicode.h"
#include "launch/commands/commands.h"
#include "launch/data/unknown_bytes.h"
#include "launch/job/log.h"
#include "launch/run/decoder.h"

namespace conclave {
namespace {

// Like getline, but stops once the line is over the limit.
bool read_bounded_line(std::string& line) {
  line.clear();
  for (int byte = 0; line.size() <= jinja::largest_text && (byte = std::getchar()) != '\n';) {
    if (byte == EOF) return !line.empty();
    line += static_cast<char>(byte);
  }
  return true;
}

// Returns the next line of standard input that is not blank, or an empty text at the end.
std::string read_line(int64_t& line_number) {
  const bool is_terminal = isatty(STDIN_FILENO) != 0 && isatty(STDERR_FILENO) != 0;
  for (std::string line;;) {
    if (is_terminal) std::cerr << "> ";
    if (!read_bounded_line(line)) break;
    ++line_number;
    if (line.size() > jinja::largest_text)
      reject("line ", line_number, " of the input is longer than ", as_bytes(jinja::largest_text));
    if (line_number == 1) line = std::string(without_bom(line));
    if (line.ends_with('\r')) line.pop_back();
    if (find_invalid_utf8(line) == std::string::npos) {
      if (jinja::strip(line).empty()) continue;
      return line;
    }
    const std::string fault = concat("line ", line_number, " of the input is not UTF-8");
    // A slip at the keyboard should not cost the conversation.
    if (!is_terminal) reject(fault);
    log::warn(fault);
  }
  if (is_terminal) std::cerr << '\n';
  return "";
}

// Collective. Only the leader has the input, and may wait for it as long as the user likes.
std::string next_turn(const Job& job, int64_t& line_number) {
  std::string line;
  job.run_with_heartbeat([&] {
    if (job.is_leader()) line = read_line(line_number);
  });
  return broadcast_text(*job.world(), line);
}

}  // namespace

void chat(Job& job, const ChatOptions& options) {
  if (options.system && find_invalid_utf8(*options.system) != std::string::npos)
    throw AgreedError("--system is not UTF-8");
  const StoredModel stored = open_for_decoding(job, options.model);
  const std::string date = broadcast_text(*job.world(), today());
  std::optional<Dialogue> dialogue;
  job.run_on_all_ranks([&] { dialogue.emplace(stored.tokenizer, date, options.system); });
  Decoder decoder(job, stored);

  DecodeRequest request{.max_tokens = options.max_tokens,
                        .sampling = options.sampling,
                        .stop_token = dialogue->end_token(),
                        .stop_text = dialogue->end_text()};
  request.on_text = [&](const std::string& piece) {
    if (!options.model.json) job.stream(for_standard_output(piece));
  };
  const int64_t context = stored.config.model.context_length;
  const int64_t longest_prompt = context - std::min(options.max_tokens, context / 4);
  int64_t line_number = 0;
  for (std::string line; !(line = next_turn(job, line_number)).empty();) {
    const bool has_warned = dialogue->unknown_bytes() > 0;
    Dialogue::Prompt prompt;
    job.run_on_all_ranks([&] { prompt = dialogue->ask(line, longest_prompt); });
    if (!has_warned) warn_of_unknown_bytes(*stored.tokenizer, dialogue->unknown_bytes());
    if (prompt.forgotten > 0) {
      log::warn(concat("the context of ", context, " tokens is full: forgetting ",
                       plural(prompt.forgotten, "earlier exchange")));
    }
    check_prompt(stored, prompt.tokens, "the conversation");

    const Continuation answer = decoder.continue_from(prompt.tokens, request);
    dialogue->answer(answer.text);
    if (options.model.json) {
      Json result = {{"text", answer.text},
                     {"tokens", answer.tokens},
                     {"ended", answer.has_ended},
                     {"prompt_tokens_reused", answer.reused},
                     {"prompt_tokens_computed", answer.computed}};
      result.update(answer.speeds());
      // JSON that is all ASCII has no raw control character.
      job.stream(to_line(result, isatty(STDOUT_FILENO) != 0));
    }
    job.stream("\n");
    if (!answer.has_ended && !options.model.json)
      log::warn(concat("the answer was cut off at --max-tokens ", options.max_tokens));
  }
}

}  // namespace conclave
