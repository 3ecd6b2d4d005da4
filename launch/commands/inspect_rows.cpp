#include "core/chat/date.h"
#include "core/data/examples/row_encoding.h"
#include "core/data/text/columns.h"
#include "core/data/tokens/document_encoder.h"
#include "core/tokenizer/unicode.h"
#include "launch/commands/commands.h"
#include "launch/data/entry_files.h"
#include "launch/data/unknown_bytes.h"
#include "launch/job/log.h"
#include "launch/run/stored_model.h"

namespace conclave {
namespace {

constexpr std::string_view opening_mark = "⟦";
constexpr std::string_view closing_mark = "⟧";

// Escapes what could steer a terminal, reorder the line or pass for a mark. `text` is valid UTF-8.
std::string for_terminal(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const std::string_view before = text;
    const int32_t code = take_character(text);
    const std::string_view character = before.substr(0, before.size() - text.size());
    const bool is_control = (code < ' ' && code != '\n' && code != '\t') ||
                            (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
                            (code >= 0x2066 && code <= 0x2069);
    if (is_control || character == opening_mark || character == closing_mark) {
      shown += concat("\\u{", std::hex, code, "}");
    } else {
      shown += character;
    }
  }
  return shown;
}

std::string valid_text(std::string_view bytes) {
  Utf8Stream stream;
  const std::string text = stream.push(bytes);
  return text + stream.finish();
}

std::string text_of(const Example& example, const Vocabulary& vocabulary) {
  std::string bytes;
  for (const int32_t token : example.tokens) bytes += vocabulary.tokens[token];
  return valid_text(bytes);
}

std::string marked_text(const Example& example, const Vocabulary& vocabulary) {
  std::string text;
  Utf8Stream stream;
  bool is_open = false;
  for (size_t i = 0; i < example.tokens.size(); ++i) {
    if (is_open != (example.is_trained[i] != 0)) {
      text += is_open ? closing_mark : opening_mark;
      is_open = !is_open;
    }
    text += for_terminal(stream.push(vocabulary.tokens[example.tokens[i]]));
  }
  return concat(text, stream.finish(), is_open ? closing_mark : "");
}

struct Survey {
  struct Shown {
    std::string where;
    Example example;
  };

  std::vector<Shown> shown;
  int64_t rows = 0;
  int64_t examples = 0;
  int64_t tokens = 0;
  int64_t trained = 0;
  int64_t untrained_rows = 0;
  int64_t longest = 0;
  int64_t too_long = 0;  // examples that do not fit the context
  int64_t unknown_bytes = 0;
  int64_t skipped = 0;
  std::string first_skipped;
  bool is_plain_text = false;
};

Survey survey_rows(const EntryFiles& files, const InspectRowsOptions& options,
                   const StoredModel& stored) {
  Survey survey;
  const bool has_prompts = files.reading.use == RowUse::prompts;
  const auto add_row = [&](const std::string& where, std::vector<Example>& examples) {
    const int64_t trained_before = survey.trained;
    for (Example& example : examples) {
      if (has_prompts) {  // the last token stands for the completion
        example.tokens.pop_back();
        example.is_trained.pop_back();
      }
      const int64_t size = std::ssize(example.tokens);
      ++survey.examples;
      survey.tokens += size;
      survey.trained += std::ranges::count(example.is_trained, 1);
      survey.longest = std::max(survey.longest, size);
      // The last token is only a target, so it needs no place in the context.
      survey.too_long += size - 1 > stored.longest_context() ? 1 : 0;
      if (survey.rows < options.rows) survey.shown.push_back({where, std::move(example)});
    }
    ++survey.rows;
    survey.untrained_rows += survey.trained == trained_before && !has_prompts ? 1 : 0;
  };
  const RowCounts counts = encode_rows(files.conversations, files.reading, stored.tokenizer,
                                       options.date.value_or(today()), add_row);
  survey.unknown_bytes = counts.unknown_bytes;
  survey.skipped = counts.skipped;
  survey.first_skipped = counts.first_skipped;
  return survey;
}

// It must be the only worker.
class TextSurvey final : public DocumentWorker {
 public:
  TextSurvey(const SharedTokenizer& tokenizer, int64_t rows_shown, Survey& survey)
      : encoder_(tokenizer), rows_shown_(rows_shown), survey_(survey) {}

  void work(const std::vector<Passage>& passages) override {
    for (const Passage& passage : passages) {
      std::vector<int32_t> ids;
      encoder_.encode(passage, ids);
      length_ = (passage.starts_document ? 0 : length_) + std::ssize(ids);
      survey_.longest = std::max(survey_.longest, length_);
      survey_.tokens += std::ssize(ids);
      if (passage.starts_document && survey_.rows++ < rows_shown_) show(ids, passage.ends_document);
    }
  }

  void deliver(const ReadingProgress& progress) override {
    survey_.examples = survey_.rows;
    survey_.trained = survey_.tokens;
    survey_.unknown_bytes = encoder_.unknown_bytes();
    survey_.skipped = progress.skipped_lines;
    survey_.first_skipped = progress.first_skipped;
  }

