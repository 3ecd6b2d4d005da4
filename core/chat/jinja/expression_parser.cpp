#include "core/chat/jinja/expression_parser.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace conclave::jinja {
namespace {

// Each level of brackets takes a dozen calls to parse.
constexpr int deepest_brackets = 100;

// The height is bounded, because a long chain of operators makes a deep tree without any nesting.
void adopt(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > deepest_syntax)
    refuse("this is nested more than ", deepest_syntax, " levels deep");
  parent.operands.push_back(std::move(operand));
}

template <class Number>
Value read_number(const std::string& text) {
  Number number{};
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc())
    refuse("the number ", text, " is out of range");
  return number;
}

Value number_of(const std::string& text) {
  return text.find_first_of(".eE") == std::string::npos ? read_number<int64_t>(text)
                                                        : read_number<double>(text);
}

}  // namespace

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::take() {
  const Token& token = peek();
  line_ = token.line;
  ++at_;
  return token;
}

bool ExpressionParser::sees(std::string_view text, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) &&
         token.text == text;
}

bool ExpressionParser::skip(std::string_view text) {
  if (!sees(text)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!skip(text)) unexpected(concat('"', text, '"'));
}

std::string ExpressionParser::take_name() {
  if (peek().kind != Token::Kind::name) unexpected("a name");
  return take().text;
}

void ExpressionParser::expect_close() {
  if (peek().kind != Token::Kind::close) unexpected("the end of the tag");
  take();
}

void ExpressionParser::unexpected(std::string_view wanted) {
  const Token& token = take();
  refuse("expected ", wanted, ", but found ",
         token.kind == Token::Kind::close    ? "the end of the tag"
         : token.kind == Token::Kind::string ? "a string"
                                             : concat('"', token.text.substr(0, 40), '"'));
}

template <class... Operands>
Expression ExpressionParser::node(Kind kind, const std::string& name, Operands... operands) const {
  Expression result{.kind = kind, .line = line_, .name = name};
  (adopt(result, std::move(operands)), ...);
  return result;
}

Expression ExpressionParser::literal(Value value) const {
  return {.line = line_, .value = std::move(value)};
}

Expression ExpressionParser::tuple(bool takes_if) {
  Expression first = takes_if ? expression() : disjunction();
  if (!sees(",")) return first;
  Expression result = node(Kind::tuple, "", std::move(first));
  while (skip(",") && !sees(")") && peek().kind != Token::Kind::close)
    adopt(result, takes_if ? expression() : disjunction());
  return result;
}

