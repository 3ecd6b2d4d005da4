#pragma once

// The options that several commands share, and the checks of their values.

#include <CLI/CLI.hpp>

#include "core/util/home.h"
#include "launch/commands/commands.h"
#include "launch/job/installation.h"
#include "launch/job/log.h"

namespace conclave {

// `example` is one line of at most 80 characters, beyond which CLI11 would break it.
inline CLI::App& add_command(CLI::App& parent, const char* name, const char* description,
                             const std::string& example) {
  return *parent.add_subcommand(name, description)->footer("Example:\n" + example);
}

// A range check. CLI11's own would read 010 as octal, and would accept NaN.
inline CLI::Validator number_between(double least, double most, const std::string& wanted) {
  const auto check = [=](const std::string& text) -> std::string {
    double value = 0;
    const bool padded = text.size() > 1 && text[0] == '0' && text[1] != '.';
    const bool good = CLI::detail::lexical_cast(text, value) && value >= least && value <= most;
    return good && !padded ? "" : "expected " + wanted + ", but got \"" + text + "\"";
  };
  return {check, ""};
}

inline CLI::Validator at_least(int least) {
  return number_between(least, 9e18, "a number of at least " + std::to_string(least));
}

// Expands ~, which a shell does not do in --output=~/x or within quotes.
inline std::string as_path(const std::string& text) {
  if (const std::string warning = home_warning(text); !warning.empty()) log::warn(warning);
  return expand_home(text);
}

// Adds an option that takes one of `names`, which must be in the order of Enum's values.
template <class Enum, class Target>
void add_choice(CLI::App& command, const std::string& name, Target& target,
                const std::vector<std::string>& names, const std::string& help) {
  const auto store = [&target, names](const std::string& text) {
    target = static_cast<Enum>(std::ranges::find(names, text) - names.begin());
  };
  command.add_option_function<std::string>(name, store, help)
      ->transform(CLI::IsMember(names, CLI::ignore_case));
}

constexpr const char* model_help =
    "A run, one checkpoint, a Hugging Face or PEFT folder, or a Hub name: OWNER/NAME[@REVISION]";
constexpr const char* base_help = "Where the base of a LoRA run or an adapter is, if it has moved";
constexpr const char* tokenizer_help = "bytes, a tokenizer's file or folder, or a Hub name";

inline void add_json_flag(CLI::App& command, bool& json) {
  command.add_flag("--json", json, "Print the result as JSON");
}

inline void add_model_options(CLI::App& command, ModelOptions& options) {
  command.add_option("MODEL", options.path, model_help)->transform(as_path)->required();
  command.add_option("--device", options.device)->type_name("{auto,cpu,cuda}");
  command.add_option("--precision", options.precision, "Default: the run's")
      ->type_name("{auto,fp32,bf16}");
  command.add_option("--quantize", options.quantize, "Hold the matrices in this format")
      ->type_name("{auto,bf16,q8_0,q4_k,mxfp4}");
  command.add_option("--base", options.base, base_help)->transform(as_path);
  command.add_flag("--reproducible", options.reproducible,
                   "The same bits on any ranks, threads and batch");
  add_json_flag(command, options.json);
}

inline void add_sampling_options(CLI::App& command, int64_t& max_tokens,
                                 SamplingOptions& sampling) {
  command.add_option("--max-tokens", max_tokens, "Stop after this many")->check(at_least(0));
  command.add_option("--temperature", sampling.temperature, "0 takes the likeliest token")
      ->check(at_least(0));
  command.add_option("--top-k", sampling.top_k, "Draw from this many tokens; 0 for all")
      ->check(at_least(0));
  command.add_option("--top-p", sampling.top_p, "Draw from the tokens that cover this probability")
      ->check(number_between(1e-300, 1, "a number above 0 and at most 1"));
  command.add_option("--seed", sampling.seed, "The same seed gives the same text")
      ->check(at_least(0));
}

inline void add_batch_options(CLI::App& command, BatchOptions& options, CLI::Option* file) {
  const CLI::Validator count = number_between(1, 1 << 16, "a number from 1 to 65536");
  command.add_option("--samples", options.samples, "Completions of each row")
      ->check(count)
      ->needs(file);
  command.add_option("--batch", options.batch, "Sequences at once, on each rank")
      ->check(count)
      ->needs(file);
}

inline void add_link_options(CLI::App& command, LinkOptions& options) {
  command.add_option("--device", options.device)->type_name("{auto,cpu,cuda}");
  command.add_option("--backend", options.backend)->type_name("{auto,mpi,nccl}");
  add_json_flag(command, options.json);
}

// Takes the name of a shipped configuration too.
inline std::string as_config(const std::string& text) { return config_file(as_path(text), text); }

inline void add_config_options(CLI::App& command, std::string& file,
                               std::vector<std::string>& overrides,
                               std::string (*find)(const std::string&) = as_config) {
  command
      .add_option("CONFIG", file, "A YAML file, or the name of a shipped one, such as quickstart")
      ->transform(find)
      ->required();
  command.add_option("OVERRIDES", overrides, "key=value, such as moe.top_k=4");
}

inline void add_train_options(CLI::App& command, TrainOptions& options) {
  add_config_options(command, options.config, options.overrides);
  command.add_option("--stop-at-step", options.stop.step, "Save and exit after this step")
      ->check(at_least(1));
  command.add_option("--time-limit", options.stop.time_limit,
                     "Save and exit after, say, 4h or 30m");
  command.add_option("--trace", options.trace, "Write a Chrome trace of the first 10 steps here")
      ->transform(as_path);
  add_json_flag(command, options.json);
}

inline void add_row_options(CLI::App& command, RowOptions& options) {
  const auto store = [&options](const std::vector<std::string>& pairs) {
    options.columns.emplace();
    for (const std::string& pair : pairs) {
      const size_t equals = pair.find('=');
      if (equals == std::string::npos || equals + 1 == pair.size())
        throw CLI::ValidationError("--columns", "expected FIELD=COLUMN, but got \"" + pair + "\"");
      (*options.columns)[pair.substr(0, equals)] = pair.substr(equals + 1);
    }
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--columns", store, "As data.columns: instruction=task,output=reply; default: the run's")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  command.add_flag("--skip-bad-rows,!--no-skip-bad-rows", options.skip_bad_rows,
                   "As data.skip_bad_rows; default: the run's");
}

inline void add_corpus_options(CLI::App& command, CorpusOptions& options) {
  command.option_defaults()->always_capture_default();
  command.add_option("INPUT", options.inputs, "Text or rows: files, folders or patterns")
      ->required();
  command.add_option("--output", options.output, "A new folder")->transform(as_path)->required();
  add_choice<DocumentFormat>(command, "--format", options.documents.format,
                             {"auto", "text", "jsonl"}, "Of every file; auto goes by its name");
  command.add_option("--field", options.documents.field, "The text's field in each row");
  command.add_flag("--skip-malformed", options.documents.skips_malformed_lines,
                   "Leave out bad rows");
  command.add_option("--threads", options.documents.threads, "0: one for each core")
      ->check(number_between(0, 1024, "a number from 0 to 1024"));
  add_json_flag(command, options.json);
}

}  // namespace conclave
