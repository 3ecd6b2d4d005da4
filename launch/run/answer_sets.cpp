#include "launch/run/answer_sets.h"

#include "launch/data/entry_files.h"

namespace conclave {
namespace {

// These answers have no score to wait for, so they are kept short.
constexpr int64_t longest_shown = 128;
// One rank takes a whole prompt, which for a long one may need more memory than training does.
constexpr size_t longest_shown_prompt = 1024;
constexpr int64_t rows_searched = 256;

AnswerOptions options_of(const Config& config, int64_t max_tokens, int64_t context) {
  return {.sampling = {.temperature = config.answers.temperature,
                       .seed = static_cast<uint64_t>(config.seed)},
          .samples = config.answers.samples,
          .max_tokens = max_tokens,
          .batch = config.train.generation_batch,
          .context = context};
}

// What comes before the first document's first target, unless that is its first token.
std::optional<PromptRow> first_question(const Documents& documents, const Tokenizer& tokenizer) {
  if (!documents.notes.empty()) return prompts_in(documents)[0];
  const std::span targets = std::span(documents.targets).first(documents.lengths[0]);
  const auto first = std::ranges::find_if(targets, [](int32_t target) { return target >= 0; });
  if (first == targets.begin()) return {};
  const auto last = std::find(first, targets.end(), -1) - 1;
  PromptRow row{
      {documents.inputs.begin(), documents.inputs.begin() + (first - targets.begin()) + 1}};
  const bool is_end = std::ranges::count(tokenizer.vocabulary().added, *last, &AddedToken::id) > 0;
  row.answer = text_of(tokenizer, {first, is_end ? last : last + 1});
  if (is_end) row.end_token = *last;
  return row;
}

}  // namespace

std::vector<AnswerSet> read_answer_sets(const Job& job, const Config& config,
                                        const SharedTokenizer& tokenizer, const std::string& date,
                                        int64_t context) {
  std::vector<AnswerSet> sets;
  if (config.data.answers.empty()) return sets;
  const auto judge = std::make_shared<const Judge>(job, config.answers.reward, "answers.reward",
                                                   config.answers.timeout_seconds);
  for (const std::string& path : config.data.answers) {
    const PromptFile file(
        job, path, "data.answers", reading_options(config.data, SettingsFrom::data_keys), tokenizer,
        date, {context, config.model.vocab_size}, std::bind_front(&Judge::check, judge));
    const std::string whole = file.path().filename();
    const std::string name = whole.substr(0, whole.find('.', 1));
    if (std::ranges::count(sets, name, &AnswerSet::name) > 0) {
      throw AgreedError(
          concat("data.answers: results go by a file's name, and two files are named ", name,
                 ". Rename or link ", path));
    }
    AnswerSet& set = sets.emplace_back(
        AnswerSet{name, {}, judge, options_of(config, config.answers.max_tokens, context)});
    job.run_with_heartbeat([&] {
      for (const PromptSource next = file.read(); auto row = next();)
        set.rows.push_back(std::move(row->second));
    });
  }
  return sets;
}

std::vector<AnswerSet> held_out_prompts(const Job& job, const Config& config,
                                        const std::vector<ValidationSet>& sets,
                                        const std::shared_ptr<const Judge>& judge) {
  std::vector<AnswerSet> found;
  job.run_with_heartbeat([&] {
    for (const ValidationSet& set : sets) {
      found.push_back({set.name.empty() ? "held_out" : set.name,
                       prompts_in(set.sequences.read_documents(0, set.sequences.per_epoch())),
                       judge,
                       options_of(config, config.grpo.max_tokens, config.model.context_length)});
      if (job.is_leader())
        std::ranges::for_each(found.back().rows, std::bind_front(&Judge::check, judge));
    }
  });
  return found;
}

std::optional<AnswerSet> questions_to_show(const Config& config, const ValidationSet& set,
                                           const Tokenizer& tokenizer, int64_t context) {
  if (!set.sequences.is_ragged()) return {};
  AnswerSet shown{
      .options = options_of(config, std::min(longest_shown, config.answers.max_tokens), context)};
  shown.options.samples = 1;
  const int64_t count = std::min(rows_searched, set.sequences.per_epoch());
  for (int64_t i = 0; i < count && std::ssize(shown.rows) < config.answers.shown; ++i) {
    std::optional<PromptRow> row = first_question(set.sequences.read_documents(i, 1), tokenizer);
    if (row && row->tokens.size() <= longest_shown_prompt) shown.rows.push_back(std::move(*row));
  }
  return shown.rows.empty() ? std::nullopt : std::optional(shown);
}

}  // namespace conclave
