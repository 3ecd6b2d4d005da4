#include "launch/config/yaml_document.h"

#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/util/characters.h"
#include "core/util/error.h"

namespace conclave {
namespace {

constexpr size_t deepest = 64;
constexpr int64_t most_values = 300'000;
constexpr int64_t largest_expansion = int64_t{16} << 20;
constexpr const char* written_tag = "written";

template <class... Parts>
[[noreturn]] void refuse(const YAML::Mark& mark, const Parts&... parts) {
  throw YAML::Exception(mark, concat(parts...));
}

// YAML lets a lone CR end a line, but yaml-cpp would continue a comment past it.
void end_lines_with_lf(std::string& text) {
  if (text.find('\0') != std::string::npos) return;  // in UTF-16, 0x0d may be half of a character
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r' && text[i + 1] != '\n') text[i] = '\n';
  }
}

// Looks up source text by YAML::Mark. For UTF-16 and UTF-32 input, only ASCII is preserved.
class Lines {
 public:
  explicit Lines(std::string_view text) : text_(without_bom(text)) {
    is_utf8_ = std::erase(text_, '\0') == 0;
    if (!is_utf8_) std::erase_if(text_, [](char c) { return (c & 0x80) != 0; });
    for (size_t at = 0; at < text_.size(); ++at) {
      if (text_[at] == '\n') starts_.push_back(at + 1);
    }
  }

  [[nodiscard]] int size() const { return static_cast<int>(starts_.size()); }

  [[nodiscard]] std::string_view operator[](int index) const {
    if (index < 0 || index >= size()) return {};
    const size_t end = index + 1 < size() ? starts_[index + 1] - 1 : text_.size();
    return std::string_view(text_).substr(starts_[index], end - starts_[index]);
  }

  // The rest of the mark's line.
  [[nodiscard]] std::string_view from(const YAML::Mark& mark) const {
    const std::string_view line = (*this)[mark.line];
    return line.substr(std::min<size_t>(line.size(), mark.column));
  }

  [[nodiscard]] size_t column(const YAML::Mark& mark) const {
    return is_utf8_ ? column_of((*this)[mark.line], mark.column) : mark.column + 1;
  }

 private:
  std::string text_;
  std::vector<size_t> starts_{0};
  bool is_utf8_;
};

YAML::Mark mark_at(int line, size_t column) {
  YAML::Mark mark;
  mark.line = line;
  mark.column = static_cast<int>(column);
  return mark;
}

// Rejects a no-break space or other invisible character in the indentation or next to a key's
// colon. Text pasted from a web page may have one, and YAML would read it as part of a word.
void refuse_false_spaces(const Lines& lines) {
  constexpr std::string_view key_letters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.";
  for (int index = 0; index < lines.size(); ++index) {
    const std::string_view line = lines[index];
    const size_t at = find_invisible(line);
    if (at == std::string_view::npos) continue;
    const size_t key = line.find_first_not_of(" -");
    const size_t key_end = line.find_first_not_of(key_letters, key);
    const size_t next = line.find_first_of(std::string(key_letters) + ":", at);
    const bool is_before_colon =
        at == key_end && next != std::string_view::npos && line[next] == ':';
    const bool is_after_colon = at == key_end + 1 && line[key_end] == ':';
    if (at == line.find_first_not_of(' ') || is_before_colon || is_after_colon)
      refuse(mark_at(index, at), describe_character(line.substr(at)),
             "; type a plain space, or none");
  }
}

// yaml-cpp reads all of a bracketed list into memory before it reports the first item.
void limit_brackets(const Lines& lines) {
  int64_t count = 0;
  for (int index = 0; index < lines.size(); ++index) {
    const std::string_view line = lines[index];
    for (size_t at = 0; (at = line.find_first_of("[{,", at)) != std::string_view::npos; ++at) {
      if (++count > most_values)
        refuse(mark_at(index, at), "over the limit of ", with_commas(most_values),
               " commas and brackets");
    }
  }
}

// An event handler that builds no nodes, and throws once the document exceeds a size limit.
class Limits final : public YAML::EventHandler {
 public:
  explicit Limits(const Lines& lines) : lines_(lines) {}

