#pragma once

// A parsed template.

#include "core/chat/jinja/value.h"

namespace conclave::jinja {

struct Expression {
  enum class Kind : std::uint8_t {
    literal,    // `value`
    variable,   // `name`
    list,       // the operands
    tuple,      // the operands
    dict,       // keys and values in turn
    attribute,  // a.name; `value` is the name too
    item,       // a[b]
    slice,      // a[b:c:d]
    call,       // name(operands)
    method,     // a.name(the other operands)
    filter,     // a | name(the other operands)
    test,       // a is name(the other operands)
    negation,   // not a
    both,       // a and b
    either,     // a or b
    choice,     // a if b else c
    binary,     // a name b
    chain       // a < b <= c; `keyword` of each later operand is the comparison before it
  };

  Kind kind = Kind::literal;
  int line = 0;
  std::string name;
  Value value;
  std::vector<Expression> operands;
  std::string keyword;  // the name under which this is passed as an argument, if any
  int height = 1;
};

using Body = std::vector<Statement>;

struct Statement {
  enum class Kind : std::uint8_t {
    output,     // expressions[0]
    condition,  // a body for each of the expressions, and perhaps one for `else`
    loop,       // `names` in expressions[0] if expressions[1]; a body, and perhaps one for `else`
    set,        // `names`, or names[0].field, to expressions[0] or to the text of a body
    macro,      // names[0]; its parameters follow, the last of them with `expressions` as defaults
    scope,      // a body with its own variables
    leave,      // break
    next        // continue
  };

  Kind kind = Kind::output;
  int line = 0;
  std::vector<std::string> names;
  std::string field;
  std::vector<Expression> expressions;
  std::vector<Body> bodies;
};

}  // namespace conclave::jinja
