#include <numeric>
#include <set>

#include "core/data/tokenizer.h"
#include "tests/support/files.h"

namespace conclave {
namespace {

using testing::ElementsAre;

std::vector<int32_t> tokens_of(const std::string& path, int64_t vocab_size = 257) {
  const Corpus corpus({path}, "data.train");
  std::vector<int32_t> tokens(corpus.size());
  corpus.read(0, tokens, vocab_size);
  return tokens;
}

TEST(Corpus, ReadsAFolderInOrderWithoutHiddenOrBinaryFiles) {
  const Folder folder;
  folder.write("b c/two words.txt", "b");
  folder.write("a.txt", "a\xc3");
  folder.write("empty.txt", "");
  folder.write(".git/config", "hidden");
  folder.write("picture.png", std::string("PNG\0", 4));
  EXPECT_THAT(tokens_of(folder.path()), ElementsAre('a', 0xc3, 256, 'b', 256));
}

TEST(Corpus, ReadsWindowsTextLikeCleanText) {
  const Folder folder;
  EXPECT_EQ(tokens_of(folder.write("windows", "\xef\xbb\xbfone\r\ntwo\r\n")),
            tokens_of(folder.write("clean", "one\ntwo\n")));
}

TEST(Corpus, KeepsLargeIdsExactly) {
  const Folder folder;
  EXPECT_THAT(tokens_of(folder.write("narrow", token_file<uint16_t>({32768, 65535})), 65536),
              ElementsAre(32768, 65535));
  const std::string wide = folder.write("wide", token_file<uint32_t>({32768, 65535, 65536}));
  EXPECT_THAT(tokens_of(wide, 65537), ElementsAre(32768, 65535, 65536));
  EXPECT_THAT([&] { tokens_of(wide, 65536); }, rejected_with(wide, "offset 2", "65536"));
}

TEST(Corpus, NamesWhatIsWrongWithAFile) {
  const Folder folder;
  const std::string whole = token_file<uint16_t>({1, 2, 3});
  const std::vector<std::pair<std::string, std::string>> cases{
      {whole.substr(0, whole.size() - 1), "truncated"},
      {whole.substr(0, 100), "truncated"},
      {whole + "xx", "too long"},
      {std::string("\xff\xfeh\0", 4), "UTF-16"},
      {std::string("a\0b", 3), "neither"},
      {"", "empty"}};
  for (const auto& [contents, cause] : cases) {
    const std::string path = folder.write("file", contents);
    EXPECT_THAT([&] { tokens_of(path); }, rejected_with(path, cause));
  }
  EXPECT_THAT([&] { tokens_of("/no/such"); }, rejected_with("data.train", "/no/such"));
}

TEST(Permute, IsAPermutationOfAnySize) {
  for (const int64_t size : {1, 2, 3, 4, 5, 16, 17, 255, 1000}) {
    std::set<int64_t> seen;
    for (int64_t i = 0; i < size; ++i) seen.insert(permute(i, size, size));
    EXPECT_EQ(std::ssize(seen), size);
    EXPECT_EQ(*seen.rbegin(), size - 1);
  }
}

TEST(Sequences, TakeEachOnceAnEpochInANewOrder) {
  const Folder folder;
  std::vector<uint16_t> counting(62);
  std::iota(counting.begin(), counting.end(), 0);
  const Corpus corpus({folder.write("tokens", token_file(counting))}, "data.train");
  std::vector<int32_t> out(4);
  Sequences(corpus, 3, 100).read(22, 1, out.data());
  EXPECT_THAT(out, ElementsAre(6, 7, 8, 9));

  const Sequences shuffled(corpus, 3, 100, 1);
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

TEST(Utf8Stream, HoldsBackHalfACharacterAndReplacesStrayBytes) {
  Utf8Stream stream;
  EXPECT_EQ(stream.push('\xc3'), "");
  EXPECT_EQ(stream.push('\xa9'), "é");
  EXPECT_EQ(stream.push('\xe2'), "");
  EXPECT_EQ(stream.push('a'), "\uFFFDa");
  EXPECT_EQ(stream.push('\xf0'), "");
  EXPECT_EQ(stream.finish(), "\uFFFD");
}

}  // namespace
}  // namespace conclave