  // On a stray token, yaml-cpp emits an empty document without consuming the token, and so would
  // loop forever.
  void OnDocumentStart(const YAML::Mark& mark) override {
    if (std::exchange(document_start_, mark.pos) != mark.pos) return;
    const std::string_view rest = lines_.from(mark);
    refuse(mark, rest.empty() ? "this" : describe_character(rest), " is out of place");
  }
  void OnDocumentEnd() override { sizes_.clear(); }

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(mark, anchor, 0); }
  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& value) override {
    add(mark, anchor, std::ssize(value));
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!sizes_.contains(anchor)) refuse(mark, "an alias within its own anchor");
    add(mark, YAML::NullAnchor, sizes_[anchor]);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    if (open_.size() == deepest) refuse(mark, "over the limit of ", deepest, " levels of nesting");
    add(mark, YAML::NullAnchor, 0);
    open_.emplace_back(anchor, expansion_);
  }
  void OnSequenceEnd() override {
    sizes_[open_.back().first] = expansion_ - open_.back().second;
    open_.pop_back();
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value style) override {
    OnSequenceStart(mark, tag, anchor, style);
  }
  void OnMapEnd() override { OnSequenceEnd(); }

 private:
  void add(const YAML::Mark& mark, YAML::anchor_t anchor, int64_t bytes) {
    constexpr int64_t overhead = 16;
    sizes_[anchor] = bytes;
    expansion_ += bytes + overhead;
    if (++values_ > most_values)
      refuse(mark, "over the limit of ", with_commas(most_values), " values");
    if (expansion_ > largest_expansion)
      refuse(mark, "over the limit of ", largest_expansion >> 20,
             " MiB with its aliases written out");
  }

  const Lines& lines_;
  int document_start_ = -1;
  int64_t values_ = 0;
  int64_t expansion_ = 0;
  std::map<YAML::anchor_t, int64_t> sizes_;
  // For each open list or map: its anchor, and the value of `expansion_` before its members.
  std::vector<std::pair<YAML::anchor_t, int64_t>> open_;
};

// Tags explicit nulls (`null`, `~`), so that is_blank can tell them from omitted values. An omitted
// value has the mark of whatever follows it.
void tag_written_nulls(YAML::Node node, const Lines& lines) {
  if (node.IsNull()) {
    std::string_view word = lines.from(node.Mark());
    if (word.starts_with('&'))
      word.remove_prefix(std::min(word.size(), word.find_first_not_of(' ', word.find(' '))));
    if (word.starts_with('~') || lower_case(std::string(word.substr(0, 4))) == "null")
      node.SetTag(written_tag);
  }
  for (const auto& item : node)
    tag_written_nulls(node.IsMap() ? item.second : YAML::Node(item), lines);
}

std::string cause_of(const YAML::Exception& error, const Lines& lines) {
  if (dynamic_cast<const YAML::ParserException*>(&error) == nullptr) return error.msg;
  std::string cause = error.msg;
  if (const std::string_view rest = lines.from(error.mark);
      cause == YAML::ErrorMsg::UNKNOWN_TOKEN && !rest.empty())
    cause = describe_character(rest) + " cannot start a key or a value";
  if (const std::string_view line = lines[error.mark.line];
      line.find('\t') < line.find_first_not_of(" \t"))
    cause = "indent with spaces, not tabs";
  return "this is not valid YAML: " + cause;
}

}  // namespace

YAML::Node load_yaml(std::string text) {
  end_lines_with_lf(text);
  const Lines lines(text);
  refuse_false_spaces(lines);
  limit_brackets(lines);
  std::istringstream stream(text);
  Limits limits(lines);
  for (YAML::Parser parser(stream); parser.HandleNextDocument(limits);) continue;

  const std::vector<YAML::Node> documents = YAML::LoadAll(text);
  if (documents.empty()) return {};
  const auto has_content = [](const YAML::Node& document) { return !document.IsNull(); };
  const auto first = std::ranges::find_if(documents, has_content);
  const YAML::Node& document = first == documents.end() ? documents[0] : *first;
  for (auto other = first; other != documents.end(); ++other) {
    if (other != first && has_content(*other))
      refuse(other->Mark(), "a second YAML document starts here");
  }
  tag_written_nulls(document, lines);
  return document;
}

YAML::Node parse_yaml(std::string text, const std::string& source) {
  try {
    return load_yaml(text);
  } catch (const YAML::Exception& error) {
    end_lines_with_lf(text);
    const Lines lines(text);
    reject(source, ":", error.mark.line + 1, ": column ", lines.column(error.mark), ": ",
           cause_of(error, lines));
  }
}

bool is_blank(const YAML::Node& node) { return node.IsNull() && node.Tag() != written_tag; }

}  // namespace conclave
