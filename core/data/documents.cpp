#include "core/data/documents.h"

#include <omp.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "core/data/text_stream.h"
#include "core/tokenizer/encoder.h"
#include "core/tokenizer/unicode.h"
#include "core/util/json.h"

namespace conclave {
namespace {

constexpr size_t block_bytes = size_t{1} << 19;
constexpr size_t longest_unbroken = size_t{64} << 20;

bool is_json_lines(Path path) {
  const auto extension = [&] { return lower_case(path.extension()); };
  if (extension() == ".gz" || extension() == ".zst" || extension() == ".zstd") path = path.stem();
  return extension() == ".jsonl" || extension() == ".ndjson" || extension() == ".json";
}

// Whole JSON lines, or a part of a text.
struct Block {
  const Path* file;
  int64_t first_line;
  std::string bytes;
  bool ends_file;
  int64_t stored_bytes;  // of all files, up to here
};

class BlockReader {
 public:
  BlockReader(const std::vector<Path>& files, const SharedTokenizer& tokenizer)
      : files_(files), encoder_(tokenizer) {}

  std::optional<Block> next() {
    if (index_ == files_.size()) return {};
    const Path& file = files_[index_];
    if (!stream_) stream_.emplace(file);
    size_t cut = 0;
    bool more = true;
    while (cut == 0 && (more = read_more(file))) {
      if (pending_.size() < block_bytes) continue;
      // The last byte is held back, so that the block which ends a file is never empty.
      const std::string_view text(pending_.data(), pending_.size() - 1);
      cut = is_json_lines(file) ? text.rfind('\n') + 1 : encoder_.find_cut(text);
      if (cut == 0 && text.size() > longest_unbroken) {
        reject(file.string(), ":", line_, ": found no ",
               is_json_lines(file) ? "line break" : "space", " in ", longest_unbroken >> 20,
               " MiB, which is the limit");
      }
    }
    Block block{&file, line_, pending_.substr(0, more ? cut : pending_.size()), !more,
                earlier_bytes_ + stream_->stored_bytes_read()};
    pending_.erase(0, block.bytes.size());
    line_ += std::ranges::count(block.bytes, '\n');
    if (!more) {
      earlier_bytes_ = block.stored_bytes;
      stream_.reset();
      line_ = 1;
      ++index_;
    }
    return block;
  }

 private:
  bool read_more(const Path& file) {
    const size_t known = pending_.empty() ? 0 : pending_.size() - 1;
    if (!stream_->read(pending_, std::clamp(pending_.size(), size_t{1} << 14, 8 * block_bytes))) {
      return false;
    }
    size_t kept = pending_.find('\r', known);
    if (kept == std::string::npos || is_json_lines(file)) return true;
    for (size_t i = kept; i < pending_.size(); ++i) {
      if (pending_[i] != '\r' || pending_[i + 1] != '\n') pending_[kept++] = pending_[i];
    }
    pending_.resize(kept);
    return true;
  }

