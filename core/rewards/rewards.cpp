#include "core/rewards/rewards.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/chat/jinja/strings.h"
#include "core/rewards/reward_program.h"

namespace conclave {
namespace {

const std::string& reference_of(const PromptRow& row, const char* reward) {
  if (row.answer) return *row.answer;
  reject("the reward ", reward, " needs a reference: a text or number in the field answer, or a ",
         "last message from the assistant");
}

class ExactReward final : public Reward {
  void check(const PromptRow& row) const override { reference_of(row, "exact"); }

  double score(const PromptRow& row, const std::string& text,
               std::span<const int32_t> /*tokens*/) override {
    return jinja::strip(text) == jinja::strip(reference_of(row, "exact")) ? 1 : 0;
  }
};

class NumberReward final : public Reward {
  static std::string wanted(const PromptRow& row) {
    if (const auto number = last_number(reference_of(row, "number"))) return *number;
    reject("the reward number needs a number in this row's answer");
  }

  void check(const PromptRow& row) const override { wanted(row); }

  double score(const PromptRow& row, const std::string& text,
               std::span<const int32_t> /*tokens*/) override {
    return last_number(text) == wanted(row) ? 1 : 0;
  }
};

class PatternReward final : public Reward {
 public:
  explicit PatternReward(const std::string& pattern) {
    int status = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                              PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &status, &offset,
                              nullptr));
    if (!code_) reject("cannot use the pattern ", pattern, ": ", describe(status));
  }

  double score(const PromptRow& /*row*/, const std::string& text,
               std::span<const int32_t> /*tokens*/) override {
    const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                   text.size(), 0, 0, match_.get(), nullptr);
    if (status < PCRE2_ERROR_NOMATCH) reject("the reward's pattern failed: ", describe(status));
    return status >= 0 ? 1 : 0;
  }

 private:
  static std::string describe(int status) {
    std::array<PCRE2_UCHAR, 200> message{};
    pcre2_get_error_message(status, message.data(), message.size());
    return reinterpret_cast<const char*>(message.data());
  }

  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code_{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

std::unique_ptr<Reward> make_reward(const std::string& name, double timeout) {
  const size_t colon = name.find(':');
  const std::string kind = lower_case(name.substr(0, colon));
  const std::string rest = colon == std::string::npos ? "" : name.substr(colon + 1);
  if (kind == "exact" && rest.empty()) return std::make_unique<ExactReward>();
  if (kind == "number" && rest.empty()) return std::make_unique<NumberReward>();
  if (kind == "pattern" && !rest.empty()) return std::make_unique<PatternReward>(rest);
  if (kind == "command" && !rest.empty()) return start_reward_program(rest, timeout);
  reject("expected exact, number, pattern:REGEX or command:PROGRAM, but got ",
         to_line(name.substr(0, 80)));
}

// Returns the length of the number that `text` starts with, and its shortest spelling.
std::pair<size_t, std::string> read_number(std::string_view text) {
  const auto digits_at = [&](size_t at) {
    const std::string_view rest = text.substr(std::min(at, text.size()));
    return rest.substr(0, rest.find_first_not_of("0123456789"));
  };
  std::string whole(digits_at(0));
  size_t end = whole.size();
  const bool may_be_grouped = end > 0 && end <= 3;
  for (; may_be_grouped && digits_at(end + 1).size() == 3 && text[end] == ','; end += 4)
    whole += digits_at(end + 1);
  std::string fraction(end < text.size() && text[end] == '.' ? digits_at(end + 1) : "");
  if (!fraction.empty()) end += 1 + fraction.size();
  // A short exponent, as in 1e-05, moves the point.
  if (const std::string_view rest = text.substr(end); rest.size() > 1 && (rest[0] | 0x20) == 'e') {
    const size_t first = end + (rest[1] == '-' || rest[1] == '+' ? 2 : 1);
    if (const std::string digits(digits_at(first)); !digits.empty() && digits.size() <= 3) {
      const size_t places = std::stoul(digits);
      const std::string all =
          std::string(places, '0') + whole + fraction + std::string(places, '0');
      const size_t point = whole.size() + (rest[1] == '-' ? 0 : 2 * places);
      whole = all.substr(0, point);
      fraction = all.substr(point);
      end = first + digits.size();
    }
  }
  whole.erase(0, whole.find_first_not_of('0'));
  fraction.erase(fraction.find_last_not_of('0') + 1);
  return {end, concat(whole.empty() ? "0" : whole, fraction.empty() ? "" : ".", fraction)};
}

}  // namespace

std::optional<std::string> last_number(std::string_view text) {
  const auto at = [&](size_t i) {
    return i < text.size() ? static_cast<unsigned char>(text[i]) : ' ';
  };
  std::optional<std::string> last;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool is_point = at(i) == '.' && !std::isalnum(at(i - 1)) && at(i - 1) != '.';
    if (!std::isdigit(at(is_point ? i + 1 : i))) continue;
    const auto [size, spelling] = read_number(text.substr(i));
    // A dash that follows a term subtracts, or makes a range.
    const size_t sign = i - (at(i - 1) == '$' ? 2 : 1);
    const bool is_negative =
        (at(sign) == '-' && !std::isalnum(at(sign - 1)) && at(sign - 1) != ')') ||
        text.substr(0, i).ends_with("−");
    last = (is_negative && spelling != "0" ? "-" : "") + spelling;
    i += size - 1;
  }
  return last;
}

Rewards::Rewards(const std::vector<std::string>& names, const std::string& key,
                 double timeout) try {
  if (names.empty()) reject("name at least one reward");
  for (const std::string& name : names) terms_.push_back(make_reward(name, timeout));
} catch (const InputError& error) {
  reject(key, ": ", error.what());
}

void Rewards::check(const PromptRow& row) const try {
  for (const std::unique_ptr<Reward>& term : terms_) term->check(row);
} catch (const InputError& error) {
  reject(row.where, ": ", error.what());
}

double Rewards::score(const PromptRow& row, const std::string& text,
                      std::span<const int32_t> tokens) try {
  double sum = 0;
  for (const std::unique_ptr<Reward>& term : terms_) sum += term->score(row, text, tokens);
  return sum;
} catch (const InputError& error) {
  reject(row.where, ": ", error.what());
}

void Rewards::finish() {
  for (const std::unique_ptr<Reward>& term : terms_) term->finish();
}

}  // namespace conclave
