#include "core/data/text/input_files.h"
#include "core/data/tokens/shards.h"
#include "core/tokenizer/files/tokenizer_files.h"
#include "tests/support/files.h"

namespace conclave {
namespace {

using testing::ElementsAre;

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

}  // namespace
}  // namespace conclave
