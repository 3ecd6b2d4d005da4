#include "core/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "core/util/error.h"

namespace conclave {
namespace {

constexpr int deepest = 64;
constexpr size_t longest = 1 << 16;
constexpr std::string_view word_members = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";

// A set of characters: the union of the PCRE2 class [members] and the patterns in `others`.
struct CharacterSet {
  std::string members;
  std::vector<std::string> others;

  void add(const CharacterSet& set) {
    members += set.members;
    others.insert(others.end(), set.others.begin(), set.others.end());
  }

  [[nodiscard]] bool is_empty() const { return members.empty() && others.empty(); }

  // A pattern that matches one character of the set, and can be followed by a quantifier.
  [[nodiscard]] std::string pattern() const {
    std::string all = members.empty() ? "" : "[" + members + "]";
    for (const std::string& other : others) all += (all.empty() ? "" : "|") + other;
    return others.size() + (members.empty() ? 0 : 1) > 1 ? "(?>" + all + ")" : all;
  }

  [[nodiscard]] CharacterSet complement() const {
    return {"", {others.empty() ? "[^" + members + "]" : "(?:(?!" + pattern() + ")(?s:.))"}};
  }
};

// The set \w. Outside brackets, Oniguruma's table for Latin-1 also includes ², ³, ¹, ¼, ½ and ¾.
CharacterSet word_characters(bool in_brackets) {
  return {concat(word_members, in_brackets ? "" : R"(\xb2\xb3\xb9\xbc-\xbe)")};
}

bool compiles(const std::string& pattern) {
  int status = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                   PCRE2_UTF, &status, &offset, nullptr);
  const bool is_valid = code != nullptr;
  pcre2_code_free(code);
  return is_valid;
}

// The class members for a property name that PCRE2 lacks. `name` is lower case, without separators.
std::optional<std::string> property_members(const std::string& name) {
  // clang-format off
  static const std::map<std::string, std::string> categories{
      {"letter", "L"}, {"casedletter", "L&"}, {"lc", "L&"}, {"uppercaseletter", "Lu"},
      {"lowercaseletter", "Ll"}, {"titlecaseletter", "Lt"}, {"modifierletter", "Lm"},
      {"otherletter", "Lo"}, {"mark", "M"}, {"nonspacingmark", "Mn"}, {"spacingmark", "Mc"},
      {"enclosingmark", "Me"}, {"number", "N"}, {"decimalnumber", "Nd"}, {"digit", "Nd"},
      {"letternumber", "Nl"}, {"othernumber", "No"}, {"punctuation", "P"}, {"punct", "P"},
      {"symbol", "S"}, {"separator", "Z"}, {"spaceseparator", "Zs"}, {"other", "C"},
      {"control", "Cc"}, {"cntrl", "Cc"}, {"format", "Cf"}, {"alpha", "Alphabetic"},
      {"upper", "Uppercase"}, {"lower", "Lowercase"}, {"space", "White_Space"}};
  // clang-format on
  if (categories.contains(name)) return "\\p{" + categories.at(name) + "}";
  if (name == "alnum") return R"(\p{Alphabetic}\p{Nd})";
  if (name == "blank") return R"(\p{Zs}\t)";
  if (name == "xdigit") return "0-9A-Fa-f";
  if (name == "ascii") return R"(\x00-\x7f)";
  return {};
}

class Translator {
 public:
  Translator(const std::string& pattern, const std::string& source)
      : pattern_(pattern), rest_(pattern), source_(source) {}

  std::string translate() {
    if (pattern_.size() > longest)
      reject(source_, ": a split pattern is over ", longest, " bytes long");
    std::string result = alternatives({});
    if (!rest_.empty()) refuse("a ) that closes nothing");
    return result;
  }

 private:
  static constexpr const char* anchor_kinds = "an anchor or \\R";

  struct Options {
    bool ignores_case = false;
    bool dot_takes_all = false;
    bool is_extended = false;
    int depth = 0;
  };

  [[noreturn]] void refuse(const std::string& construct) const {
    reject(source_, ": cannot use the split pattern ", pattern_, ", because it has ", construct);
  }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  std::string take_character() {
    if (rest_.empty()) refuse("an unfinished end");
    size_t size = 1;
    while (size < rest_.size() && (rest_[size] & 0xc0) == 0x80) ++size;
    std::string character(rest_.substr(0, size));
    rest_.remove_prefix(size);
    return character;
  }

