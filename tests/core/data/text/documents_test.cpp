#include <numeric>
#include <set>

#include "core/data/text/input_files.h"
#include "core/data/tokens/shards.h"
#include "core/tokenizer/bpe_trainer.h"
#include "core/tokenizer/files/tokenizer_files.h"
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

TEST(Documents, CountOnceHoweverTheyAreReached) {
  namespace fs = std::filesystem;
  const Folder folder;
  const Folder elsewhere;
  folder.write("v1/a.txt", "a");
  fs::create_hard_link(folder.write("v2/b.jsonl", R"({"text": "b"})"),
                       folder.path() / "v2/c.jsonl");
  fs::create_directory_symlink("v2", folder.path() / "latest");
  fs::create_directory_symlink("..", folder.path() / "v1/loop");
  fs::create_symlink("v2/b.jsonl", folder.path() / "b");
  fs::create_symlink(elsewhere.write("only.txt", "c"), folder.path() / "outside");
  for (const char* tail : {"", "*", "{*,v1}"}) {
    EXPECT_THAT(bytes_of_documents(folder.path() / tail),
                ElementsAre('c', 256, 'a', 256, 'b', 256));
  }
}

TEST(Documents, GoOnPastZerosBetweenMembersButNotPastOtherBytes) {
  using namespace std::string_literals;
  const Folder folder;
  // Each holds "a", as gzip and zstd write it.
  const std::string gzip = "\x1f\x8b\x08\0\0\0\0\0\0\x03\x4b\x04\0\x43\xbe\xb7\xe8\x01\0\0\0"s;
  const std::string zstd = "\x28\xb5\x2f\xfd\x04\x58\x09\0\0\x61\x5b\x6e\x8c\xa9"s;
  for (const std::string& member : {gzip, zstd}) {
    // The last puts the second member's magic number across two reads.
    for (const size_t zeros : {size_t{0}, size_t{4}, (size_t{1} << 18) - member.size() - 1}) {
      const std::string padded = member + std::string(zeros, '\0');
      EXPECT_THAT(bytes_of_documents(folder.write("file", padded + padded)),
                  ElementsAre('a', 'a', 256));
    }
    for (const std::string& tail : {"junk" + member, "j"s}) {
      const std::string path = folder.write("file", concat(member, '\0', tail));
      EXPECT_THAT([&] { bytes_of_documents(path); },
                  rejected_with(path, concat("offset ", member.size() + 1)));
    }
  }
}

TEST(Documents, NameTheColumnAndCauseOfBadJson) {
  const Folder folder;
  const std::vector<std::array<std::string, 3>> cases{
      {R"([{"text": "a"}])", "column 1:", "JSON array"},
      {R"({"text": "é",})", "column 13:", "trailing comma"},
      {R"({"text": "a"},)", "column 14:", "trailing comma"},
      {R"({"text": "a"} // b)", "column 15:", "comment"},
      {"# a", "column 1:", "comment"},
      {"{'text': 'a'}", "column 2:", "single quote"},
      {"{\"text\":\u00a0\"a\"}", "column 9:", "no-break space"},
      {"{\"text\": \"a\tb\"}", "column 12:", "a tab"},
      {R"({"text": "C:\users"})", "column 13:", "backslash"},
      {"{\"text\": \"Zo\xeb\"}", "column 13:", "not UTF-8"},
      {R"({"text": "a"}{"text": "b"})", "column 14:", "second object"},
      {"{", "column 2:", "on one line"}};
  for (const auto& [line, column, cause] : cases) {
    const std::string path = folder.write("a.jsonl", "{\"text\": \"a\"}\n" + line + "\n");
    EXPECT_THAT([&] { bytes_of_documents(path); }, rejected_with("a.jsonl:2: " + column, cause));
  }
}

TEST(TokenFiles, CountOnceAndWithoutMegatronsCache) {
  const Folder folder;
  for (const char* name : {"c4.bin", "c4.idx", "c4.en.bin", "c4.en.idx", "c4/cache/notes.txt"})
    folder.write(name, "ab");
  folder.write("index-cache/" + std::string(32, 'f') + ".dsc", "a description");
  for (const char* tail : {"", "c4*"}) {
    const InputFiles files = find_inputs(folder.path() / tail, "data.train");
    EXPECT_THAT(files.token_files,
                ElementsAre(folder.path() / "c4.bin", folder.path() / "c4.en.bin"));
    EXPECT_THAT(files.documents, testing::IsEmpty());
  }
  folder.write("c4/raw.txt", "text");
  EXPECT_THAT(find_inputs(folder.path() / "c4", "data.train").doubts,
              ElementsAre(testing::HasSubstr("c4.bin")));
}

TEST(TokenFiles, Look32BitOnlyIfEverySecondValueIsTiny) {
  const Folder folder;
  const auto file = [&](const auto& tokens, TokenType type) {
    return TokenFile(folder.write("a.bin", token_file(tokens).substr(1024)), type);
  };
  const std::vector<uint32_t> wide{300, 151'643, 7};
  EXPECT_TRUE(file(wide, TokenType::automatic).looks_32_bit());
  EXPECT_FALSE(file(wide, TokenType::uint16).looks_32_bit());
  EXPECT_FALSE(file(std::vector<uint16_t>{3, 1, 0, 2}, TokenType::automatic).looks_32_bit());
  EXPECT_FALSE(file(std::vector<uint16_t>{0, 0}, TokenType::automatic).looks_32_bit());
  std::vector<int32_t> ids(3);
  file(wide, TokenType::uint32).read(0, ids, 200'000);
  EXPECT_THAT(ids, ElementsAre(300, 151'643, 7));
  EXPECT_THAT([&] { file(std::vector<uint16_t>{1}, TokenType::uint32); }, rejected_with("32-bit"));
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