Expression ExpressionParser::expression() {
  const Nesting nesting(depth_, deepest_brackets);
  Expression result = disjunction();
  while (skip("if")) {
    result = node(Kind::choice, "", std::move(result), disjunction());
    adopt(result, skip("else") ? expression() : literal({}));
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (skip("or")) result = node(Kind::either, "", std::move(result), conjunction());
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (skip("and")) result = node(Kind::both, "", std::move(result), negation());
  return result;
}

Expression ExpressionParser::negation() {
  if (!skip("not")) return comparison();
  const Nesting nesting(depth_, deepest_brackets);
  return node(Kind::negation, "", negation());
}

Expression ExpressionParser::comparison() {
  constexpr std::array operators{"==", "!=", "<", "<=", ">", ">=", "in"};
  const auto sees_operator = [&] {
    return (sees("not") && sees("in", 1)) ||
           std::ranges::any_of(operators, [&](const char* text) { return sees(text); });
  };
  Expression first = arithmetic(0);
  if (!sees_operator()) return first;
  Expression result = node(Kind::chain, "", std::move(first));
  while (sees_operator()) {
    std::string name = skip("not") ? "not " : "";
    name += take().text;
    adopt(result, arithmetic(0));
    result.operands.back().keyword = name;
  }
  return result;
}

Expression ExpressionParser::arithmetic(size_t level) {
  static const std::vector<std::vector<std::string_view>> levels{
      {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
  if (level == levels.size()) return unary(true);
  Expression result = arithmetic(level + 1);
  while (std::ranges::any_of(levels[level], [&](std::string_view text) { return sees(text); })) {
    result = node(Kind::binary, take().text, std::move(result));
    adopt(result, arithmetic(level + 1));
  }
  return result;
}

Expression ExpressionParser::unary(bool takes_filters) {
  Expression result;
  if (sees("-") || sees("+")) {
    const Nesting nesting(depth_, deepest_brackets);
    result = node(Kind::binary, take().text, literal(int64_t{0}));
    adopt(result, unary(false));
  } else {
    result = postfix(primary());
  }
  while (takes_filters && (sees("|") || sees("is"))) {
    if (take().text == "is") {
      result = test(std::move(result));
      continue;
    }
    result = with_arguments(node(Kind::filter, take_name(), std::move(result)));
  }
  return result;
}

Expression ExpressionParser::primary() {
  if (peek().kind == Token::Kind::number) return literal(number_of(take().text));
  if (peek().kind == Token::Kind::string) {
    std::string text;
    while (peek().kind == Token::Kind::string) text += take().text;
    return literal(text);
  }
  if (peek().kind != Token::Kind::name) return bracketed();
  if (skip("true") || skip("True")) return literal(true);
  if (skip("false") || skip("False")) return literal(false);
  if (skip("none") || skip("None")) return literal(None{});
  const std::string name = take_name();
  return with_arguments(node(sees("(") ? Kind::call : Kind::variable, name));
}

Expression ExpressionParser::bracketed() {
  if (skip("(")) {
    Expression result = sees(")") ? node(Kind::tuple, "") : tuple();
    expect(")");
    return result;
  }
  if (!sees("[") && !sees("{")) unexpected("a value");
  const bool is_dict = take().text == "{";
  const char* close = is_dict ? "}" : "]";
  Expression result = node(is_dict ? Kind::dict : Kind::list, "");
  while (!sees(close)) {
    adopt(result, expression());
    if (is_dict) {
      expect(":");
      adopt(result, expression());
    }
    if (!skip(",")) break;
  }
  expect(close);
  return result;
}

Expression ExpressionParser::postfix(Expression subject) {
  while (sees("[") || sees(".")) {
    if (take().text == "[") {
      subject = subscript(std::move(subject));
    } else if (peek().kind == Token::Kind::number) {
      subject = node(Kind::item, "", std::move(subject), literal(number_of(take().text)));
    } else {
      const std::string name = take_name();
      subject = node(sees("(") ? Kind::method : Kind::attribute, name, std::move(subject));
      subject.value = name;
      subject = with_arguments(std::move(subject));
    }
  }
  return subject;
}

Expression ExpressionParser::subscript(Expression subject) {
  const auto bound = [&] { return sees(":") || sees("]") ? literal(None{}) : expression(); };
  Expression result = node(Kind::item, "", std::move(subject), sees(":") ? bound() : expression());
  if (skip(":")) {
    result.kind = Kind::slice;
    adopt(result, bound());
    adopt(result, skip(":") ? bound() : literal(None{}));
  }
  expect("]");
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  const bool is_negated = skip("not");
  Expression result = node(Kind::test, take_name(), std::move(subject));
  const Token::Kind next = peek().kind;
  const bool ends = sees("and") || sees("or") || sees("else") || sees("if") || sees("is");
  if (sees("(")) {
    result = with_arguments(std::move(result));
  } else if (next == Token::Kind::string || next == Token::Kind::number || sees("[") || sees("{") ||
             (next == Token::Kind::name && !ends)) {
    adopt(result, postfix(primary()));
  }
  if (is_negated) return node(Kind::negation, "", std::move(result));
  return result;
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (!skip("(")) return call;
  while (!sees(")")) {
    if (sees("*") || sees("**")) refuse("unpacking arguments with * is not supported");
    std::string keyword;
    if (sees("=", 1)) {
      keyword = take_name();
      take();
    }
    adopt(call, expression());
    call.operands.back().keyword = keyword;
    if (!skip(",")) break;
  }
  expect(")");
  return call;
}

}  // namespace conclave::jinja