  std::string take_any(std::string_view allowed, size_t most = 10) {
    std::string text(rest_.substr(0, std::min(most, rest_.find_first_not_of(allowed))));
    rest_.remove_prefix(text.size());
    return text;
  }

  std::string take_until(std::string_view end) {
    std::string text;
    while (!take(end)) text += take_character();
    return text;
  }

  void deepen(int& depth) const {
    if (++depth > deepest) refuse(concat("over ", deepest, " levels of nesting"));
  }

  void skip_comments(const Options& options) {
    for (size_t before = 0; std::exchange(before, rest_.size()) != rest_.size();) {
      if (take("(?#")) {
        while (!take(")")) {
          take("\\");
          take_character();
        }
      }
      if (!options.is_extended) continue;
      take_any(" \t\n\r\f");
      if (take("#")) rest_.remove_prefix(std::min(rest_.size(), rest_.find('\n')));
    }
  }

  // Translates up to the next unmatched closing parenthesis, or to the end of the pattern.
  std::string alternatives(Options options) {
    deepen(options.depth);
    std::string result;
    for (skip_comments(options); !rest_.empty() && rest_[0] != ')'; skip_comments(options)) {
      if (take("|")) {
        result += '|';
        last_letter_ = 0;
      } else {
        const int anchors_before = anchors_;
        const std::string item = atom(options);
        result += repeated(item, options, anchors_ > anchors_before);
      }
    }
    return result;
  }

  // Appends the quantifiers that follow an atom. In Oniguruma quantifiers can be stacked, only ?, *
  // and + have a possessive form, and {n} has no lazy form.
  std::string repeated(std::string atom, Options options, bool has_anchor) {
    for (bool is_first = true;; is_first = false) {
      skip_comments(options);
      std::string quantifier = take_any("?*+", 1);
      if (!quantifier.empty()) {
        quantifier += take_any("?+", 1);
      } else {
        quantifier = interval();
        if (quantifier.find(',') != std::string::npos) quantifier += take_any("?", 1);
      }
      if (quantifier.empty()) return atom;
      if (has_anchor && quantifier[0] == '{') refuse(concat(anchor_kinds, " under a count"));
      ++variations_;
      deepen(options.depth);
      if (!is_first) atom = concat("(?:", atom, ")");
      atom += quantifier;
    }
  }

  // Parses a {n,m} quantifier. If none comes next, consumes nothing and returns "".
  std::string interval() {
    const std::string_view start = rest_;
    if (!take("{")) return "";
    const std::string least = take_any("0123456789");
    const std::string comma = take_any(",", 1);
    const std::string most = take_any("0123456789");
    if (!take("}") || (least.empty() && most.empty())) {
      rest_ = start;
      return "";
    }
    return concat("{", least.empty() ? "0" : least, comma, most, "}");
  }

  std::string atom(const Options& options) {
    if (take("(")) return group(options);
    if (!take_any("?*+", 1).empty() || !interval().empty()) refuse("a quantifier of nothing");
    const char letter = std::exchange(last_letter_, 0);
    for (const char* anchor : {"^", "$", "\\A", "\\z", "\\Z", "\\b", "\\B", "\\R"}) {
      anchors_ += rest_.starts_with(anchor) ? 1 : 0;
    }
    variations_ += rest_.starts_with("\\R") ? 1 : 0;
    if (take("[")) return brackets(options).pattern();
    if (take(".")) return options.dot_takes_all ? "(?s:.)" : ".";
    if (take("^")) return R"((?:\A|(?<=\n)(?!\z)))";
    if (take("$")) return R"((?=\n|\z))";
    if (take("\\O")) return "(?s:.)";
    for (const char* same : {"\\A", "\\z", "\\Z", "\\R", "\\N"}) {
      if (take(same)) return same;
    }
    if (const bool is_edge = take("\\b"); is_edge || take("\\B")) {
      const std::string word = word_characters(false).pattern();
      return concat("(?-i:(?<=", word, is_edge ? ")(?!" : ")(?=", word, ")|(?<!", word,
                    is_edge ? ")(?=" : ")(?!", word, "))");
    }
    if (const std::optional<CharacterSet> set = named_set(false)) {
      // Unless they are in brackets, PCRE2 wrongly treats two negated properties as disjoint.
      const std::string& members = set->members;
      const bool is_token_file = members == "\\d" || members == "\\P{White_Space}" ||
                                 (members.starts_with("\\p") && members.rfind('\\') == 0);
      const std::string text = is_token_file ? members : set->pattern();
      return options.ignores_case ? "(?-i:" + text + ")" : text;
    }
    std::string text = literal(options, "{}]");
    // Under (?i), Oniguruma matches these letter pairs to one character, such as ß or a ligature.
    if (options.ignores_case && text.size() == 1) {
      last_letter_ = lower_case(text)[0];
      const std::string pair{letter, last_letter_};
      if (pair == "ss" || pair == "st" || pair == "ff" || pair == "fi" || pair == "fl")
        refuse(concat('"', pair, "\" under (?i)"));
    }
    return text;
  }

