#pragma once

#include <list>

#include "parallel/generate/decoding_pass.h"

namespace conclave {

struct GenerationRequest {
  std::vector<int32_t> prompt;  // not empty
  int64_t row = 0;              // for its random numbers
  int64_t samples = 1;
  int64_t max_tokens = 0;  // the model must have positions for the prompt and all but one of these
  // Whether a sample with these tokens has ended. It must answer alike on all ranks.
  std::function<bool(std::span<const int32_t>)> has_ended;
};

struct Sample {
  int64_t row = 0;
  int64_t number = 0;
  std::vector<int32_t> tokens;  // with the one that ended it
  std::vector<float> log_probs;
  bool has_ended = false;

  bool operator==(const Sample&) const = default;
};

// Continues many sequences at once, on a model that it borrows, such as a trainer's. The ranks that
// share a pipeline form a lane, which has sequences of its own. Every rank knows every lane's
// tokens, so all make the same plan, and a step needs only one exchange beside the model's.
class Generator {
 public:
  // A lane computes at most `batch` sequences at once. `model` must outlive the generator, and its
  // weights must not change meanwhile.
  Generator(const ShardedModel& model, const DrawOptions& options, int64_t batch);

  // Collective. `next` gives the requests, the same on all ranks, and then nothing. Every rank's
  // `take` gets all their samples, in order. It returns early, with false, once `goes_on` says no.
  using Source = std::function<std::optional<GenerationRequest>()>;
  bool run(
      const Source& next, const std::function<void(Sample)>& take,
      const std::function<bool()>& goes_on = [] { return true; });

 private:
  struct Sequence {
    std::shared_ptr<const GenerationRequest> request;
    int64_t place;  // in the order of all samples
    Sample sample;
    SequenceState state;              // empty in another rank's lane
    const Sequence* first = nullptr;  // in its first step: the sample whose prompt it shares
  };
  using Lane = std::list<Sequence>;

  void admit(const Source& next);
  void step();
  // The sequences that draw a token in this step, with the new ones first.
  [[nodiscard]] std::vector<Sequence*> active(Lane& lane) const;
  [[nodiscard]] std::vector<DecodingBatch> plan(const std::vector<Sequence*>& sequences) const;

  const ShardedModel& model_;
  DrawOptions options_;
  int64_t batch_;
  bool runs_each_alone_;
  SequenceState blank_;
  std::vector<Lane> lanes_;
  int64_t own_lane_;
  std::shared_ptr<const GenerationRequest> request_;  // null once the source has ended
  int64_t next_sample_ = 0;                           // of that request
  int64_t admitted_ = 0;
  std::map<int64_t, Sample> finished_;  // by place, until all before them are finished too
};

}  // namespace conclave
