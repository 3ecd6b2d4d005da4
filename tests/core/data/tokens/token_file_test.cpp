#include "core/data/text/input_files.h"
#include "core/data/tokens/shards.h"
#include "tests/support/files.h"

namespace conclave {
namespace {

using testing::ElementsAre;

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
  EXPECT_THAT(find_inputs(folder.path() / "c4", "data.train").warnings,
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

}  // namespace
}  // namespace conclave
