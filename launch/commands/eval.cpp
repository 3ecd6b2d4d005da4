#include "launch/datasets.h"
#include "launch/json.h"
#include "launch/stored_model.h"
#include "parallel/sharded_model.h"

namespace conclave {

void eval(Job& job, const EvalOptions& options) {
  const StoredModel stored = open_model(job, options.model);
  const Config& config = stored.config;
  std::optional<Sequences> data;
  job.together([&] {
    if (!options.data.empty()) {
      data = evaluation_sequences(open_corpus(options.data, "--data"), config.model, "--data");
    } else if (!config.data.validation.empty()) {
      data = evaluation_sequences(open_corpus(config.data.validation, "data.validation"),
                                  config.model, "data.validation");
    } else if (!config.data.train.empty()) {
      data = Datasets(config.data).validation_sequences(config);
    }
  });
  if (!data) throw AgreedError(options.model.path + " has no validation set; name one with --data");

  const Hardware hardware = job.connect(config);
  const ShardedModel model(config, hardware.mesh, *hardware.device, ShardedModel::Use::inference);
  job.together([&] { model.parameters().load(*stored.weights); });
  const Evaluation result = model.evaluate(*data);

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
