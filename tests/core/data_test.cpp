#include <numeric>
#include <set>

#include "core/data/input_files.h"
#include "core/data/shards.h"
#include "core/tokenizer/bpe_trainer.h"
#include "core/tokenizer/tokenizer_files.h"
#include "core/tokenizer/unicode.h"
#include "tests/support/files.h"

namespace conclave {
namespace {

using testing::ElementsAre;

std::vector<int32_t> tokens_of(const Corpus& corpus, int64_t vocab_size = 257) {
  std::vector<int32_t> tokens(corpus.size());
  corpus.read(0, tokens, vocab_size);
  return tokens;
}

std::vector<int32_t> bytes_of_documents(const std::string& path) {
  const Folder out;
  write_prepared(out.path(), find_inputs(path, "data.train").documents, bytes_tokenizer(), {}, {},
                 [](const ReadingProgress&) {});
  return tokens_of(open_prepared(out.path()).training);
}

TEST(Documents, ComeFromAFolderInOrderWithoutHiddenOrBinaryFiles) {
  const Folder folder;
  folder.write("b c/two words.txt", "b");
  folder.write("a.txt", "a\xc3");
  folder.write("empty.txt", "");
  folder.write(".git/config", "hidden");
  folder.write("picture.png", std::string("PNG\0", 4));
  EXPECT_THAT(bytes_of_documents(folder.path()), ElementsAre('a', 0xc3, 256, 'b', 256));
  EXPECT_THAT(bytes_of_documents(folder.path() / "*/t*.txt"), ElementsAre('b', 256));
  EXPECT_THAT([&] { bytes_of_documents("/no/such"); }, rejected_with("data.train", "/no/such"));
}

TEST(Documents, ReadWindowsTextLikeCleanTextAcrossBlocks) {
  const Folder folder;
  std::string windows = "\xef\xbb\xbf";
  std::string clean;
  for (int i = 0; i < 500'000; ++i) {
    windows += "a\r\n";
    clean += "a\n";
  }
  EXPECT_TRUE(bytes_of_documents(folder.write("windows", windows)) ==
              bytes_of_documents(folder.write("clean", clean)));
}

TEST(TokenFiles, KeepLargeIdsExactly) {
  const Folder folder;
  EXPECT_THAT(
      tokens_of(Corpus({folder.write("narrow", token_file<uint16_t>({32768, 65535}))}), 65536),
      ElementsAre(32768, 65535));
  const std::string wide = folder.write("wide", token_file<uint32_t>({32768, 65535, 65536}));
  EXPECT_THAT(tokens_of(Corpus({wide}), 65537), ElementsAre(32768, 65535, 65536));
  EXPECT_THAT([&] { tokens_of(Corpus({wide}), 65536); }, rejected_with(wide, "offset 2", "65536"));
}

TEST(TokenFiles, NameWhatIsWrong) {
  const Folder folder;
  const std::string whole = token_file<uint16_t>({1, 2, 3});
  const std::vector<std::pair<std::string, std::string>> cases{
      {whole.substr(0, whole.size() - 1), "truncated"},
      {whole.substr(0, 100), "truncated"},
      {whole + "xx", "too long"},
      {"x" + whole.substr(1), "unknown magic"},
      {"odd", "truncated"}};
  for (const auto& [contents, cause] : cases) {
    const std::string path = folder.write("file.bin", contents);
    EXPECT_THAT([&] { std::ignore = TokenFile(path); }, rejected_with(path, cause));
  }
}

TEST(Permute, IsAPermutationOfAnySize) {
  for (const int64_t size : {1, 2, 3, 4, 5, 16, 17, 255, 1000}) {
    std::set<int64_t> seen;
    for (int64_t i = 0; i < size; ++i) seen.insert(permute(i, size, size));
    EXPECT_EQ(std::ssize(seen), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
}

Corpus counting(int64_t count) {
  const Folder folder;
  std::vector<uint16_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return Corpus({folder.write("tokens", token_file(tokens))});
}

TEST(Sequences, TakeEachOnceAnEpochInANewOrder) {
  std::vector<int32_t> out(4);
  Sequences({{counting(62)}}, 3, 100).read(22, 1, out.data());
  EXPECT_THAT(out, ElementsAre(6, 7, 8, 9));

  const Sequences shuffled({{counting(62)}}, 3, 100, 1);
  ASSERT_EQ(shuffled.per_epoch(), 20);
  std::vector<std::vector<int32_t>> starts(2);
  for (int64_t place = 0; place < 40; ++place) {
    shuffled.read(place, 1, out.data());
    starts[place / 20].push_back(out[0]);
  }
  EXPECT_EQ(std::set(starts[0].begin(), starts[0].end()).size(), 20U);
  EXPECT_NE(starts[0], starts[1]);
  EXPECT_THAT(starts[0], testing::UnorderedElementsAreArray(starts[1]));
}

TEST(Sequences, MixByWeightWithoutSkippingOrRepeating) {
  const Corpus all = counting(3000);
  const Sequences mixed(
      {{all.slice(0, 1000), 5}, {all.slice(1000, 2000), 0.5}, {all.slice(2000, 3000), 4.5}}, 1,
      3000);
  std::array<int32_t, 3> taken{};
  std::array<int32_t, 2> out{};
  for (int64_t place = 0; place < 1000; ++place) {
    mixed.read(place, 1, out.data());
    ASSERT_EQ(out[0] % 1000, taken[out[0] / 1000]++);
    ASSERT_NEAR(taken[0], 0.5 * (place + 1), 1.01);
    ASSERT_NEAR(taken[1], 0.05 * (place + 1), 1.01);
  }
}

TEST(Tokenizer, LearnsTheCommonestPairsFirst) {
  const Vocabulary learnt = learn_vocabulary({{"aaab", 3}, {"cab", 4}, {"xy", 1}}, 1000);
  EXPECT_THAT(std::span(learnt.tokens).subspan(257), ElementsAre("ab", "cab", "aa", "aaab", "xy"));
}

// Shards store this number.
TEST(Tokenizer, KeepsItsFingerprint) {
  EXPECT_EQ(bytes_tokenizer()->fingerprint(), 10079919183136796149U);
}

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
