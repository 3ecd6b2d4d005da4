#include "launch/data/conversation_sets.h"

#include "launch/job/log.h"

namespace conclave {

void check_lengths(const Examples& examples, int64_t context, const std::string& name,
                   SettingsFrom from) {
  const std::vector<Examples::RowSpan> rows = examples.rows();
  const int64_t too_long =
      std::ranges::count_if(rows, [&](const auto& row) { return row.context > context; });
  if (20 * too_long <= std::ssize(rows)) return;
  const int64_t longest = std::ranges::max(rows, {}, &Examples::RowSpan::context).context;
  const bool has_keys = from == SettingsFrom::data_keys;
  reject(name, ": the context of ", plural(context, "token"), " is too short for ",
         with_commas(too_long), " of ", plural(std::ssize(rows), "conversation"),
         ", which is too many to leave out. ",
         has_keys ? "Set a larger model.context_length (" : "Give a larger --context-length (",
         longest, " fits all), or ", has_keys ? "data.truncate=true" : "--truncate",
         " to cut off their ends");
}

std::shared_ptr<const PackedExamples> pack_examples(const Examples& examples,
                                                    const ModelConfig& model, Packing packing,
                                                    bool truncates, RowUse use,
                                                    const std::string& name) {
  auto packed = std::make_shared<const PackedExamples>(
      examples, model.context_length, use == RowUse::prompts ? Packing::none : packing, truncates,
      use == RowUse::pairs);
  const PackedExamples::Summary& summary = packed->summary();
  const std::string within =
      concat(" within the context of ", plural(model.context_length, "token"));
  if (summary.largest_id >= model.vocab_size) {
    reject(name, " needs token ", summary.largest_id, ", but model.vocab_size is ",
           model.vocab_size);
  }
  if (use == RowUse::prompts) {
    log::info(concat(name, ": ", plural(summary.rows, "prompt")));
  } else {
    log::info(concat(name, ": ",
                     plural(summary.rows, use == RowUse::pairs ? "pair" : "conversation"), " in ",
                     plural(packed->size(), "sequence"), "; ", with_commas(summary.tokens.trained),
                     " of ", plural(summary.tokens.inputs, "token"), " count in the loss"));
  }
  if (summary.too_long > 0) {
    log::warn(concat(name, ": ", plural(summary.too_long, "conversation"),
                     " left out, as too long to fit", within));
  }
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

void check_teaches(const PackedExamples& packed, const ModelConfig& model,
                   const std::string& name) {
  if (packed.size() > 0) return;
  reject(name, " has nothing to learn: none of its ", plural(packed.summary().rows, "conversation"),
         " has an assistant's turn within the context of ", plural(model.context_length, "token"));
}

}  // namespace conclave
