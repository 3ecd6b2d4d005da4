#include "core/chat/date.h"
#include "core/util/json.h"
#include "launch/data/datasets.h"
#include "launch/run/inference_model.h"
#include "launch/run/stored_model.h"

namespace conclave {

void eval(Job& job, const EvalOptions& options) {
  const StoredModel stored = open_model(job, options.model);
  const Config& config = stored.config;
  DataConfig source = config.data;
  if (!options.data.empty()) source = {.validation = options.data};
  source.token_type = options.token_type.value_or(config.data.token_type);
  source.packing = options.packing.value_or(config.data.packing);
  source.date = config.data.date.empty() ? broadcast_text(*job.world(), today()) : config.data.date;
  if (!source.validation.empty()) source.train.clear();
  Datasets datasets(job, source, stored.tokenizer,
                    options.data.empty() ? "data.validation" : "--data");
  ModelConfig read_as = config.model;
  read_as.context_length = options.model.context_length.value_or(read_as.context_length);
  std::optional<Sequences> data;
  job.run_on_all_ranks([&] {
    data =
        datasets.validation_sequences(read_as, options.data.empty() ? config.train.eval_tokens : 0);
  });
  if (!data) throw AgreedError(options.model.path + " has no validation set; name one with --data");

  const InferenceModel loaded(job, config, *stored.weights(config));
  const Evaluation result = loaded.model.evaluate(*data);

  if (options.model.json) {
    job.print(to_line({{"loss", result.loss},
                       {"val_loss", result.loss},
                       {"perplexity", std::exp(result.loss)},
                       {"tokens", result.tokens},
                       {"step", stored.step},
                       {"expert_tokens", result.expert_tokens}}) +
              "\n");
  } else {
    job.print(concat("loss ", fixed(result.loss, 6), ", perplexity ",
                     fixed(std::exp(result.loss), 3), ", over ", plural(result.tokens, "token"),
                     "\n"));
  }
}

}  // namespace conclave
