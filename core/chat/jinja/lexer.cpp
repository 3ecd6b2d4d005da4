#include "core/chat/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "core/chat/jinja/limits.h"
#include "core/chat/jinja/strings.h"
#include "core/util/characters.h"

namespace conclave::jinja {
namespace {

using Kind = Token::Kind;
constexpr size_t npos = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_in_name(char c) {
  return c == '_' || is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

// Every kind of line end becomes \n, and the last one is dropped.
std::string with_plain_line_ends(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : rest_(source), line_(line) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      read_text();
      if (rest_.empty()) break;
      const char kind = advance(2)[1];
      if (!skip("-")) skip("+");
      kind == '#' ? skip_comment() : read_tag(kind == '%');
    }
    add(Kind::end, "");
    return std::move(tokens_);
  }

 private:
  void add(Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  [[nodiscard]] char peek(size_t ahead) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view advance(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) starts_line_ = taken.back() == '\n';
    return taken;
  }

  bool skip(std::string_view text) {
    return rest_.starts_with(text) && !advance(text.size()).empty();
  }

  void skip_space() { advance(rest_.size() - strip_left(rest_).size()); }

  void read_text() {
    size_t end = rest_.find('{');
    while (end != npos && std::string_view("{%#").find(peek(end + 1)) == npos)
      end = rest_.find('{', end + 1);
    std::string_view text = rest_.substr(0, end);
    if (end != npos && peek(end + 2) == '-') {
      text = strip_right(text);
    } else if (end != npos && peek(end + 2) != '+' && peek(end + 1) != '{') {
      const size_t indent = text.rfind('\n') + 1;
      if ((indent > 0 || starts_line_) && strip_left(text.substr(indent)).empty())
        text = text.substr(0, indent);
    }
    if (!text.empty()) add(Kind::text, text);
    advance(end);
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == npos) refuse("this comment is never closed");
    const std::string_view comment = advance(end + 2);
    if (comment.ends_with("-#}")) {
      skip_space();
    } else if (!comment.ends_with("+#}")) {
      skip("\n");
    }
  }

  bool skip_close(bool is_statement) {
    if (skip(is_statement ? "-%}" : "-}}")) {
      skip_space();
      return true;
    }
    if (!is_statement) return skip("}}");
    if (!skip("%}")) return skip("+%}");
    skip("\n");
    return true;
  }

  void read_tag(bool is_statement) {
    add(is_statement ? Kind::statement : Kind::output, "");
    const int first_line = line_;
    for (int braces = 0;;) {
      skip_space();
      if (rest_.empty()) {
        line_ = first_line;
        refuse("this tag is never closed");
      }
      const int line = line_;
      if (braces <= 0 && skip_close(is_statement)) {
        tokens_.push_back({Kind::close, "", line});
        return;
      }
      braces += peek(0) == '{' ? 1 : peek(0) == '}' ? -1 : 0;
      read_token();
    }
  }

  void read_token() {
    if (peek(0) == '"' || peek(0) == '\'') return read_string();
    if (is_digit(peek(0))) return read_number();
    if (is_in_name(peek(0)))
      return add(Kind::name, advance(std::ranges::find_if_not(rest_, is_in_name) - rest_.begin()));
    for (const char* pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (skip(pair)) return add(Kind::symbol, pair);
    }
    if (std::string_view("+-*/%~<>=()[]{}.,:|").find(peek(0)) == npos)
      refuse("did not expect ", describe_character(rest_));
    add(Kind::symbol, advance(1));
  }

  void read_number() {
    const auto after_digits = [&](size_t at) {
      while (is_digit(peek(at))) ++at;
      return at;
    };
    size_t end = after_digits(0);
    const bool is_index = tokens_.back().kind == Kind::symbol && tokens_.back().text == ".";
    if (!is_index && peek(end) == '.' && is_digit(peek(end + 1))) end = after_digits(end + 1);
    if (peek(end) == 'e' || peek(end) == 'E') {
      const size_t digits = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if (is_digit(peek(digits))) end = after_digits(digits);
    }
    add(Kind::number, advance(end));
  }

  void read_string() {
    const int first_line = line_;
    const std::string_view quote = advance(1);
    std::string text;
    while (!skip(quote)) {
      if (rest_.empty()) {
        line_ = first_line;
        refuse("this string is never closed");
      }
      text += skip("\\") ? read_escape() : std::string(advance(1));
    }
    tokens_.push_back({Kind::string, text, first_line});
  }

  std::string read_escape() {
    if (skip("\n")) return "";
    if (const size_t at = std::string_view("\\'\"abfnrtv").find(peek(0)); at != npos) {
      advance(1);
      return {"\\'\"\a\b\f\n\r\t\v"[at]};
    }
    if (peek(0) == 'N') refuse("the escape \\N is not supported");
    const size_t width = skip("x") ? 2 : skip("u") ? 4 : skip("U") ? 8 : 0;
    const std::string_view digits = rest_.substr(0, width > 0 ? width : 3);
    uint32_t code = 0;
    const char* start = digits.data();
    const size_t used =
        std::from_chars(start, start + digits.size(), code, width > 0 ? 16 : 8).ptr - start;
    if (width == 0 && used == 0) return "\\";
    if (used < width || code > 0x10ffff || (code >= 0xd800 && code < 0xe000))
      refuse("an escape in this string is not a character");
    advance(used);
    return encode_character(static_cast<int32_t>(code));
  }

  std::string_view rest_;
  int& line_;
  bool starts_line_ = true;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
  const std::string text = with_plain_line_ends(source);
  line = 1;
  return Lexer(text, line).run();
}

}  // namespace conclave::jinja
