#include "launch/config/print.h"
#include "launch/config/resolve.h"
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
      {"model: [", "run.yaml:", "not valid YAML"}};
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
