#pragma once

#include "core/chat/jinja/lexer.h"
#include "core/chat/jinja/syntax.h"

namespace conclave::jinja {

// A cursor over tokens that parses expressions, with Jinja's order of operators. It keeps `line` at
// the token that it has reached.
class ExpressionParser {
 public:
  ExpressionParser(const std::vector<Token>& tokens, int& line) : tokens_(tokens), line_(line) {}

  [[nodiscard]] const Token& peek(size_t ahead = 0) const;
  const Token& take();
  // These match a name or a symbol.
  [[nodiscard]] bool sees(std::string_view text, size_t ahead = 0) const;
  bool skip(std::string_view text);
  void expect(std::string_view text);
  std::string take_name();
  void expect_close();

  Expression expression();
  // An expression, or several with commas between them. A loop's items take no `if`.
  Expression tuple(bool takes_if = true);

 private:
  using Kind = Expression::Kind;

  [[noreturn]] void unexpected(std::string_view wanted);
  template <class... Operands>
  Expression node(Kind kind, const std::string& name, Operands... operands) const;
  [[nodiscard]] Expression literal(Value value) const;

  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(size_t level);
  Expression unary(bool takes_filters);
  Expression primary();
  Expression bracketed();
  Expression postfix(Expression subject);
  Expression subscript(Expression subject);
  Expression test(Expression subject);
  Expression with_arguments(Expression call);

  const std::vector<Token>& tokens_;
  int& line_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace conclave::jinja
