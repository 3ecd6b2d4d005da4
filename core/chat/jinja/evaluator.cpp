#include "core/chat/jinja/evaluator.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "core/chat/jinja/builtins.h"
#include "core/chat/jinja/operators.h"
#include "core/chat/jinja/printing.h"

namespace conclave::jinja {
namespace {

// How a body ended.
enum class Flow : std::uint8_t { onward, leave, next };

Value range_of(const Arguments& arguments, Budget& budget) {
  const List given = arguments.bind("range", {"start", "stop", "step"});
  const bool has_start = !given[1].is_undefined();
  const int64_t stop = given[has_start ? 1 : 0].as_integer();
  const int64_t step = given[2].is_undefined() ? 1 : given[2].as_integer();
  if (step == 0) refuse("the step of a range is zero");
  List items;
  for (int64_t i = has_start ? given[0].as_integer() : 0;
       (step > 0 ? i < stop : i > stop) && items.size() <= largest_list;) {
    budget.spend(1);
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return items;
}

// The entries that dict() and namespace() are given.
Dict entries_of(std::string_view callee, const Arguments& arguments, Budget& budget) {
  const List& given = arguments.positional;
  if (given.size() > 1 || (!given.empty() && !given[0].dict()))
    refuse(callee, " takes one mapping, or named arguments");
  Dict entries = given.empty() ? Dict() : *given[0].dict();
  for (const auto& [name, value] : arguments.named) set_key(entries, name, value, budget);
  budget.spend(8 + 8 * entries.size());
  return entries;
}

class Evaluator {
 public:
  Evaluator(const Inputs& inputs, Budget& budget, int& line)
      : inputs_(inputs), budget_(budget), line_(line) {}

  // Runs a body in a scope of its own, and returns its text.
  std::string capture(const Body& body) {
    std::string outer = std::exchange(output_, "");
    enter(scopes_.size() - 1);
    run(body);
    scopes_.pop_back();
    return std::exchange(output_, std::move(outer));
  }

 private:
  static constexpr size_t no_scope = -1;

  struct Scope {
    size_t parent;
    int64_t serial;
    std::map<std::string_view, Value> variables;
  };

  // A Fault ends the whole rendering, so scopes are not unwound after one.
  void enter(size_t parent) { scopes_.push_back({parent, ++serial_, {}}); }

  void define(std::string_view name, Value value) {
    budget_.spend(1 + name.size() / 16);
    scopes_.back().variables[name] = std::move(value);
  }

  Value variable(std::string_view name) {
    for (size_t at = scopes_.size() - 1; at != no_scope; at = scopes_[at].parent) {
      budget_.spend(1 + name.size() / 16);
      const auto& variables = scopes_[at].variables;
      if (const auto found = variables.find(name); found != variables.end()) return found->second;
    }
    if (const auto found = inputs_.variables.find(name); found != inputs_.variables.end())
      return found->second;
    for (const char* function : {"dict", "namespace", "raise_exception", "range", "strftime_now"}) {
      if (name == function) return Callable{};
    }
    return Undefined{name};
  }

  Flow run(const Body& body) {
    const Nesting nesting(depth_, deepest_evaluation);
    for (const Statement& statement : body) {
      line_ = statement.line;
      budget_.spend(1);
      if (const Flow flow = run(statement); flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  Flow run(const Statement& statement) {
    using Kind = Statement::Kind;
    switch (statement.kind) {
      case Kind::output:
        print(value_of(statement.expressions[0]));
        break;
      case Kind::condition:
        for (size_t i = 0; i < statement.bodies.size(); ++i) {
          if (i == statement.expressions.size() || value_of(statement.expressions[i]).is_true())
            return run(statement.bodies[i]);
        }
        break;
      case Kind::loop:
        return run_loop(statement);
      case Kind::set:
        run_set(statement);
        break;
      case Kind::macro:
        define(statement.names[0], Callable{&statement, scopes_.size() - 1, scopes_.back().serial});
        break;
      case Kind::scope:
        print(capture(statement.bodies[0]));
        break;
      case Kind::leave:
        return Flow::leave;
      case Kind::next:
        return Flow::next;
    }
    return Flow::onward;
  }

  void print(const Value& value) {
    append_text(output_, value.text() ? std::string_view(*value.text()) : to_text(value, budget_),
                budget_);
  }

  void unpack(const std::vector<std::string>& names, const Value& value) {
    if (names.size() == 1) return define(names[0], value);
    const List items = items_of(value, budget_);
    if (items.size() != names.size())
      refuse("cannot unpack ", plural(std::ssize(items), "value"), " into ", names.size());
    for (size_t i = 0; i < names.size(); ++i) define(names[i], items[i]);
  }

  void run_set(const Statement& statement) {
    const Value value = statement.bodies.empty() ? value_of(statement.expressions[0])
                                                 : capture(statement.bodies[0]);
    if (statement.field.empty()) return unpack(statement.names, value);
    const Value target = variable(statement.names[0]);
    if (!target.get<Namespace*>()) refuse("cannot set a field of ", target.describe());
    budget_.spend(4 + statement.field.size() / 16);
    (**target.get<Namespace*>())[statement.field] = value;
  }

  Flow run_loop(const Statement& statement) {
    const size_t outer = scopes_.size() - 1;
    List chosen = items_of(value_of(statement.expressions[0]), budget_);
    if (statement.expressions.size() > 1) {
      enter(outer);
      std::erase_if(chosen, [&](const Value& item) {
        unpack(statement.names, item);
        return !value_of(statement.expressions[1]).is_true();
      });
      scopes_.pop_back();
    }
    const Value items = std::move(chosen);
    // As in Jinja, `else` runs unless some pass reached the end of the body.
    bool has_finished_a_pass = false;
    Flow flow = Flow::onward;
    for (int64_t i = 0; i < std::ssize(*items.list()) && flow != Flow::leave; ++i) {
      enter(outer);
      unpack(statement.names, (*items.list())[i]);
      define("loop", Loop{items, i});
      flow = run(statement.bodies[0]);
      has_finished_a_pass = has_finished_a_pass || flow == Flow::onward;
      scopes_.pop_back();
    }
    if (has_finished_a_pass || statement.bodies.size() == 1) return Flow::onward;
    enter(outer);
    flow = run(statement.bodies[1]);
    scopes_.pop_back();
    return flow;
  }

  Value value_of(const Expression& expression) {
    using Kind = Expression::Kind;
    const Nesting nesting(depth_, deepest_evaluation);
    budget_.spend(1);
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case Kind::literal:
        return expression.value;
      case Kind::variable:
        return variable(expression.name);
      case Kind::negation:
        return !value_of(operands[0]).is_true();
      case Kind::both:
      case Kind::either: {
        Value first = value_of(operands[0]);
        if (first.is_true() == (expression.kind == Kind::either)) return first;
        return value_of(operands[1]);
      }
      case Kind::choice:
        return value_of(operands[value_of(operands[1]).is_true() ? 0 : 2]);
      case Kind::chain:
        return holds(expression);
      default:
        return apply(expression);
    }
  }

  bool holds(const Expression& chain) {
    Value left = value_of(chain.operands[0]);
    for (size_t i = 1; i < chain.operands.size(); ++i) {
      Value right = value_of(chain.operands[i]);
      line_ = chain.line;
      if (!compare(chain.operands[i].keyword, left, right, budget_)) return false;
      left = std::move(right);
    }
    return true;
  }

  // For the expressions that need all their operands.
  Value apply(const Expression& expression) {
    using Kind = Expression::Kind;
    Arguments arguments;
    List& given = arguments.positional;
    given.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands) {
      if (operand.keyword.empty()) given.push_back(value_of(operand));
      if (!operand.keyword.empty())
        arguments.named.emplace_back(operand.keyword, value_of(operand));
    }
    line_ = expression.line;
    const std::string& name = expression.name;
    switch (expression.kind) {
      case Kind::list:
      case Kind::tuple:
        budget_.spend(4);
        return {std::move(given), expression.kind == Kind::list ? Sequence::list : Sequence::tuple};
      case Kind::dict: {
        budget_.spend(4);
        Dict entries;
        for (size_t i = 0; i < given.size(); i += 2)
          set_key(entries, given[i], given[i + 1], budget_);
        return entries;
      }
      case Kind::attribute: {
        const Value found = look_up(given[0], expression.value, true, budget_);
        return found.is_undefined() ? Undefined{name} : found;
      }
      case Kind::item:
        return look_up(given[0], given[1], false, budget_);
      case Kind::slice:
        return slice(given[0], given[1], given[2], given[3], budget_);
      case Kind::binary:
        return calculate(name, given[0], given[1], budget_);
      case Kind::call:
        return call(name, arguments);
      default:
        break;
    }
    const Value subject = given[0];
    given.erase(given.begin());
    if (expression.kind == Kind::test) return apply_test(name, subject, arguments, budget_);
    return expression.kind == Kind::filter ? apply_filter(name, subject, arguments, budget_)
                                           : call_method(name, subject, arguments, budget_);
  }

  Value call(const std::string& name, const Arguments& arguments) {
    const Value callee = variable(name);
    const auto* callable = callee.get<Callable>();
    if (callable && callable->macro) return call_macro(*callable, arguments);
    if (name == "range") return range_of(arguments, budget_);
    if (name == "dict") return entries_of(name, arguments, budget_);
    if (name == "raise_exception") refuse(to_text(arguments.bind(name, {"message"})[0], budget_));
    if (name == "strftime_now") {
      const std::string format = arguments.bind(name, {"format"})[0].as_text();
      if (format.size() > 256) refuse("the format of a date is longer than 256 bytes");
      budget_.spend(256);
      return inputs_.strftime_now(format);
    }
    if (name != "namespace") refuse("the function ", name, " is not supported");
    Namespace& fields = namespaces_.emplace_back();
    for (const auto& [key, value] : entries_of(name, arguments, budget_))
      fields[to_text(key, budget_)] = value;
    return &fields;
  }

  // A macro sees the variables of the place that defined it, and not those of its caller.
  Value call_macro(const Callable& callable, const Arguments& arguments) {
    const Statement& macro = *callable.macro;
    if (callable.scope >= scopes_.size() || scopes_[callable.scope].serial != callable.serial)
      refuse("the macro ", macro.names[0], " is called outside the block that defined it");
    const std::vector<std::string_view> parameters(macro.names.begin() + 1, macro.names.end());
    budget_.spend(parameters.size() * (1 + arguments.named.size()));
    const List values = arguments.bind(macro.names[0], parameters);
    const size_t required = parameters.size() - macro.expressions.size();
    enter(callable.scope);
    for (size_t i = 0; i < parameters.size(); ++i) {
      const auto names_it = [&](const auto& named) { return named.first == parameters[i]; };
      const bool is_given =
          i < arguments.positional.size() || std::ranges::any_of(arguments.named, names_it);
      define(parameters[i],
             is_given || i < required ? values[i] : value_of(macro.expressions[i - required]));
    }
    Value text = capture(macro.bodies[0]);
    scopes_.pop_back();
    return text;
  }

  const Inputs& inputs_;
  Budget& budget_;
  int& line_;
  std::string output_;
  std::vector<Scope> scopes_;
  std::deque<Namespace> namespaces_;
  int64_t serial_ = 0;
  int depth_ = 0;
};

}  // namespace

std::string evaluate(const Body& body, const Inputs& inputs, Budget& budget, int& line) {
  return Evaluator(inputs, budget, line).capture(body);
}

}  // namespace conclave::jinja
