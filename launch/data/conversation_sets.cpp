#include "launch/data/conversation_sets.h"

#include "core/data/text/rows.h"
#include "launch/job/log.h"

namespace conclave {

std::vector<Path> take_conversations(std::vector<Path>& documents, const std::string& key) {
  std::vector<Path> conversations;
  std::optional<Path> doubted;
  std::erase_if(documents, [&](const Path& file) {
    bool has_text_too = false;
    const bool is_taken = holds_conversations(file, &has_text_too);
    if (is_taken) conversations.push_back(file);
    if (has_text_too && !doubted) doubted = file;
    return is_taken;
  });
  if (doubted) {
    log::warn(
        concat(key, ": ", doubted->string(), " has both a text field and a conversation's fields, ",
               "and is read as plain text. Remove the text field to train on the conversations"));
  }
  return conversations;
}

std::shared_ptr<const PackedExamples> pack_examples(const Examples& examples,
                                                    const ModelConfig& model, Packing packing,
                                                    const std::string& name) {
  auto packed = std::make_shared<const PackedExamples>(examples, model.context_length, packing);
  const PackedExamples::Summary& summary = packed->summary();
  const std::string within =
      concat(" within the context of ", plural(model.context_length, "token"));
  if (packed->size() == 0) {
    reject(name, " has nothing to learn: none of its ", plural(summary.examples, "conversation"),
           " has an assistant's turn", within);
  }
  if (summary.largest_id >= model.vocab_size) {
    reject(name, " needs token ", summary.largest_id, ", but model.vocab_size is ",
           model.vocab_size);
  }
  log::info(concat(name, ": ", plural(summary.examples, "conversation"), " in ",
                   plural(packed->size(), "sequence"), "; ", with_commas(summary.tokens.trained),
                   " of ", plural(summary.tokens.inputs, "token"), " count in the loss"));
  if (summary.cut_short > 0) {
    log::warn(concat(name, ": ", plural(summary.cut_short, "conversation"), " cut short, to fit",
                     within));
  }
  if (summary.left_out > 0) {
    log::warn(concat(name, ": ", plural(summary.left_out, "conversation"),
                     " left out, with nothing to learn", within));
  }
  return packed;
}

}  // namespace conclave
