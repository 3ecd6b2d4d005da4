#include "parallel/generate/generator.h"

namespace conclave {
namespace {

// A lane takes no more prompts into a step once they have this many tokens.
constexpr int64_t prompt_tokens_at_once = 2048;

std::shared_ptr<const GenerationRequest> fetch(const Generator::Source& next) {
  std::optional<GenerationRequest> request = next();
  return request ? std::make_shared<const GenerationRequest>(std::move(*request)) : nullptr;
}

}  // namespace

// A GPU's libraries choose their order of sums by the number of rows.
Generator::Generator(const ShardedModel& model, const DrawOptions& options, int64_t batch)
    : model_(model),
      options_(options),
      batch_(batch),
      runs_each_alone_(model.runtime().reproducible && !model.runtime().device.location().is_cpu()),
      blank_(model.transformer().new_sequence()),
      lanes_(model.runtime().mesh.dense_replicas->size()),
      own_lane_(model.runtime().mesh.dense_replicas->rank()) {}

bool Generator::run(const Source& next, const std::function<void(Sample)>& take,
                    const std::function<bool()>& goes_on) {
  request_ = fetch(next);
  for (int64_t taken = admitted_; request_ || taken < admitted_;) {
    if (!goes_on()) return false;
    admit(next);
    step();
    while (auto ready = finished_.extract(taken)) {
      take(std::move(ready.mapped()));
      ++taken;
    }
  }
  return true;
}

// Samples of one prompt enter a lane together, as soon as one of them has room. The others wait
// there, and hold nothing but the prompt's cache.
void Generator::admit(const Source& next) {
  std::vector<int64_t> prompt_tokens(lanes_.size());
  while (request_) {
    const auto lane = std::ranges::min_element(lanes_, {}, &Lane::size);
    int64_t& tokens = prompt_tokens[lane - lanes_.begin()];
    if (std::ssize(*lane) >= batch_ || tokens >= prompt_tokens_at_once) return;
    tokens += std::ssize(request_->prompt);
    const Sequence* first = nullptr;
    for (const int64_t end = std::min(request_->samples, next_sample_ + batch_);
         next_sample_ < end;) {
      Sample sample{request_->row, next_sample_++};
      if (request_->max_tokens == 0) {
        finished_[admitted_++] = sample;
        continue;
      }
      Sequence& added = lane->emplace_back(Sequence{request_, admitted_++, sample, {}, first});
      if (first) continue;
      first = &added;
      if (lane - lanes_.begin() == own_lane_) added.state = blank_.fork();
    }
    if (next_sample_ < request_->samples) continue;
    request_ = fetch(next);
    next_sample_ = 0;
  }
}

std::vector<Generator::Sequence*> Generator::active(Lane& lane) const {
  std::vector<Sequence*> sequences;
  for (Sequence& sequence : lane) {
    if (sequence.sample.tokens.empty() || std::ssize(sequences) < batch_)
      sequences.push_back(&sequence);
  }
  std::ranges::stable_partition(sequences,
                                [](const Sequence* own) { return own->sample.tokens.empty(); });
  return sequences;
}

std::vector<DecodingBatch> Generator::plan(const std::vector<Sequence*>& sequences) const {
  std::vector<DecodingBatch> batches;
  for (Sequence* sequence : sequences) {
    const Sample& sample = sequence->sample;
    if (!sequence->first) {
      if (batches.empty() || runs_each_alone_) batches.emplace_back();
      batches.back().runs.push_back({&sequence->state, sample.tokens.empty()
                                                           ? std::span(sequence->request->prompt)
                                                           : std::span(sample.tokens).last(1)});
    }
    batches.back().add_draw(sample_key(options_.sampling.seed, sample.row, sample.number),
                            std::ssize(sample.tokens));
  }
  return batches;
}

void Generator::step() {
  std::vector<Sequence*> drawing;
  std::vector<DecodingBatch> batches;
  int64_t first_own = 0;
  int64_t most_runs = 0;
  for (int64_t index = 0; index < std::ssize(lanes_); ++index) {
    const std::vector<Sequence*> sequences = active(lanes_[index]);
    if (index == own_lane_) {
      first_own = std::ssize(drawing);
      batches = plan(sequences);
    }
    most_runs = std::max(most_runs, std::ranges::count(sequences, nullptr, &Sequence::first));
    drawing.insert(drawing.end(), sequences.begin(), sequences.end());
  }
  if (drawing.empty()) return;
  batches.resize(runs_each_alone_ ? most_runs : 1);
  run_decoding_pass(model_, batches, options_);

  const Tensor draws = gather_draws(model_, batches, first_own, std::ssize(drawing));
  for (const float* draw = pointer<float>(draws); Sequence* sequence : drawing) {
    if (const Sequence* first = std::exchange(sequence->first, nullptr))
      sequence->state = first->state.fork();
    Sample& sample = sequence->sample;
    sample.tokens.push_back(static_cast<int32_t>(*draw++));
    sample.log_probs.push_back(*draw++);
    sample.has_ended = sequence->request->has_ended(sample.tokens);
  }
  for (Lane& lane : lanes_) {
    lane.remove_if([&](Sequence& sequence) {
      const Sample& sample = sequence.sample;
      if (!sample.has_ended && std::ssize(sample.tokens) < sequence.request->max_tokens)
        return false;
      finished_[sequence.place] = std::move(sequence.sample);
      return true;
    });
  }
}

}  // namespace conclave
