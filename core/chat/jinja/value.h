#pragma once

// The values of a template, which behave as Python's do. All but a namespace are immutable, and
// cheap to copy.

#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "core/chat/jinja/limits.h"

namespace conclave::jinja {

class Value;
struct Statement;

using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  // in order of insertion
using Namespace = std::map<std::string, Value, std::less<>>;

// An iterator is what `map` or `select` returns: it is true even if empty, and cannot be printed.
enum class Sequence : std::uint8_t { list, tuple, iterator };

struct Undefined {
  std::string_view name;  // part of the parsed template; may be empty
};

struct None {};

// A macro, or with no `macro` a built-in function or method that has been named but not called.
struct Callable {
  const Statement* macro = nullptr;
  size_t scope = 0;  // the place, and then the serial number, of the scope that defined the macro
  int64_t serial = 0;
};

// The variable `loop`.
struct Loop;

class Value {
 public:
  Value() = default;
  Value(Undefined value) : data_(value) {}
  Value(None value) : data_(value) {}
  Value(bool value) : data_(value) {}
  Value(int64_t value) : data_(value) {}
  Value(double value) : data_(value) {}
  Value(Callable value) : data_(value) {}
  Value(Namespace* value) : data_(value) {}  // the rendering owns it, so cycles cannot leak
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, Sequence kind = Sequence::list);
  Value(Dict entries);
  Value(Loop loop);

  // These return null for a value of another type.
  template <class Plain>
  [[nodiscard]] const Plain* get() const {
    return std::get_if<Plain>(&data_);
  }
  [[nodiscard]] const std::string* text() const { return shared<std::string>(); }
  [[nodiscard]] const List* list() const { return shared<List>(); }
  [[nodiscard]] const Dict* dict() const { return shared<Dict>(); }
  [[nodiscard]] const Loop* loop() const { return shared<Loop>(); }

  [[nodiscard]] bool is_undefined() const { return get<Undefined>() != nullptr; }
  [[nodiscard]] bool is_none() const { return get<None>() != nullptr; }
  [[nodiscard]] bool is_integer() const { return get<int64_t>() || get<bool>(); }
  [[nodiscard]] bool is_number() const { return is_integer() || get<double>(); }
  [[nodiscard]] bool is_true() const;
  [[nodiscard]] Sequence sequence() const { return sequence_; }

  // These refuse a value of another type.
  [[nodiscard]] int64_t as_integer() const;
  [[nodiscard]] double as_number() const;
  [[nodiscard]] const std::string& as_text() const;

  // For messages: "a string", "none".
  [[nodiscard]] std::string describe() const;

 private:
  template <class Held>
  [[nodiscard]] const Held* shared() const {
    const auto* held = get<std::shared_ptr<const Held>>();
    return held ? held->get() : nullptr;
  }
  void note_inner(const Value& inner);

  std::variant<Undefined, None, bool, int64_t, double, Callable, Namespace*,
               std::shared_ptr<const std::string>, std::shared_ptr<const List>,
               std::shared_ptr<const Dict>, std::shared_ptr<const Loop>>
      data_;
  Sequence sequence_ = Sequence::list;
  int depth_ = 0;  // bounded, because comparing, printing and destroying recurse
};

struct Loop {
  Value items;
  int64_t index;
};

bool are_equal(const Value& left, const Value& right, Budget& budget);
bool is_less(const Value& left, const Value& right, Budget& budget);

// Returns null if `dict` lacks the key.
const Value* find_key(const Dict& dict, const Value& key, Budget& budget);
void set_key(Dict& dict, const Value& key, const Value& value, Budget& budget);

// What a loop over the value visits.
List items_of(const Value& value, Budget& budget);

// A mapping's (key, value) tuples.
List pairs_of(const Dict& dict, Budget& budget);

}  // namespace conclave::jinja
