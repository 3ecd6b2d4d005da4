#include "launch/run/rollout_maker.h"

#include <numeric>

#include "core/util/stopwatch.h"
#include "launch/job/stop_request.h"

namespace conclave {
namespace {

// Looking for a signal takes a collective.
constexpr int64_t passes_between_looks = 16;

// Whether a completion with no advantage changes nothing at all.
bool learns_only_from_advantages(const Config& config) {
  const MoeConfig& moe = config.moe;
  return config.trains_by(ObjectiveChoice::grpo) && config.grpo.kl_weight == 0 &&
         (moe.balance_loss == BalanceLoss::none || moe.balance_weight == 0) &&
         moe.z_loss_weight == 0 && (!moe.selection_bias || moe.bias_rate == 0);
}

void append(const Answer& answer, double advantage, Rollouts::MicroBatch& batch) {
  const std::vector<int32_t>& prompt = answer.row->tokens;
  const Sample& sample = answer.sample;
  Documents& documents = batch.documents;
  std::ranges::copy(prompt, std::back_inserter(documents.inputs));
  documents.inputs.insert(documents.inputs.end(), sample.tokens.begin(), sample.tokens.end() - 1);
  documents.targets.insert(documents.targets.end(), prompt.size() - 1, -1);
  std::ranges::copy(sample.tokens, std::back_inserter(documents.targets));
  documents.lengths.push_back(std::ssize(prompt) + std::ssize(sample.tokens) - 1);
  batch.advantages.insert(batch.advantages.end(), sample.tokens.size(),
                          static_cast<float>(advantage));
  std::ranges::copy(sample.log_probs, std::back_inserter(batch.log_probs));
}

}  // namespace

RolloutMaker::RolloutMaker(const Job& job, const RunSetup& setup)
    : setup_(setup),
      config_(setup.config),
      samples_(config_.step_sequences() / config_.train.batch_size) {
  job.run_with_heartbeat([&] {
    if (!setup.judge || !job.is_leader()) return;
    const int64_t first = setup.start.progress().sequences;
    for (int64_t i = 0; i < setup.training.per_epoch(); ++i)
      setup.judge->check(prompts_in(setup.training.read_documents(first + i, 1))[0]);
  });
}

// A prompt's place in the data seeds its samples, so each epoch has new ones.
std::optional<Rollouts> RolloutMaker::make(Trainer& trainer, const StopRequest* stop) {
  const Stopwatch stopwatch;
  const int64_t first = trainer.progress().sequences;
  const std::vector<PromptRow> rows =
      prompts_in(setup_.training.read_documents(first, config_.train.batch_size));
  const Tokenizer& tokenizer = *setup_.validation.tokenizer;
  trainer.gather_weights();
  std::vector<Answer> answers;
  ProgressLines progress("sampling");
  int64_t passes = 0;
  const auto goes_on = [&] {
    progress.note(static_cast<double>(answers.size()) /
                  static_cast<double>(config_.step_sequences()));
    return ++passes % passes_between_looks != 0 || !stop || !stop->is_signalled();
  };
  const bool is_whole = answer_rows(
      trainer.model(), tokenizer, source_of(rows, first),
      {.sampling = {.seed = static_cast<uint64_t>(config_.seed)},
       .samples = samples_,
       .max_tokens = config_.completion_limit(),
       .batch = config_.train.generation_batch,
       .context = config_.model.context_length,
       .model_temperature = config_.model_temperature()},
      [&](Answer answer) { answers.push_back(std::move(answer)); }, goes_on);
  if (!is_whole) return {};

  fields_ = Json::object();
  Rollouts rollouts =
      deal(answers, setup_.judge ? judge(answers) : std::vector<double>(answers.size()));
  double surprise = 0;
  double cut_off = 0;
  for (const Answer& answer : answers) {
    const std::vector<float>& log_probs = answer.sample.log_probs;
    surprise -= std::accumulate(log_probs.begin(), log_probs.end(), 0.0);
    cut_off += answer.sample.has_ended ? 0 : 1;
  }
  const auto count = static_cast<double>(answers.size());
  const auto tokens = static_cast<double>(rollouts.tokens.trained);
  fields_.update({{"completion_tokens", tokens / count},
                  {"cut_off_share", cut_off / count},
                  {"entropy", surprise / tokens},
                  {"sampling_seconds", stopwatch.seconds()}});
  for (int64_t i = 0; i < std::min(config_.answers.shown, std::ssize(rows)); ++i)
    fields_["completions"].push_back(answers[i * samples_].shown(tokenizer));
  return rollouts;
}

std::vector<double> RolloutMaker::judge(std::vector<Answer>& answers) {
  setup_.judge->score(answers);
  std::vector<double> rewards(answers.size());
  std::ranges::transform(answers, rewards.begin(),
                         [](const Answer& answer) { return answer.reward.value(); });
  std::vector<double> advantages;
  double flat_groups = 0;
  for (size_t first = 0; first < rewards.size(); first += samples_) {
    const std::vector<double> group = advantages_in(std::span(rewards).subspan(first, samples_));
    flat_groups += std::ranges::count(group, 0.0) == samples_ ? 1 : 0;
    std::ranges::copy(group, std::back_inserter(advantages));
  }
  fields_["reward"] =
      std::accumulate(rewards.begin(), rewards.end(), 0.0) / static_cast<double>(rewards.size());
  fields_["flat_group_share"] = flat_groups / static_cast<double>(config_.train.batch_size);
  return advantages;
}

// The micro-batches do not depend on the layout. A step has at least one completion, whatever it
// teaches.
Rollouts RolloutMaker::deal(std::span<const Answer> answers,
                            std::span<const double> advantages) const {
  const bool skips = learns_only_from_advantages(config_);
  Rollouts rollouts;
  std::vector<Rollouts::MicroBatch>& batches = rollouts.micro_batches;
  for (size_t i = 0; i < answers.size(); ++i) {
    const int64_t drawn = std::ssize(answers[i].sample.tokens);
    rollouts.tokens.trained += drawn;
    if (skips && advantages[i] == 0 && (!batches.empty() || i + 1 < answers.size())) continue;
    const int64_t length = std::ssize(answers[i].row->tokens) + drawn - 1;
    const auto has_room = [&](const Documents& documents) {
      return config_.data.packing
                 ? std::ssize(documents.inputs) + length <= config_.micro_batch_tokens()
                 : std::ssize(documents.lengths) < config_.train.micro_batch_size;
    };
    if (batches.empty() || !has_room(batches.back().documents)) batches.emplace_back();
    append(answers[i], advantages[i], batches.back());
    rollouts.tokens.inputs += length;
  }
  return rollouts;
}

}  // namespace conclave
