#pragma once

#include "core/chat/conversation_encoder.h"
#include "core/data/batch_source.h"
#include "core/data/text/documents.h"
#include "launch/job/job.h"

namespace conclave {

// Gives rows one at a time, each with its number from 0, and then nothing.
using NumberedPrompt = std::pair<int64_t, PromptRow>;
using PromptSource = std::function<std::optional<NumberedPrompt>()>;

// What a model can take.
struct PromptLimits {
  int64_t context;
  int64_t vocabulary;
};

// A file of rows to answer. It is read again each time, so no number of rows fills the memory.
class PromptFile {
 public:
  // Collective. Reads every row once, so that a bad one is refused before any work is done. `key`
  // names the option that gave the path. The leader's `check` may refuse a row too.
  PromptFile(const Job& job, const std::string& path, const std::string& key,
             DocumentOptions reading, SharedTokenizer tokenizer, std::string date,
             const PromptLimits& limits, const std::function<void(const PromptRow&)>& check = {});

  [[nodiscard]] const Path& path() const { return file_; }
  [[nodiscard]] int64_t rows() const { return rows_; }
  // The same for two files that have the same rows to answer.
  [[nodiscard]] uint64_t numbers_checksum() const { return numbers_checksum_; }
  // This object must outlive the result. A bad row that is skipped keeps its number.
  [[nodiscard]] PromptSource read() const { return read({}); }

 private:
  [[nodiscard]] PromptSource read(const std::function<void(const std::string&)>& on_skipped) const;

  Path file_;
  DocumentOptions reading_;
  SharedTokenizer tokenizer_;
  std::string date_;
  PromptLimits limits_;
  int64_t rows_ = 0;
  uint64_t numbers_checksum_ = 0;
};

// The rows of documents that were read as prompts.
std::vector<PromptRow> prompts_in(const Documents& documents);

// `rows` must outlive the result. They are numbered from `first`.
PromptSource source_of(std::span<const PromptRow> rows, int64_t first = 0);

}  // namespace conclave