  std::string group(Options options) {
    std::string opening = "(";
    if (take("*")) refuse("(*");
    if (take("?")) {
      opening = "";
      for (const char* kind : {":", "=", "!", "<=", "<!", ">"}) {
        if (opening.empty() && take(kind)) opening = concat("(?", kind);
      }
    }
    if (opening.empty() && (rest_.starts_with('<') || rest_.starts_with('\''))) {
      take_until(take_character() == "<" ? ">" : "'");
      opening = "(";
    }
    if (opening.empty()) {
      const bool ignored_case = options.ignores_case;
      set_options(take_any("imx-"), options);
      opening = options.ignores_case == ignored_case ? "(?:" : ignored_case ? "(?-i:" : "(?i:";
      // A bare (?i) or the like covers the rest of the enclosing group, including its alternatives.
      if (take(")")) return opening + alternatives(options) + ")";
      if (!take(":")) refuse("the group or option (?" + take_character());
    }
    const int anchors_before = anchors_;
    const int variations_before = ++variations_;
    const std::string inside = alternatives(options);
    if (!take(")")) refuse("a ( that is not closed");
    if (opening.starts_with("(?<") && anchors_ > anchors_before &&
        variations_ > variations_before) {
      refuse(concat(anchor_kinds, " in a look-behind whose length can vary"));
    }
    return opening + inside + ")";
  }

  static void set_options(const std::string& letters, Options& options) {
    bool value = true;
    for (const char letter : letters) {
      if (letter == '-') value = false;
      if (letter == 'i') options.ignores_case = value;
      if (letter == 'm') options.dot_takes_all = value;
      if (letter == 'x') options.is_extended = value;
    }
  }

  // Parses a character class, from after its opening bracket through its closing one.
  CharacterSet brackets(Options options) {
    deepen(options.depth);
    const bool is_negated = take("^");
    std::string conditions;
    CharacterSet set;
    if (take("]")) set.members = "\\]";
    while (!take("]")) {
      const std::string_view start = rest_;
      if (take("&&")) {
        if (set.is_empty() || rest_.starts_with(']')) refuse("&& with nothing on one side");
        conditions += "(?=" + std::exchange(set, {}).pattern() + ")";
      } else if (take("[:")) {
        set.add(posix_class());
      } else if (take("[")) {
        set.add(brackets(options));
      } else if (const std::optional<CharacterSet> named = named_set(true)) {
        set.add(*named);
      } else {
        set.members += range(options);
        continue;
      }
      const std::string_view item = start.substr(0, start.size() - rest_.size());
      if (options.ignores_case && item != "\\s" && item != "\\d" && item != "\\h")
        refuse(concat(item, " in brackets under (?i)"));
    }
    if (!conditions.empty()) set = {"", {"(?:" + conditions + set.pattern() + ")"}};
    return is_negated ? set.complement() : set;
  }

  std::string range(const Options& options) {
    const auto member = [&] { return take("\\b") ? "\\x08" : literal(options, "^-[:.="); };
    std::string text = member();
    if (rest_.starts_with("-]") || rest_.starts_with("-&&") || !take("-")) return text;
    if (rest_.starts_with('[')) refuse("a range that ends in [");
    return text + "-" + member();
  }

  CharacterSet posix_class() {
    const bool is_negated = take("^");
    const std::string name = take_any("abcdefghijklmnopqrstuvwxyz");
    std::optional<std::string> members = property_members(name);
    if (name == "word") members = word_members;
    if (name == "punct") members = R"(\p{P}\p{S})";
    if (!take(":]") || !members) refuse(concat("[:", name));
    return is_negated ? CharacterSet{*members}.complement() : CharacterSet{*members};
  }

