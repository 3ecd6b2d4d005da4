#include "launch/data/prompt_file.h"

#include "core/chat/chat_template.h"
#include "core/data/text/columns.h"
#include "core/data/text/rows.h"
#include "launch/data/entry_files.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

void check_limits(const PromptRow& row, const PromptLimits& limits) {
  if (std::ssize(row.tokens) > limits.context) {
    reject(row.where, ": this prompt has ", plural(std::ssize(row.tokens), "token"),
           ", more than the context of ", with_commas(limits.context));
  }
  if (const int32_t largest = std::ranges::max(row.tokens); largest >= limits.vocabulary) {
    reject(row.where, ": this prompt needs token ", largest, ", but the model has a vocabulary of ",
           limits.vocabulary);
  }
}

}  // namespace

PromptFile::PromptFile(const Job& job, const std::string& path, const std::string& key,
                       DocumentOptions reading, SharedTokenizer tokenizer, std::string date,
                       const PromptLimits& limits,
                       const std::function<void(const PromptRow&)>& check)
    : file_(file_of_questions(job, path, key)),
      reading_(std::move(reading)),
      tokenizer_(std::move(tokenizer)),
      date_(std::move(date)),
      limits_(limits) {
  uint64_t checksum = 0;
  int64_t skipped = 0;
  std::string first_skipped;
  job.run_with_heartbeat([&] {
    const PromptSource next = read([&](const std::string& fault) {
      if (skipped++ == 0) first_skipped = fault;
    });
    for (; const std::optional<NumberedPrompt> row = next(); ++rows_) {
      if (check && job.is_leader()) check(row->second);
      numbers_checksum_ = random_bits(numbers_checksum_, row->first);
      for (const int32_t token : row->second.tokens) checksum = random_bits(checksum, token);
    }
    if (rows_ == 0)
      reject(key, ": ", path, " has no prompts", skipped > 0 ? "; " : "", first_skipped);
  });
  if (skipped > 0) log::warn(describe_skipped(skipped, first_skipped));
  job.expect_same({{concat(key, " (", path, ")"),
                    concat(plural(rows_, "row"), " with checksum ", std::hex, checksum)}});
}

PromptSource PromptFile::read(const std::function<void(const std::string&)>& on_skipped) const {
  const auto rows = std::make_shared<std::unique_ptr<RecordSource>>(RecordSource::open(file_));
  const auto encoder = std::make_shared<ConversationEncoder>(tokenizer_, date_);
  return [=, this, number = int64_t{-1}]() mutable -> std::optional<NumberedPrompt> {
    while (const std::optional<Record> record = (*rows)->next()) {
      ++number;
      try {
        const Row row = parse_record(file_, *record);
        PromptRow prompt = encoder->encode_prompt(with_our_names(row.fields, reading_.columns),
                                                  row.fields, row.where);
        check_limits(prompt, limits_);
        return NumberedPrompt{number, std::move(prompt)};
      } catch (const MissingTemplate&) {
        throw;
      } catch (const InputError& error) {
        if (!reading_.skips_malformed_lines) reject(error.what(), reading_.how_to_skip());
        if (on_skipped) on_skipped(error.what());
      }
    }
    return {};
  };
}

std::vector<PromptRow> prompts_in(const Documents& documents) {
  std::vector<PromptRow> rows;
  for (auto first = documents.inputs.begin(); const int64_t length : documents.lengths) {
    rows.push_back(PromptRow::from_note(documents.notes[rows.size()], {first, first + length}));
    first += length;
  }
  return rows;
}

PromptSource source_of(std::span<const PromptRow> rows, int64_t first) {
  return [=, next = int64_t{0}]() mutable -> std::optional<NumberedPrompt> {
    if (next == std::ssize(rows)) return {};
    ++next;
    return NumberedPrompt{first + next - 1, rows[next - 1]};
  };
}

}  // namespace conclave
