#include "core/chat/jinja/template.h"

#include <gmock/gmock.h>

#include "core/chat/date.h"

namespace conclave::jinja {
namespace {

using testing::HasSubstr;

// The text, or the message with which the template is refused.
std::string outcome(const std::string& source, int64_t steps = most_steps) try {
  Budget budget(steps);
  return Template(source, "t").render({}, budget);
} catch (const InputError& error) {
  return error.what();
}

std::string times(int count, const std::string& text) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

TEST(Template, TrimsAroundStatementsButNotAroundOutput) {
  EXPECT_EQ(outcome("a\r\n  {% if 1 %}\n  {{ 2 }}\n  {# c #}\n{% endif -%}\n b\n"), "a\n  2\nb");
}

TEST(Template, KeepsALoopsVariablesToOnePass) {
  EXPECT_EQ(outcome("{% set a = 0 %}{% set n = namespace(a=0) %}{% for i in 'xy' %}{{ a }}"
                    "{% set a = 5 %}{% set n.a = n.a + 1 %}{% endfor %}{{ a }}{{ n.a }}"),
            "0002");
}

TEST(Template, NamesWhatItRefusesAndTheLine) {
  for (const auto& [source, message] : std::map<std::string, std::string>{
           {"\n{% include 'x' %}", "t, line 2: the statement include is not supported"},
           {"{{ 'a\nb' | wordwrap }}", "t, line 2: the filter wordwrap is not supported"},
           {"{{ 1 is sameas 1 }}", "t, line 1: the test sameas is not supported"},
           {"{{ [].append(1) }}", "t, line 1: the method append of a list is not supported"},
           {"{{ lipsum() }}", "t, line 1: the function lipsum is not supported"},
           {"{{ 'a' + b }}", "t, line 1: cannot apply + to a string and undefined b"},
           {"{{ a.b }}", "t, line 1: cannot take b from undefined a"},
           {"\n{% if 1 %}\n\n{{ 1 }}", "t, line 2: this block has no endif"},
           {"{{ 1 +\n}}", "t, line 2: expected a value, but found the end of the tag"},
           {"{{ 'a }}\n\n", "t, line 1: this string is never closed"},
           {"{% break %}", "t, line 1: break is outside a loop"},
           {"{{ 1 % 0 }}", "t, line 1: division by zero"},
           {"{{ 9223372036854775807 + 1 }}", "t, line 1: an integer needs more than 64 bits"},
           {"{{ raise_exception('no ' ~ 1) }}", "t, line 1: no 1"}}) {
    EXPECT_EQ(outcome(source), message);
  }
}

TEST(Template, BoundsItsSteps) {
  EXPECT_THAT(
      outcome("{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", 10'000),
      HasSubstr("more than 10,000 steps"));
  // This value is small in memory, but has 2^60 leaves.
  const std::string wide = "{% set a = 1 %}" + times(60, "{% set a = [a, a] %}");
  for (const char* use : {"{{ a }}", "{{ a | tojson }}", "{{ a == a }}"})
    EXPECT_THAT(outcome(wide + use, 10'000), HasSubstr("steps"));
}

TEST(Template, BoundsItsDepth) {
  for (const std::string& source :
       {"{{ " + times(9999, "("), "{{ " + times(9999, "not "), "{{ " + times(9999, "-"),
        "{{ 1" + times(9999, "+1"), times(9999, "{% if 1 %}"), times(999, "{% set a = [a] %}"),
        std::string("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}")}) {
    EXPECT_THAT(outcome(source + (source.starts_with("{{") ? " }}" : "")),
                HasSubstr("levels deep"));
  }
}

TEST(Template, BoundsItsSizes) {
  const std::string large = "{% set a = 'x' %}" + times(26, "{% set a = a + a %}");
  EXPECT_THAT(outcome(large + "{% set a = a + a %}"), HasSubstr("longer than 64 MiB"));
  EXPECT_THAT(outcome(large + "{{ a }}!"), HasSubstr("longer than 64 MiB"));
  EXPECT_THAT(outcome("{% set a = [1] %}" + times(21, "{% set a = a + a %}")), HasSubstr("items"));
}

TEST(Date, MustBeRealAndIsFormattedAtMidnight) {
  EXPECT_TRUE(is_date(today()));
  EXPECT_TRUE(is_date("2024-02-29"));
  for (const char* text :
       {"2023-02-29", "2024-13-01", "2024-1-01", "2024-01-01 ", "+024-01-01", ""})
    EXPECT_FALSE(is_date(text)) << text;
  EXPECT_EQ(format_date("2024-02-29", "%A %d %B %Y %H:%M%Z %%z"),
            "Thursday 29 February 2024 00:00 %z");
}

}  // namespace
}  // namespace conclave::jinja
