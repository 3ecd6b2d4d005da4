#include "launch/run/resolver.h"

#include "core/chat/date.h"
#include "core/tokenizer/new_tokens.h"
#include "launch/run/tokenizer_choice.h"
#include "launch/run/untrained_tokens.h"

namespace conclave {

Resolver::Resolver(const Job& job, Settings typed, const std::optional<StoredModel>& model)
    : job_(job), typed_(std::move(typed)), model_(model) {
  if (!model) return;
  if (model->origin == Origin::same_run) {
    situation_.earlier = &model->config;
  } else {
    situation_.model = &model->config;
  }
  situation_.model_context = model->longest_context();
}

Config Resolver::resolve() {
  settings_ = typed_;
  Config config;
  job_.run_on_all_ranks([&] {
    chosen_keys_ = suit_defaults(settings_, situation_);
    // A run from scratch inherits nothing: its own settings give the model, at every resume.
    const bool inherits = model_ && (settings_.contains("train.init_from") ||
                                     settings_.contains("train.branch_from") ||
                                     !model_->config.train.init_from.empty());
    if (inherits) inherit_model(settings_, model_->config, model_->path.string(), model_->origin);
    config = conclave::resolve(settings_);
  });
  if (model_ && config.lora.is_on()) config.lora.published = model_->config.lora.published;
  if (situation_.earlier && config.train.is_micro_batch_open) {
    config.train.micro_batch_size = situation_.earlier->train.micro_batch_size;
    config.train.is_micro_batch_open = false;
  }
  return config;
}

Datasets Resolver::open_data(Config& config, SharedTokenizer& tokenizer) {
  const SharedTokenizer known =
      choose_tokenizer(job_, typed_.contains("data.tokenizer"), model_, config.data);
  job_.run_on_all_ranks([&] { tokenizer = with_new_tokens(known, config.data.new_tokens); });
  if (situation_.earlier && tokenizer != known) {
    throw AgreedError(
        "data.new_tokens has a token that this run did not begin with. To add it, start a new "
        "run from this one, with train.init_from");
  }
  config.data.date = date_of_run(job_, config, model_);
  Datasets data(job_, config.data, tokenizer);
  if (!data.has_conversations() && config.data.answers.empty() && !typed_.contains("data.date"))
    config.data.date.clear();

  situation_.tokenizer_size = tokenizer->size();
  situation_.text_sizes = data.text_sizes();
  situation_.longest_conversation = data.longest_conversation();
  if (situation_.model && config.lora.is_on() && !typed_.contains("lora.tokens")) {
    std::vector<int64_t>& tokens = situation_.untrained_tokens;
    job_.run_with_heartbeat([&] {
      if (model_->weights) tokens = find_untrained_tokens(*model_, *known, data);
    });
    for (int64_t token = known->size(); token < tokenizer->size(); ++token) tokens.push_back(token);
  }
  const DataConfig opened = config.data;
  config = resolve();
  config.data = opened;
  if (!settings_.contains("model.vocab_size"))
    config.model.vocab_size = data.implied_vocab_size().value_or(config.model.vocab_size);
  return data;
}

void Resolver::set_length(Config& config, int64_t steps) {
  situation_.steps = steps;
  config.train.steps = steps;
  config.optimizer.warmup_steps = resolve().optimizer.warmup_steps;
}

std::string date_of_run(const Job& job, const Config& config,
                        const std::optional<StoredModel>& model) {
  if (!config.data.date.empty()) return config.data.date;
  const bool has_one =
      model && model->origin == Origin::same_run && !model->config.data.date.empty();
  return has_one ? model->config.data.date : broadcast_text(*job.world(), today());
}

}  // namespace conclave
