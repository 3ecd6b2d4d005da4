#include "core/tokenizer/unicode.h"

#include <gmock/gmock.h>

namespace conclave {
namespace {

TEST(Utf8Stream, HoldsBackHalfACharacterAndReplacesStrayBytes) {
  Utf8Stream stream;
  EXPECT_EQ(stream.push("a\xc3"), "a");
  EXPECT_EQ(stream.push("\xa9\xe2"), "é");
  EXPECT_EQ(stream.push("a"), "\uFFFDa");
  EXPECT_EQ(stream.push("\xf0"), "");
  EXPECT_EQ(stream.finish(), "\uFFFD");
}

}  // namespace
}  // namespace conclave
