#include <gmock/gmock.h>

#include "core/tokenizer/bpe_trainer.h"
#include "core/tokenizer/files/tokenizer_files.h"

namespace conclave {
namespace {

using testing::ElementsAre;

TEST(Tokenizer, LearnsTheCommonestPairsFirst) {
  const Vocabulary learnt = learn_vocabulary({{"aaab", 3}, {"cab", 4}, {"xy", 1}}, 1000);
  EXPECT_THAT(std::span(learnt.tokens).subspan(257), ElementsAre("ab", "cab", "aa", "aaab", "xy"));
}

// Shards store this number.
TEST(Tokenizer, KeepsItsFingerprint) {
  EXPECT_EQ(bytes_tokenizer()->fingerprint(), 10079919183136796149U);
}

}  // namespace
}  // namespace conclave
