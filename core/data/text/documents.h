#pragma once

// Streams the documents of many files through all cores. A text file is one document. A file whose
// name has .jsonl, .ndjson or .json has one in each line, unless the options give the format.

#include <functional>

#include "core/tokenizer/tokenizer.h"
#include "core/util/files.h"

namespace conclave {

enum class DocumentFormat : std::uint8_t { by_name, text, json_lines };

[[nodiscard]] bool is_json_lines(Path file, DocumentFormat format);

struct DocumentOptions {
  DocumentFormat format = DocumentFormat::by_name;
  std::string field = "text";  // of each JSON line
  bool skips_malformed_lines = false;
  int threads = 0;  // 0: one for each core that this process may use
};

// A document, or a part of a long one. Parts are cut where that changes no id.
struct Passage {
  std::string text;  // CRLF in a text file has become LF
  bool ends_document;
};

struct ReadingProgress {
  int64_t stored_bytes = 0;  // read so far
  int64_t total_stored_bytes = 0;
  int64_t documents = 0;
  int64_t skipped_lines = 0;
  std::string first_skipped;  // its place and its fault
};

// Each thread gets a worker of its own.
class DocumentWorker {
 public:
  virtual ~DocumentWorker() = default;

  // At the same time as other workers.
  virtual void work(const std::vector<Passage>& passages) = 0;

  // Follows each call of `work`. Workers take turns at this, in the order of the input.
  virtual void deliver(const ReadingProgress& progress) = 0;
};

// The first fault in the input's order is raised, as an InputError with its file and line.
// Text must be UTF-8 unless the tokenizer is bytes.
ReadingProgress read_documents(const std::vector<Path>& files, const DocumentOptions& options,
                               const SharedTokenizer& tokenizer,
                               const std::function<std::unique_ptr<DocumentWorker>()>& make_worker);

}  // namespace conclave
