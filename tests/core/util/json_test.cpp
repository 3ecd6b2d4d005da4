#include "core/util/json.h"

#include "tests/support/files.h"

namespace conclave {
namespace {

TEST(Json, AMissingKeyIsAnInputErrorEvenOnAConstObject) {
  const auto read = [] {
    with_json(R"({"a": 1})", "a.json", [](const nlohmann::json& fields) { return fields["b"]; });
  };
  EXPECT_THAT(read, rejected_with("a.json", "missing"));
}

}  // namespace
}  // namespace conclave