  const std::vector<Path>& files_;
  Encoder encoder_;
  size_t index_ = 0;
  std::optional<TextStream> stream_;
  std::string pending_;
  int64_t line_ = 1;
  int64_t earlier_bytes_ = 0;
};

struct Parsed {
  std::vector<Passage> passages;
  std::vector<std::string> faults;  // of the lines that were skipped
};

Parsed parse_text(Block& block, bool needs_utf8) {
  const auto refuse = [&](size_t offset, const char* fault) {
    if (offset == std::string::npos) return;
    const auto line = block.first_line + std::ranges::count(block.bytes.substr(0, offset), '\n');
    reject(block.file->string(), ":", line, ": ", fault);
  };
  refuse(block.bytes.find('\0'), "this is binary data, not text: it has a zero byte");
  if (needs_utf8)
    refuse(find_invalid_utf8(block.bytes), "this is not UTF-8; save the file as UTF-8");
  Parsed parsed;
  if (!block.bytes.empty()) parsed.passages.push_back({std::move(block.bytes), block.ends_file});
  return parsed;
}

Parsed parse_lines(const Block& block, const DocumentOptions& options) {
  Parsed parsed;
  std::string_view rest = block.bytes;
  for (int64_t number = block.first_line; !rest.empty(); ++number) {
    const std::string_view line =
        without_bom(rest.substr(0, rest.find('\n')));  // as `cat` leaves them
    rest.remove_prefix(std::min(rest.size() - 1, rest.find('\n')) + 1);
    if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    nlohmann::json fields = nlohmann::json::parse(line, nullptr, false);
    const auto field = fields.find(options.field);
    if (field != fields.end() && field->is_string()) {
      auto& text = field->get_ref<std::string&>();
      if (!text.empty()) parsed.passages.push_back({std::move(text), true});
      continue;
    }
    std::string fault = "this line has no text in a field \"" + options.field + '"';
    if (fields.is_discarded()) {
      fault = line.find("\r{") == std::string_view::npos
                  ? "this line is not valid JSON in UTF-8"
                  : "lines end in CR alone; save the file with LF or CRLF";
    }
    parsed.faults.push_back(concat(block.file->string(), ":", number, ": ", fault));
    if (!options.skips_malformed_lines) {
      reject(parsed.faults[0],
             ". See the options --field and --skip-malformed of `conclave prepare`");
    }
  }
  return parsed;
}

// Threads take blocks in turn, work on them side by side, and deliver them in turn.
class Pipeline {
 public:
  Pipeline(const std::vector<Path>& files, const DocumentOptions& options,
           const SharedTokenizer& tokenizer)
      : options_(options), needs_utf8_(!tokenizer->is_bytes()), reader_(files, tokenizer) {
    for (const Path& file : files) progress_.total_stored_bytes += InputFile(file).size();
  }

  void run(DocumentWorker& worker) {
    for (bool going = true; going;) {
      std::unique_lock reading(reading_);
      const int64_t ticket = tickets_++;
      std::optional<Block> block;
      Parsed parsed;
      std::exception_ptr error;
      try {
        if (!exhausted_) {
          exhausted_ = true;  // and stays so if the reader fails
          block = reader_.next();
          exhausted_ = !block;
        }
        reading.unlock();
        if (block) {
          parsed = is_json_lines(*block->file) ? parse_lines(*block, options_)
                                               : parse_text(*block, needs_utf8_);
          worker.work(parsed.passages);
        }
      } catch (...) {
        error = std::current_exception();
        if (reading) reading.unlock();
      }

      std::unique_lock delivering(delivering_);
      turn_changed_.wait(delivering, [&] { return turn_ == ticket; });
      if (!error_) error_ = error;
      if (!error_ && block) deliver(*block, parsed, worker);
      going = block && !error_;
      ++turn_;
      turn_changed_.notify_all();
    }
  }

  [[nodiscard]] ReadingProgress result() const {
    if (error_) std::rethrow_exception(error_);
    return progress_;
  }

 private:
  void deliver(const Block& block, const Parsed& parsed, DocumentWorker& worker) try {
    progress_.stored_bytes = block.stored_bytes;
    progress_.documents += std::ranges::count(parsed.passages, true, &Passage::ends_document);
    if (progress_.skipped_lines == 0 && !parsed.faults.empty())
      progress_.first_skipped = parsed.faults[0];
    progress_.skipped_lines += std::ssize(parsed.faults);
    worker.deliver(progress_);
  } catch (...) {
    error_ = std::current_exception();
  }

  const DocumentOptions& options_;
  bool needs_utf8_;

  std::mutex reading_;
  BlockReader reader_;
  int64_t tickets_ = 0;
  bool exhausted_ = false;

  std::mutex delivering_;
  std::condition_variable turn_changed_;
  int64_t turn_ = 0;
  ReadingProgress progress_;
  std::exception_ptr error_;
};

}  // namespace

ReadingProgress read_documents(
    const std::vector<Path>& files, const DocumentOptions& options,
    const SharedTokenizer& tokenizer,
    const std::function<std::unique_ptr<DocumentWorker>()>& make_worker) {
  Pipeline pipeline(files, options, tokenizer);
  std::vector<std::jthread> threads(options.threads > 0 ? options.threads : omp_get_num_procs());
  for (std::jthread& thread : threads) {
    thread = std::jthread([&pipeline, worker = make_worker()] { pipeline.run(*worker); });
  }
  threads.clear();
  return pipeline.result();
}

}  // namespace conclave
