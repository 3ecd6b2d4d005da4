#pragma once

#include "core/chat/jinja/value.h"
#include "core/util/json.h"

namespace conclave::jinja {

// JSON that a template cannot hold is an InputError.
Value value_from_json(const Json& json);

}  // namespace conclave::jinja
