#include "parallel/generate/probe.h"

#include "core/kernels/support/exact_sum.h"
#include "parallel/train/evaluation.h"

namespace conclave {

// The longest sample goes on into a second page of the cache, if the context is that long.
GenerationProbe::GenerationProbe(const Config& config, const Sequences& data) {
  const int64_t context = config.model.context_length;
  const int64_t max_tokens = std::min<int64_t>(6, ceil_div(context, 2));
  std::vector<int32_t> text(2 * data.length());
  if (data.is_ragged()) {
    text = data.read_documents(0, 1).inputs;
  } else {
    data.read(0, 1, text.data(), &text[data.length()]);
  }
  for (const int64_t wanted : {int64_t{1}, int64_t{9}, page_tokens - 2}) {
    std::vector<int32_t> prompt(std::min(wanted, context + 1 - max_tokens));
    for (size_t i = 0; i < prompt.size(); ++i) prompt[i] = text[i % text.size()];
    requests_.push_back({prompt, std::ssize(requests_), 2, max_tokens, [](auto) { return false; }});
  }
}

std::vector<Sample> GenerationProbe::generate(const ShardedModel& model, int64_t batch) const {
  std::vector<Sample> samples;
  auto next = requests_.begin();
  Generator(model, {.choices = model.spec().model.vocab_size}, batch)
      .run([&] { return next == requests_.end() ? std::nullopt : std::optional(*next++); },
           [&](Sample sample) { samples.push_back(std::move(sample)); });
  return samples;
}

// Each token is the only target of a document.
double GenerationProbe::gap_to_training(const ShardedModel& model,
                                        std::span<const Sample> samples) const {
  Documents documents;
  std::vector<double> drawn;
  for (const Sample& sample : samples) {
    std::vector<int32_t> inputs = requests_[sample.row].prompt;
    inputs.insert(inputs.end(), sample.tokens.begin(), sample.tokens.end() - 1);
    for (size_t i = 0; i < sample.tokens.size(); ++i) {
      std::ranges::copy(inputs, std::back_inserter(documents.inputs));
      documents.lengths.push_back(std::ssize(inputs));
      documents.targets.resize(documents.inputs.size(), -1);
      documents.targets[documents.inputs.size() - sample.tokens.size() + i] = sample.tokens[i];
      drawn.push_back(rounded_to(loss_unit, sample.log_probs[i]));
    }
  }
  const std::vector<double> trained =
      log_likelihoods(model, documents, [](double) { return true; });
  double sum = 0;
  for (size_t i = 0; i < drawn.size(); ++i) sum += std::abs(drawn[i] - trained[i]);
  return sum / static_cast<double>(drawn.size());
}

}  // namespace conclave
