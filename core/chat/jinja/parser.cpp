#include "core/chat/jinja/parser.h"

#include <algorithm>
#include <utility>

#include "core/chat/jinja/expression_parser.h"

namespace conclave::jinja {
namespace {

class Parser {
 public:
  Parser(const std::vector<Token>& tokens, int& line) : in_(tokens, line), line_(line) {}

  // Stops before the name of one of `ends`. With none, it reads to the end of the template.
  Body body(std::initializer_list<const char*> ends) {
    const Nesting nesting(depth_, deepest_syntax);
    const int first_line = line_;
    Body statements;
    while (in_.peek().kind != Token::Kind::end) {
      const Token& token = in_.take();
      Statement statement{.line = token.line};
      if (token.kind == Token::Kind::text) {
        statement.expressions.push_back({.line = token.line, .value = token.text});
      } else {
        if (token.kind == Token::Kind::output) {
          statement.expressions.push_back(in_.tuple());
        } else if (std::ranges::any_of(ends, [&](const char* end) { return in_.sees(end); })) {
          return statements;
        } else {
          read_statement(statement);
        }
        in_.expect_close();
      }
      statements.push_back(std::move(statement));
    }
    if (std::empty(ends)) return statements;
    line_ = first_line;
    refuse("this block has no ", *std::rbegin(ends));
  }

 private:
  void add_body(Statement& statement, std::initializer_list<const char*> ends) {
    in_.expect_close();
    statement.bodies.push_back(body(ends));
  }

  // For a body that `break` and `continue` cannot leave.
  void add_closed_body(Statement& statement, const char* end) {
    const bool outer = std::exchange(is_in_loop_, false);
    add_body(statement, {end});
    is_in_loop_ = outer;
    in_.expect(end);
  }

  void read_statement(Statement& statement) {
    const std::string name = in_.take_name();
    if (name == "if") return read_condition(statement);
    if (name == "for") return read_loop(statement);
    if (name == "set") return read_set(statement);
    if (name == "macro") return read_macro(statement);
    if (name == "generation") {
      statement.kind = Statement::Kind::scope;
      return add_closed_body(statement, "endgeneration");
    }
    if (name.starts_with("end") || name == "else" || name == "elif")
      refuse("did not expect ", name, " here");
    if (name != "break" && name != "continue") refuse("the statement ", name, " is not supported");
    if (!is_in_loop_) refuse(name, " is outside a loop");
    statement.kind = name == "break" ? Statement::Kind::leave : Statement::Kind::next;
  }

  void read_condition(Statement& statement) {
    statement.kind = Statement::Kind::condition;
    do {
      statement.expressions.push_back(in_.tuple());
      add_body(statement, {"elif", "else", "endif"});
    } while (in_.skip("elif"));
    if (in_.skip("else")) add_body(statement, {"endif"});
    in_.expect("endif");
  }

  void read_targets(Statement& statement) {
    const bool has_brackets = in_.skip("(");
    do {
      statement.names.push_back(in_.take_name());
    } while (in_.skip(","));
    if (has_brackets) in_.expect(")");
  }

  void read_loop(Statement& statement) {
    statement.kind = Statement::Kind::loop;
    read_targets(statement);
    in_.expect("in");
    statement.expressions.push_back(in_.tuple(false));
    if (in_.skip("if")) statement.expressions.push_back(in_.expression());
    if (in_.sees("recursive")) refuse("a recursive loop is not supported");
    const bool outer = std::exchange(is_in_loop_, true);
    add_body(statement, {"else", "endfor"});
    is_in_loop_ = outer;
    if (in_.skip("else")) add_body(statement, {"endfor"});
    in_.expect("endfor");
  }

  void read_set(Statement& statement) {
    statement.kind = Statement::Kind::set;
    read_targets(statement);
    if (statement.names.size() == 1 && in_.skip(".")) statement.field = in_.take_name();
    if (in_.sees("|")) refuse("a filter on a set block is not supported");
    if (!in_.skip("=")) return add_closed_body(statement, "endset");
    statement.expressions.push_back(in_.tuple());
  }

  void read_macro(Statement& statement) {
    statement.kind = Statement::Kind::macro;
    statement.names.push_back(in_.take_name());
    in_.expect("(");
    while (!in_.sees(")")) {
      statement.names.push_back(in_.take_name());
      if (in_.sees("=") || !statement.expressions.empty()) {
        in_.expect("=");
        statement.expressions.push_back(in_.expression());
      }
      if (!in_.skip(",")) break;
    }
    in_.expect(")");
    add_closed_body(statement, "endmacro");
  }

  ExpressionParser in_;
  int& line_;
  int depth_ = 0;
  bool is_in_loop_ = false;
};

}  // namespace

Body parse(const std::vector<Token>& tokens, int& line) { return Parser(tokens, line).body({}); }

}  // namespace conclave::jinja