 private:
  void show(std::vector<int32_t>& ids, bool is_whole) {
    constexpr size_t most_shown = 2000;
    const char* part = is_whole && ids.size() <= most_shown ? "" : "the start of ";
    ids.resize(std::min(ids.size(), most_shown));
    survey_.shown.push_back(
        {concat(part, "document ", survey_.rows), {ids, std::vector<uint8_t>(ids.size(), 1)}});
  }

  DocumentEncoder encoder_;
  int64_t rows_shown_;
  Survey& survey_;
  int64_t length_ = 0;
};

Survey survey_files(EntryFiles files, const InspectRowsOptions& options,
                    const StoredModel& stored) {
  if (files.token_files.size() + files.prepared.size() > 0)
    reject(options.file, ": this holds tokens, and not rows or text");
  const bool is_plain_text = files.conversations.empty();
  if (options.reading.columns)
    check_columns(is_plain_text ? files.documents : files.conversations, files.reading);
  if (!is_plain_text) return survey_rows(files, options, stored);
  Survey survey{.is_plain_text = true};
  files.reading.threads = 1;
  read_documents(files.documents, files.reading, stored.tokenizer, [&] {
    return std::make_unique<TextSurvey>(stored.tokenizer, options.rows, survey);
  });
  if (survey.rows == 0) {
    reject(options.file,
           survey.skipped > 0 ? ": every row is bad, starting with " : ": this file has no rows",
           survey.first_skipped);
  }
  return survey;
}

Json as_json(const Survey& survey, const StoredModel& stored) {
  Json rows = Json::array();
  for (const auto& [where, example] : survey.shown) {
    rows.push_back(
        {{"where", valid_text(where)},
         {"tokens", example.tokens},
         {"trained", std::vector<bool>(example.is_trained.begin(), example.is_trained.end())},
         {"text", text_of(example, stored.tokenizer->vocabulary())}});
  }
  Json result = {{"rows", rows},
                 {"totals",
                  {{"rows", survey.rows},
                   {"examples", survey.examples},
                   {"tokens", survey.tokens},
                   {"trained_tokens", survey.trained},
                   {"rows_with_nothing_to_learn", survey.untrained_rows},
                   {"longest", survey.longest},
                   {"longer_than_context", survey.too_long}}}};
  if (survey.skipped > 0) result["totals"]["skipped_rows"] = survey.skipped;
  return result;
}

std::string survey_text(const Survey& survey, const StoredModel& stored) {
  std::string text;
  for (const auto& [where, example] : survey.shown) {
    const std::string body = marked_text(example, stored.tokenizer->vocabulary());
    text += concat("--- ", for_terminal(valid_text(where)), ": ",
                   plural(std::ssize(example.tokens), "token"), ", ",
                   with_commas(std::ranges::count(example.is_trained, 1)), " trained\n", body,
                   body.ends_with('\n') ? "\n" : "\n\n");
  }
  if (!survey.shown.empty())
    text += concat("Trained tokens are between ", opening_mark, " and ", closing_mark, ".\n");
  if (survey.is_plain_text) {
    return concat(text, plural(survey.rows, "document"),
                  " of plain text: ", plural(survey.tokens, "token"), ", all trained\n");
  }
  text += plural(survey.rows, "row");
  if (survey.examples != survey.rows) text += " in " + plural(survey.examples, "example");
  return concat(text, ": ", plural(survey.tokens, "token"), ", ", with_commas(survey.trained),
                " trained\n", plural(survey.untrained_rows, "row"), " with nothing to learn\n",
                "The longest has ", plural(survey.longest, "token"), "; ",
                with_commas(survey.too_long), " beyond the model's context of ",
                with_commas(stored.longest_context()), "\n");
}

}  // namespace

void inspect_rows(Job& job, const InspectRowsOptions& options) {
  if (options.date && !is_date(*options.date))
    throw AgreedError(concat("--date: expected YYYY-MM-DD, but got \"", *options.date, "\""));
  const StoredModel stored = open_model(job, Path(options.model), HubFiles::settings);
  DataConfig data = stored.config.data;
  options.reading.apply_to(data);
  const EntryFiles files = list_entry(
      job, options.file, "PATH", reading_options(data, SettingsFrom::row_flags), DataUse::training);
  Survey survey;
  job.run_with_heartbeat([&] {
    if (!job.is_leader()) return;
    try {
      survey = survey_files(files, options, stored);
    } catch (const InputError& error) {
      reject(for_terminal(valid_text(error.what())));  // a template may quote the row
    }
  });
  if (survey.skipped > 0)
    log::warn(for_terminal(valid_text(describe_skipped(survey.skipped, survey.first_skipped))));
  warn_of_unknown_bytes(*stored.tokenizer, survey.unknown_bytes);
  // JSON that is all ASCII has no raw control character either.
  job.print(options.json ? as_json(survey, stored).dump(-1, ' ', true) + "\n"
                         : survey_text(survey, stored));
}

}  // namespace conclave