  // Parses an escape such as \d or \p{L}. If none comes next, consumes nothing and returns nullopt.
  std::optional<CharacterSet> named_set(bool in_brackets) {
    if (take("\\s")) return CharacterSet{"\\p{White_Space}"};
    if (take("\\S")) return CharacterSet{"\\P{White_Space}"};
    if (take("\\d")) return CharacterSet{"\\d"};
    if (take("\\D")) return CharacterSet{"\\D"};
    if (take("\\h")) return property("xdigit", false, in_brackets);
    if (take("\\H")) return property("xdigit", true, in_brackets);
    if (take("\\w")) return property("word", false, in_brackets);
    if (take("\\W")) return property("word", true, in_brackets);
    const bool is_negated = take("\\P{");
    if (!is_negated && !take("\\p{")) return {};
    const bool has_caret = take("^");
    return property(take_until("}"), is_negated != has_caret, in_brackets);
  }

  [[nodiscard]] CharacterSet property(const std::string& name, bool is_negated,
                                      bool in_brackets) const {
    std::string key = lower_case(name);
    std::erase_if(key, [](char c) { return c == ' ' || c == '_' || c == '-'; });
    if (const auto members = property_members(key); members || key == "word") {
      const CharacterSet set = members ? CharacterSet{*members} : word_characters(in_brackets);
      return is_negated ? set.complement() : set;
    }
    // Try "sc:" first: in PCRE2 a bare script name also matches shared characters, like 。 for Han.
    if (key.find_first_not_of("abcdefghijklmnopqrstuvwxyz") == std::string::npos) {
      for (const char* kind : {"sc:", ""}) {
        const std::string text = concat(is_negated ? "\\P{" : "\\p{", kind, name, "}");
        if (compiles(text)) return {text};
      }
    }
    refuse(concat("the property \\p{", name, "}"));
  }

  // Translates one literal character. Those in `special` are escaped, because PCRE2 might read them
  // as syntax.
  std::string literal(const Options& options, std::string_view special) {
    const bool is_escaped = take("\\");
    std::string text = take_character();
    bool is_ascii = text.size() == 1;
    if (is_escaped && (text == "x" || text == "u" || text == "0")) {
      const uint64_t code = character_code(text[0]);
      is_ascii = code < 0x80;
      const bool is_letter = is_ascii && std::isalpha(static_cast<int>(code));
      text =
          is_letter ? std::string(1, static_cast<char>(code)) : concat("\\x{", std::hex, code, "}");
    } else if (is_escaped && text == "v") {
      text = "\\x0b";
    } else if (is_ascii && (is_escaped || special.find(text) != std::string_view::npos)) {
      if (std::isalnum(static_cast<unsigned char>(text[0])) &&
          text.find_first_of("tnrfae") == std::string::npos) {
        refuse("\\" + text);
      }
      text.insert(0, "\\");
    }
    if (options.ignores_case && !is_ascii) refuse(text + ", which is not ASCII, under (?i)");
    return text;
  }

  uint64_t character_code(char kind) {
    if (kind == '0') return std::stoull("0" + take_any("01234567", 2), nullptr, 8);
    const bool has_braces = kind == 'x' && take("{");
    const std::string digits = take_any("0123456789abcdefABCDEF", has_braces    ? 8
                                                                  : kind == 'x' ? 2
                                                                                : 4);
    if (digits.size() < (kind == 'u' ? 4U : 1U) || (has_braces && !take("}")))
      refuse(concat("an unfinished \\", kind));
    const uint64_t code = std::stoull(digits, nullptr, 16);
    if (kind == 'x' && !has_braces && code >= 0x80) refuse("the byte \\x" + digits);
    return code;
  }

  const std::string& pattern_;
  std::string_view rest_;
  const std::string& source_;
  // Counts of what has been parsed so far. They detect two cases in which Oniguruma and PCRE2
  // differ: an anchor under a {n,m} quantifier, and an anchor in a variable-length look-behind.
  int anchors_ = 0;
  int variations_ = 0;    // quantifiers, groups and \R
  char last_letter_ = 0;  // the previous atom, if it was a letter under (?i)
};

}  // namespace

std::string translate_pattern(const std::string& pattern, const std::string& source) {
  return Translator(pattern, source).translate();
}

// PCRE2's \s also matches U+180E, which is not white space to Unicode or to the tokenizers library.
std::string untranslated_pattern(const std::string& pattern) {
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string item = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    i += item.size() - 1;
  }
  return result;
}

}  // namespace conclave
