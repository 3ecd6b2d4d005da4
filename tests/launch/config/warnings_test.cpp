#include "launch/config/warnings.h"

#include <gmock/gmock.h>

#include "launch/config/print.h"
#include "launch/config/resolve.h"

namespace conclave {
namespace {

Config resolved(const std::string& yaml) { return resolve(parse_settings(yaml, "run.yaml")); }

TEST(Config, WarnsOfAKeyWithNoValueButNotOfAWrittenNull) {
  using testing::HasSubstr;
  const auto warnings = [](const std::string& yaml, const std::string& assignment = "seed=1") {
    Settings settings = parse_settings(yaml, "run.yaml");
    apply_override(settings, assignment);
    return warnings_about_settings(settings, resolve(settings));
  };
  const auto names_steps =
      testing::ElementsAre(testing::AllOf(HasSubstr("train.steps"), HasSubstr("1000")));
  for (const char* yaml : {"train:\n  steps:", "train:\r\n  steps: # null\r\n  log_every: ~\r\n",
                           "train: {steps: , log_every: null}", "train: {steps}"}) {
    EXPECT_THAT(warnings(yaml), names_steps) << yaml;
  }
  EXPECT_THAT(warnings("train: {steps: 5}", "train.steps="), names_steps);
  EXPECT_THAT(warnings("optimizer: {lr: 1, min_lr: }"),
              testing::ElementsAre(HasSubstr("default, 0.1.")));
  EXPECT_THAT(warnings("train:\n  steps:", "train.steps=null"), testing::IsEmpty());
  const std::string utf16("\xff\xfeo\0u\0t\0p\0u\0t\0:\0 \0~\0", 20);
  for (const std::string& yaml : std::vector<std::string>{
           "\xef\xbb\xbfoutput: NULL", "train:\nmoe:\n  top_k:\n    ~",
           "data: {train: [é], weights: null}", "output: &a null\ntrain: {steps: *a}",
           to_yaml(resolved("")), utf16}) {
    EXPECT_THAT(warnings(yaml), testing::IsEmpty()) << yaml;
  }
}

TEST(Config, WarnsOfAWarmUpThatCrowdsOutTheDecay) {
  using testing::HasSubstr;
  const auto warnings = [](const std::string& optimizer) {
    return warnings_about_schedule(resolved("train: {steps: 10}\noptimizer: {" + optimizer + "}"));
  };
  const auto one_with = [](const auto&... parts) {
    return testing::ElementsAre(testing::AllOf(HasSubstr(parts)...));
  };
  EXPECT_THAT(warnings(""),
              one_with("optimizer.warmup_steps", "train.steps", " 10%", "never decays"));
  EXPECT_THAT(warnings("warmup_steps: 10"), one_with(" 100%", "never decays"));
  EXPECT_THAT(
      warnings("schedule: wsd, warmup_steps: 8, decay_fraction: 0.5"),
      one_with("optimizer.decay_fraction", "5 steps", "optimizer.warmup_steps", "leaves it 2"));
  for (const char* fits : {"warmup_steps: 9", "schedule: constant, warmup_steps: 10",
                           "schedule: wsd, warmup_steps: 3, decay_fraction: 0.7"}) {
    EXPECT_THAT(warnings(fits), testing::IsEmpty()) << fits;
  }
}

}  // namespace
}  // namespace conclave
