#include "core/data/text/json_array.h"

#include "core/data/text/text_stream.h"
#include "core/tokenizer/unicode.h"
#include "core/util/characters.h"
#include "core/util/error.h"

namespace conclave {
namespace {

constexpr std::string_view white_space = " \t\r\n";

// Finds each element's end by its quotes and brackets. scan_json_line checks what is between them.
class JsonArray final : public RecordSource {
 public:
  explicit JsonArray(const Path& file) : file_(file), stream_(file) {
    skip_space();
    if (has_more()) take();  // the opening bracket
  }

  std::optional<Record> next() override {
    if (is_closed_) return {};
    if (next_in_array() == ']') {
      take();
      skip_space();
      if (has_more()) expected("the end of the file after the array");
      is_closed_ = true;
      return {};
    }
    if (rows_ > 0) {
      if (buffer_[at_] != ',') expected("a comma or ]");
      take();
      if (next_in_array() == ']') refuse("a trailing comma before ]");
    }
    if (buffer_[at_] == ',' || buffer_[at_] == '}') expected("the { that starts an object");
    return element();
  }

  [[nodiscard]] int64_t stored_bytes_read() const override { return stream_.stored_bytes_read(); }

 private:
  bool has_more() {
    if (at_ < buffer_.size()) return true;
    buffer_.clear();
    at_ = 0;
    return stream_.read(buffer_, 1 << 16);
  }

  char take() {
    const char byte = buffer_[at_++];
    if (byte == '\n') {
      ++line_;
      indent_ = 0;
    } else if (!continues_character(byte)) {
      ++indent_;
    }
    return byte;
  }

  void skip_space() {
    while (has_more() && white_space.find(buffer_[at_]) != std::string_view::npos) take();
  }

  char next_in_array() {
    skip_space();
    if (!has_more()) refuse("the file ends before the ] that closes its array");
    return buffer_[at_];
  }

  [[noreturn]] void refuse(const std::string& fault) const {
    reject(file_.string(), ":", line_, ": column ", indent_ + 1, ": ", fault);
  }

  [[noreturn]] void expected(const char* wanted) {
    stream_.read(buffer_, 4);  // completes a character that the buffer cuts
    refuse(concat("expected ", wanted, ", but found ",
                  describe_character(std::string_view(buffer_).substr(at_))));
  }

  Record element() {
    ++rows_;
    Record record{.line = line_, .indent = indent_, .row = line_ == last_start_ ? rows_ : 0};
    last_start_ = line_;
    int64_t depth = 0;
    bool in_string = false;
    bool is_escaped = false;
    while (has_more()) {
      if (depth == 0 && !in_string && (buffer_[at_] == ',' || buffer_[at_] == ']')) return record;
      if (record.text.size() > longest_unbroken) {
        refuse_unended(record,
                       concat("this row is over ", longest_unbroken >> 20, " MiB, the limit"));
      }
      const char byte = take();
      record.text += byte;
      if (in_string) {
        if (byte == '\n') refuse_unended(record, "a string holds a line break; write it as \\n");
        in_string = is_escaped || byte != '"';
        is_escaped = !is_escaped && byte == '\\';
      } else if (byte == '"') {
        in_string = true;
      } else if (byte == '{' || byte == '[') {
        ++depth;
      } else if ((byte == '}' || byte == ']') && --depth <= 0) {
        return record;
      }
    }
    refuse_unended(record, "the file ends within this row");
  }

  // A missing quote or bracket hides an element's end, and is then the error to report.
  [[noreturn]] void refuse_unended(const Record& record, const std::string& otherwise) const {
    constexpr size_t longest_word = 10;  // the longest JSON literal that the text may cut short
    const JsonLine scanned = scan_json_line(record.text, "");
    if (!scanned.fault.empty() && scanned.fault_offset + longest_word < record.text.size())
      reject(describe_syntax_error(file_, record, scanned));
    reject(place_of(file_, record), ": ", otherwise);
  }

  Path file_;
  TextStream stream_;
  std::string buffer_;
  size_t at_ = 0;
  int64_t line_ = 1;
  int64_t indent_ = 0;
  int64_t rows_ = 0;
  int64_t last_start_ = 0;  // the line on which the last element started
  bool is_closed_ = false;
};

}  // namespace

bool is_json_array(const Path& file) {
  std::string head;
  for (TextStream stream(file); head.empty() && stream.read(head, 1 << 12);)
    head.erase(0, head.find_first_not_of(white_space));
  if (!head.starts_with('[')) return false;
  // Within an array, only a bracket, a comma or a colon can come before an object.
  const size_t second_line = head.find_first_not_of(white_space, head.find('\n'));
  if (second_line == std::string::npos || head[second_line] != '{') return true;
  const char before = head[head.find_last_not_of(white_space, second_line - 1)];
  return before == '[' || before == ',' || before == ':';
}

std::unique_ptr<RecordSource> open_json_array(const Path& file) {
  return std::make_unique<JsonArray>(file);
}

}  // namespace conclave
