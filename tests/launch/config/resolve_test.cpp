#include "launch/config/resolve.h"

#include "launch/config/print.h"
#include "tests/support/files.h"

namespace conclave {
namespace {

Config load(const std::string& yaml) { return resolve(parse_settings(yaml, "run.yaml")); }

TEST(Config, DerivesDefaultsFromOtherKeys) {
  const Config config =
      load("model: {emb_dim: 96, num_heads: 3}\nmoe: {top_k: 1}\noptimizer: {lr: 1}");
  EXPECT_EQ(config.model.num_kv_heads, 3);
  EXPECT_EQ(config.model.head_dim, 32);
  EXPECT_EQ(config.moe.expert_dim, 384);
  EXPECT_FALSE(config.moe.normalize_top_k);
  EXPECT_DOUBLE_EQ(config.optimizer.min_lr, 0.1);
  EXPECT_EQ(to_json(load("")), to_json({.optimizer = {.min_lr = 6e-4 / 10}}));
}

TEST(Config, NamesTheLineAndKeyOfAFault) {
  const std::vector<std::array<std::string, 3>> cases{
      {"train:\n  steps: 1.5", "run.yaml:2", "train.steps must be a whole number"},
      {"train:\n  steps: 010", "run.yaml:2", "leading zero"},
      {"train:\n  steps: 1\n  steps: 2", "run.yaml:3", "train.steps is given twice"},
      {"moe:\n\n  num_expert: 4", "run.yaml:3", "did you mean moe.num_experts?"},
      {"model:\n  top_k: 4", "run.yaml:2", "did you mean moe.top_k?"},
      {"optimiser:\n  lr: 1", "run.yaml:1", "did you mean optimizer?"},
      {"moe:\n  top_k: 9", "run.yaml:2", "more than moe.num_experts"},
      {"moe:\n  activation: tanh", "run.yaml:2", "gelu, relu, swiglu"},
      {"optimizer:\n  lr: .nan", "run.yaml:2", "optimizer.lr must be a number"},
      {"model:\n  dropout: 1", "run.yaml:2", "below 1"},
      {"model:\n  num_heads: 7", "run.yaml:2", "does not divide"},
      {"model:\n  emb_dim: 99999999999999999999", "run.yaml:2", "65,536"},
      {"seed: [1, 2]", "run.yaml:1", "a list"},
      {"seed: 1\n---\nseed: 2", "run.yaml:3", "second YAML document"},
      {"moe:\n\ttop_k: 1", "run.yaml:2", "spaces, not tabs"},
      {"moe:\r\r  top_k: 9\r", "run.yaml:3", "more than moe.num_experts"},
      {"model: [", "run.yaml:", "not valid YAML"},
      {"output: é: 1", "run.yaml:1: column 10", "not valid YAML"},
      {"```yaml\nseed: 1", "run.yaml:1: column 1", "\"`\" cannot start"},
      {",", "run.yaml:1: column 1", "\",\" is out of place"},
      {"{\"seed\": 1},", "run.yaml:1: column 12", "\",\" is out of place"},
      {"\"a\",\"b\"\n1,2\n", "run.yaml:1: column 4", "\",\" is out of place"},
      {"a,b\n1,2\n", "run.yaml:1", "key: value"},
      {"moe:\n  top_k:\u00a01", "run.yaml:2: column 9", "no-break space"},
      {"moe:\n  top_k\u00a0: 1", "run.yaml:2: column 8", "no-break space"},
      {"moe:\n\u00a0\u00a0top_k: 1", "run.yaml:2: column 1", "no-break space"},
      {"moe: {top_k:\u00a01}", "run.yaml:1", "no-break space"},
      {"seed: 1\u200b", "run.yaml:1", "invisible character (U+200B)"},
      {"data: {train: &a [*a]}", "run.yaml:1", "its own anchor"}};
  for (const auto& [yaml, place, cause] : cases) {
    EXPECT_THAT([&] { load(yaml); }, rejected_with(place, cause)) << yaml;
  }
}

TEST(Config, ReadsAFileAsWindowsSavesIt) {
  EXPECT_EQ(to_json(load("\xef\xbb\xbfMoE:\r\n\r\n  Activation: SwiGLU \r\n  top_k: 3\r\n")),
            to_json(load("moe:\n  activation: swiglu\n  top_k: 3\n")));
}

TEST(Config, ACommentEndsAtALoneCarriageReturn) {
  EXPECT_EQ(load("# mine\rmoe:\r  top_k: 3\r").moe.top_k, 3);
}

TEST(Config, OverridesAreYamlValues) {
  Settings settings = parse_settings("moe: {top_k: 3}\nseed: 5", "run.yaml");
  for (const char* assignment : {"moe.top_k=4", "data.train=[a b, 'c=d']", "seed=null"}) {
    apply_override(settings, assignment);
  }
  const Config config = resolve(settings);
  EXPECT_EQ(config.moe.top_k, 4);
  EXPECT_EQ(config.seed, 1);
  EXPECT_THAT(config.data.train, testing::ElementsAre("a b", "c=d"));
  EXPECT_THAT([&] { apply_override(settings, "moe.topk=1"); }, rejected_with("moe.top_k?"));
  EXPECT_THAT([&] { apply_override(settings, "steps"); }, rejected_with("key=value"));
}

TEST(Config, AnOverrideOfOneLengthReplacesTheOthersUnlessItIsZero) {
  Settings settings = parse_settings("train: {steps: 7}", "run.yaml");
  apply_override(settings, "train.epochs=0");
  EXPECT_EQ(resolve(settings).train.steps, 7);
  apply_override(settings, "train.epochs=2");
  EXPECT_FALSE(settings.contains("train.steps"));
}

std::string repeated(const std::string& text, int count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

TEST(Config, NamesTheLimitThatItIsOver) {
  std::string doubling = "a0: &a0 []\n";
  for (int i = 0; i < 40; ++i)
    doubling += concat("a", i + 1, ": &a", i + 1, " [*a", i, ", *a", i, "]\n");
  const std::vector<std::pair<std::string, std::string>> cases{
      {concat("output: &a ", repeated("x", 1'000'000), "\nseed: [", repeated("*a,", 20), "]"),
       "16 MiB"},
      {doubling, "16 MiB"},
      {repeated("[", 65), "64 levels"},
      {repeated("- ", 1'000'000), "64 levels"},
      {repeated("[", 4'000'000), "300,000 commas and brackets"},
      {repeated("-\n", 300'000), "300,000 values"}};
  for (const auto& [yaml, limit] : cases) {
    EXPECT_THAT([&] { load(yaml); }, rejected_with("run.yaml:", "limit", limit)) << limit;
  }
  EXPECT_EQ(load("data: {train: &a [x, y], validation: *a}").data.validation.size(), 2U);
}

TEST(Config, KeepsAPathInAnOverrideAsTyped) {
  const auto paths_of = [](const std::string& value) {
    Settings settings;
    apply_override(settings, "Data.Train=" + value);
    return resolve(settings).data.train;
  };
  for (const char* path : {"run #1",  "#1", "!new", "&a", "*.txt",     "%a",   "@a",
                           "\"a\" b", "'a", "a: b", "a:", "[ab]*.txt", "[a],", "{a,b}.txt",
                           "|",       ">a", "---",  "-",  "?",         ",",    "a\u00a0b"}) {
    EXPECT_THAT(paths_of(path), testing::ElementsAre(path));
  }
  EXPECT_THAT(paths_of("\"a\\tb\""), testing::ElementsAre("a\tb"));
  EXPECT_THAT(paths_of("'null'"), testing::ElementsAre("null"));
  EXPECT_THAT(paths_of(" [a, 'b #c']"), testing::ElementsAre("a", "b #c"));
  EXPECT_THAT(paths_of("null"), testing::IsEmpty());
  EXPECT_THAT([&] { paths_of("[a, 'b]]]"); }, rejected_with("not valid YAML"));
  EXPECT_THAT(load("data:\n  train:\n  - a\u00a0b").data.train, testing::ElementsAre("a\u00a0b"));
}

TEST(Config, ReadsBackWhatItWrote) {
  Config config = load("optimizer: {eps: 1e-8, lr: 0.1234567890123456}");
  config.output = "a: \"b\" #c\n";
  config.data.train = {"null", "é, [x]"};
  EXPECT_EQ(to_json(load(to_yaml(config))), to_json(config));
}

TEST(Duration, TakesUnitsAndRefusesTheRest) {
  EXPECT_EQ(parse_duration("90", "--time-limit"), 90);
  EXPECT_EQ(parse_duration("1H30m", "--time-limit"), 5400);
  for (const char* text : {"", "0", "-1s", "h", "1h30", "soon", "nan"}) {
    EXPECT_THAT([&] { parse_duration(text, "--time-limit"); }, rejected_with("--time-limit"))
        << text;
  }
}

}  // namespace
}  // namespace conclave
