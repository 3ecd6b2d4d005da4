#include "launch/run/teacher.h"

#include "launch/run/adapter_base.h"

namespace conclave {
namespace {

void check_teacher(const StoredModel& teacher, const Config& student, const Tokenizer* tokenizer) {
  const std::string name = concat("distill.teacher (", student.distill.teacher, ")");
  if (tokenizer && !teacher.tokenizer->matches_fingerprint(tokenizer->fingerprint()) &&
      !tokenizer->matches_fingerprint(teacher.tokenizer->fingerprint())) {
    reject(name, " has another tokenizer than the student",
           student.data.new_tokens.empty() ? "" : " with its data.new_tokens", ": ",
           plural(teacher.tokenizer->size(), "token"), " against ", with_commas(tokenizer->size()),
           ". Their distributions can be compared only over the same tokens");
  }
  const ModelConfig& model = teacher.config.model;
  const int64_t common = std::min(model.vocab_size, student.model.vocab_size);
  if (tokenizer && model.vocab_size != student.model.vocab_size &&
      (tokenizer->is_bytes() || common < tokenizer->size())) {
    reject(name, " has a vocabulary of ", model.vocab_size, ", but model.vocab_size is ",
           student.model.vocab_size);
  }
  if (model.positions == Positions::learned &&
      model.context_length < student.model.context_length) {
    reject(name, " has learned only ", model.context_length,
           " positions, but model.context_length is ", student.model.context_length);
  }
  if (model.num_layers < student.parallel.pipeline) {
    reject("parallel.pipeline is ", student.parallel.pipeline, ", but ", name, " has only ",
           plural(model.num_layers, "layer"));
  }
}

}  // namespace

std::optional<StoredModel> open_teacher(const Job& job, Config& config, const Tokenizer* tokenizer,
                                        HubFiles files) {
  if (!config.trains_by(ObjectiveChoice::distill)) return {};
  DistillConfig& distill = config.distill;
  if (distill.teacher.empty()) throw AgreedError("distill.teacher is required: name a model");
  StoredModel teacher = with_adapters_merged(open_model(job, distill.teacher, files));
  job.run_on_all_ranks([&] { check_teacher(teacher, config, tokenizer); });
  distill.teacher = broadcast_text(
      *job.world(), teacher.pinned_name.empty() ? std::filesystem::absolute(teacher.path).string()
                                                : teacher.pinned_name);
  distill.teacher_config = std::make_shared<Config>(config_of_teacher(config, teacher.config));
  return teacher;
}

Config config_of_teacher(const Config& student, const Config& teacher) {
  Config config = student;
  config.model = teacher.model;
  if (config.model.positions != Positions::learned)
    config.model.context_length = student.model.context_length;
  config.moe = teacher.moe;
  config.lora = {.base_format = student.distill.teacher_format,
                 .published = teacher.lora.published};
  config.distill = {};
  return config;
}

}  // namespace conclave
