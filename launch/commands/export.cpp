#include "core/formats/export.h"

#include "core/tokenizer/pattern.h"
#include "core/util/json.h"
#include "launch/job/log.h"
#include "launch/run/stored_model.h"

namespace conclave {
namespace {

bool engines_agree(const std::string& pattern) try {
  return translate_pattern(pattern, "") == untranslated_pattern(pattern);
} catch (const InputError&) {
  return false;
}

void warn_of_older_patterns(const Vocabulary& vocabulary) {
  if (vocabulary.version > 1) return;
  for (const std::string& pattern : vocabulary.patterns) {
    if (engines_agree(pattern)) continue;
    log::warn(concat("this model was trained with PCRE2's reading of the split pattern ", pattern,
                     ", so the tokenizers library may give other ids for some texts"));
  }
}

}  // namespace

void export_model(Job& job, const ExportOptions& options) {
  const StoredModel stored = open_model(job, options.model);
  const Config& config = stored.config;
  if (stored.tokenizer->is_bytes() && config.model.vocab_size != stored.tokenizer->size()) {
    log::warn(concat("the model has ", plural(config.model.vocab_size, "token"),
                     ", but names no tokenizer other than bytes"));
  }
  warn_of_older_patterns(stored.tokenizer->vocabulary());
  bool own_code = false;  // known only to the leader, which prints it
  job.run_with_heartbeat([&] {
    if (!job.is_leader()) return;
    const auto weights = stored.weights(config);
    const ExportedModel exported{config, *weights, *stored.tokenizer, stored.step,
                                 options.type == "bf16" ? ElementType::bf16 : ElementType::fp32};
    const AtomicOutput draft(options.output, "--output");
    if (options.format == "gguf") {
      std::ranges::for_each(write_gguf(exported, draft.path()), log::warn);
    } else {
      own_code = write_hugging_face(exported, draft.path(), options.shard_bytes);
    }
    draft.publish();
  });
  const Json result = {{"output", options.output},
                       {"format", options.format},
                       {"dtype", options.type},
                       {"step", stored.step},
                       {"trust_remote_code", own_code}};
  job.print(options.json ? to_line(result) + "\n"
                         : concat("wrote ", options.output,
                                  own_code ? "; load it with trust_remote_code=True" : "", "\n"));
}

}  // namespace conclave
