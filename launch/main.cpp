#include <CLI/CLI.hpp>

#include "core/util/home.h"
#include "launch/commands/commands.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

// A range check. CLI11's own would read 010 as octal, and would accept NaN.
CLI::Validator number_between(double least, double most, const std::string& wanted) {
  const auto check = [=](const std::string& text) -> std::string {
    double value = 0;
    const bool padded = text.size() > 1 && text[0] == '0' && text[1] != '.';
    const bool good = CLI::detail::lexical_cast(text, value) && value >= least && value <= most;
    return good && !padded ? "" : "expected " + wanted + ", but got \"" + text + "\"";
  };
  return {check, ""};
}

CLI::Validator at_least(int least) {
  return number_between(least, 9e18, "a number of at least " + std::to_string(least));
}

// Expands ~, which a shell does not do in --output=~/x or within quotes.
std::string as_path(const std::string& text) {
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
    "A run folder, one checkpoint, a Hugging Face folder, or a Hub name: OWNER/NAME[@REVISION]";
constexpr const char* base_help = "Where a LoRA run's base model is, if it has moved";
constexpr const char* tokenizer_help = "bytes, a tokenizer's file or folder, or a Hub name";

void add_json_flag(CLI::App& command, bool& json) {
  command.add_flag("--json", json, "Print the result as JSON");
}

void add_model_options(CLI::App& command, ModelOptions& options) {
  command.add_option("MODEL", options.path, model_help)->transform(as_path)->required();
  command.add_option("--device", options.device, "auto, cpu or cuda");
  command.add_option("--precision", options.precision, "auto, fp32 or bf16; default: the run's");
  command.add_option("--base", options.base, base_help)->transform(as_path);
  add_json_flag(command, options.json);
}

void add_sampling_options(CLI::App& command, int64_t& max_tokens, SamplingOptions& sampling) {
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

void add_link_options(CLI::App& command, LinkOptions& options) {
  command.add_option("--device", options.device, "auto, cpu or cuda");
  command.add_option("--backend", options.backend, "auto, mpi or nccl");
  add_json_flag(command, options.json);
}

void add_config_options(CLI::App& command, std::string& file, std::vector<std::string>& overrides) {
  command.add_option("CONFIG", file, "A YAML file")->transform(as_path)->required();
  command.add_option("OVERRIDES", overrides, "key=value, such as moe.top_k=4");
}

void add_corpus_options(CLI::App& command, CorpusOptions& options) {
  command.option_defaults()->always_capture_default();
  command.add_option("INPUT", options.inputs, "Text, JSON or Parquet: files, folders or patterns")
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

// Each function below adds a subcommand, whose callback owns its options.

void add_train(CLI::App& app, Job& job) {
  const auto options = std::make_shared<TrainOptions>();
  CLI::App& command = *app.add_subcommand("train", "Train a model, or resume its run");
  add_config_options(command, options->config, options->overrides);
  command.add_option("--stop-at-step", options->stop_at_step, "Save and exit after this step")
      ->check(at_least(1));
  command.add_option("--time-limit", options->time_limit, "Save and exit after, say, 4h or 30m");
  command.add_option("--trace", options->trace, "Write a Chrome trace of the first 10 steps here")
      ->transform(as_path);
  add_json_flag(command, options->json);
  command.callback([&job, options] { train(job, *options); });
}

void add_verify(CLI::App& app, Job& job) {
  const auto options = std::make_shared<VerifyOptions>();
  CLI::App& command =
      *app.add_subcommand("verify", "Compare a few steps in this layout with one rank's");
  command.option_defaults()->always_capture_default();
  add_config_options(command, options->config, options->overrides);
  command.add_option("--steps", options->steps, "How many to compare")->check(at_least(1));
  command.add_option("--layers", options->layers, "The most to keep; default: as many as fit")
      ->check(at_least(1));
  command.add_option("--distort", options->distort,
                     "Halve this parameter's gradient, to see the check fail");
  add_json_flag(command, options->json);
  command.callback([&job, options] { verify(job, *options); });
}

void add_eval(CLI::App& app, Job& job) {
  const auto options = std::make_shared<EvalOptions>();
  CLI::App& command = *app.add_subcommand("eval", "Measure a model's loss, or its score on a task");
  add_model_options(command, options->model);
  CLI::Option* data =
      command.add_option("--data", options->data, "Files or folders; default: the validation set");
  command
      .add_option("--names", options->names, "A name for each path of --data, to report them apart")
      ->needs(data);
  command.add_option("--choices", options->choices, "A file of multiple-choice questions to score")
      ->transform(as_path);
  command.add_flag("--packing,!--no-packing", options->packing,
                   "As data.packing; default: the run's");
  command
      .add_option("--context-length", options->model.context_length,
                  "Tokens in a sequence; default: the model's")
      ->check(at_least(1));
  add_choice<TokenType>(command, "--token-type", options->token_type, {"auto", "uint16", "uint32"},
                        "Of token files with no header; default: the run's");
  command.callback([&job, options] { eval(job, *options); });
}

void add_generate(CLI::App& app, Job& job) {
  const auto options = std::make_shared<GenerateOptions>();
  CLI::App& command = *app.add_subcommand("generate", "Continue a prompt");
  command.option_defaults()->always_capture_default();
  add_model_options(command, options->model);
  command.add_option("--prompt", options->prompt, "The text to continue")->required();
  add_sampling_options(command, options->max_tokens, options->sampling);
  command.add_flag("--logits", options->logits, "Add each step's logits to the JSON")
      ->needs("--json");
  command.callback([&job, options] { generate(job, *options); });
}

void add_chat(CLI::App& app, Job& job) {
  const auto options = std::make_shared<ChatOptions>();
  CLI::App& command = *app.add_subcommand("chat", "Talk to a model: a turn for each line of input");
  command.option_defaults()->always_capture_default();
  add_model_options(command, options->model);
  command.add_option("--system", options->system, "The system message; default: the template's");
  add_sampling_options(command, options->max_tokens, options->sampling);
  command.callback([&job, options] { chat(job, *options); });
}

void add_export(CLI::App& app, Job& job) {
  const auto options = std::make_shared<ExportOptions>();
  CLI::App& command = *app.add_subcommand("export", "Write a model for transformers or llama.cpp");
  command.option_defaults()->always_capture_default();
  command.add_option("MODEL", options->model, model_help)->transform(as_path)->required();
  command.add_option("--format", options->format)
      ->required()
      ->transform(CLI::IsMember({"hf", "gguf", "peft"}, CLI::ignore_case));
  command.add_option("--dtype", options->type)
      ->transform(CLI::IsMember({"fp32", "bf16"}, CLI::ignore_case));
  command
      .add_option("--output", options->output,
                  "A new folder for hf or peft, or a new file for gguf")
      ->transform(as_path)
      ->required();
  command.add_option("--base", options->base, base_help)->transform(as_path);
  command.add_option("--family", options->family,
                     "The model_type to export as; default: model.family");
  command.add_option("--shard-bytes", options->shard_bytes, "The most in one hf file")
      ->check(at_least(1));
  add_json_flag(command, options->json);
  command.callback([&job, options] { export_model(job, *options); });
}

void add_inspect(CLI::App& app, Job& job, int& status) {
  const auto options = std::make_shared<InspectRowsOptions>();
  CLI::App& command = *app.add_subcommand(
      "inspect", "Describe and check a run, checkpoint or export, or show a file's conversations");
  command.add_option("PATH", options->file)->transform(as_path)->required();
  CLI::Option* model =
      command.add_option("--model", options->model, "Show PATH's rows as this model will see them")
          ->transform(as_path);
  command.add_option("--rows", options->rows, "How many rows to show")
      ->capture_default_str()
      ->check(at_least(0))
      ->needs(model);
  command.add_option("--date", options->date, "The template's date, YYYY-MM-DD; default: today")
      ->needs(model);
  add_json_flag(command, options->json);
  command.callback([&job, &status, options, model] {
    if (model->count() > 0) return inspect_rows(job, *options);
    status = inspect(job, options->file, options->json) ? 0 : 2;
  });
}

void add_prepare(CLI::App& app, Job& job) {
  const auto options = std::make_shared<PrepareOptions>();
  CLI::App& command = *app.add_subcommand("prepare", "Turn documents into token shards");
  add_corpus_options(command, options->corpus);
  command.add_option("--tokenizer", options->tokenizer, tokenizer_help)
      ->transform(as_path)
      ->required();
  command
      .add_option("--validation-fraction", options->shards.validation_fraction,
                  "Held out from the end")
      ->check(number_between(0, 0.999, "a number of at least 0 and below 1"));
  command.add_option("--shard-tokens", options->shards.shard_tokens, "The most in one file")
      ->check(number_between(1000, INT32_MAX, "a number from 1000 to 2147483647"));
  command.callback([&job, options] { prepare(job, *options); });
}

void add_tokenizer(CLI::App& app, Job& job) {
  struct Options {
    CorpusOptions corpus;
    int64_t vocab_size = 0;
    std::string tokenizer;
    std::string file;
  };
  const auto options = std::make_shared<Options>();
  CLI::App& group =
      *app.add_subcommand("tokenizer", "Train or use a tokenizer")->require_subcommand(1);
  CLI::App& train = *group.add_subcommand("train", "Learn a byte-level BPE vocabulary");
  train.add_option("--vocab-size", options->vocab_size, "With the 256 bytes and end-of-text")
      ->required()
      ->check(number_between(257, 1 << 24, "a number from 257 to 16777216"));
  add_corpus_options(train, options->corpus);
  train.callback([&job, options] { train_tokenizer(job, options->corpus, options->vocab_size); });

  CLI::App& encode = *group.add_subcommand("encode", "Print a file's ids");
  encode.add_option("TOKENIZER", options->tokenizer, tokenizer_help)
      ->transform(as_path)
      ->required();
  encode.add_option("FILE", options->file)->transform(as_path)->required();
  add_json_flag(encode, options->corpus.json);
  encode.callback([&job, options] {
    encode_file(job, options->tokenizer, options->file, options->corpus.json);
  });
}

void add_doctor(CLI::App& app, Job& job, int& status) {
  const auto options = std::make_shared<LinkOptions>();
  CLI::App& command = *app.add_subcommand("doctor", "Check the kernels and collectives here");
  add_link_options(command, *options);
  command.callback([&job, &status, options] { status = doctor(job, *options) ? 0 : 1; });
}

void add_bench_step(CLI::App& bench, Job& job) {
  const auto options = std::make_shared<BenchStepOptions>();
  CLI::App& command = *bench.add_subcommand("step", "Training steps on random tokens, by phase");
  command.option_defaults()->always_capture_default();
  add_config_options(command, options->config, options->overrides);
  command.add_option("--steps", options->steps, "How many to time")->check(at_least(1));
  add_json_flag(command, options->json);
  command.callback([&job, options] { bench_step(job, *options); });
}

void add_bench_matmul(CLI::App& bench, Job& job) {
  const auto options = std::make_shared<ModelOptions>();
  CLI::App& command = *bench.add_subcommand("matmul", "The ceiling: one large matrix product");
  command.add_option("--device", options->device, "auto, cpu or cuda");
  add_json_flag(command, options->json);
  command.callback([&job, options] { bench_matmul(job, options->device, options->json); });
}

void add_bench_moe(CLI::App& bench, Job& job) {
  const auto options = std::make_shared<BenchMoeOptions>();
  CLI::App& command = *bench.add_subcommand("moe", "One SwiGLU MoE layer, forward and backward");
  command
      .add_option("--shape", options->shapes,
                  "TOKENS,WIDTH,EXPERT_WIDTH,EXPERTS,K; may be repeated")
      ->delimiter(',')
      ->check(at_least(1));
  command.add_option("--device", options->device, "auto, cpu or cuda");
  command.add_option("--precision", options->precision, "auto, fp32 or bf16");
  command.add_option("--gpu-kernels", options->gpu_kernels, "auto, cutlass or library");
  add_json_flag(command, options->json);
  command.callback([&job, options] { bench_moe(job, *options); });
}

void add_bench_all_to_all(CLI::App& bench, Job& job) {
  const auto options = std::make_shared<std::pair<LinkOptions, int64_t>>(LinkOptions{}, 1 << 24);
  CLI::App& command = *bench.add_subcommand("all-to-all", "The link's latency and bandwidth");
  command.option_defaults()->always_capture_default();
  add_link_options(command, options->first);
  command.add_option("--bytes", options->second, "Each rank's buffer in the largest exchange")
      ->check(number_between(1024, 1 << 30, "a number from 1024 to 1073741824"));
  command.callback([&job, options] { bench_all_to_all(job, options->first, options->second); });
}

void add_plan(CLI::App& app, Job& job) {
  const auto options = std::make_shared<PlanOptions>();
  const CLI::Validator rank_count = number_between(1, 1 << 20, "a number from 1 to 1048576");
  CLI::App& command = *app.add_subcommand("plan", "Estimate memory, traffic and time by layout");
  add_config_options(command, options->config, options->overrides);
  command.add_option("--ranks", options->ranks, "The size of the job")
      ->required()
      ->check(rank_count);
  command
      .add_option("--ranks-per-host", options->ranks_per_host, "Default: one for each GPU, or all")
      ->check(rank_count);
  command.add_option("--gpu", options->gpu, "a100, h100 or h200; default: this host's device");
  command.add_option("--link", options->link,
                     "Between hosts, for each rank: ib-400, ethernet-25, ...");
  command
      .add_option("--rates", options->rates,
                  "The JSON of bench step or bench all-to-all; may be repeated")
      ->allow_extra_args(false);
  add_json_flag(command, options->json);
  command.callback([&job, options] { plan(job, *options); });
}

void add_sweep(CLI::App& app, Job& job, int& status) {
  const auto options = std::make_shared<SweepOptions>();
  CLI::App& command =
      *app.add_subcommand("sweep", "Train a grid or list of settings, or resume it");
  command.add_option("SWEEP", options->file, "A YAML file")->transform(as_path)->required();
  command.add_option("OVERRIDES", options->overrides,
                     "key=value for every point; output is the sweep's folder");
  add_json_flag(command, options->json);
  command.callback([&job, &status, options] { status = sweep(job, *options) ? 0 : 1; });
}

void add_fit(CLI::App& app, Job& job) {
  const auto options = std::make_shared<FitOptions>();
  CLI::App& command = *app.add_subcommand("fit", "Fit a scaling law to the losses of many runs");
  command
      .add_option("SWEEP_OR_CSV", options->inputs,
                  "Sweep folders, or CSV files with parameters, tokens and val_loss")
      ->transform(as_path)
      ->required();
  command
      .add_option("--flops", options->flops, "Find the best size and token count for this budget")
      ->check(number_between(1, 1e100, "a number from 1 to 1e100"));
  add_json_flag(command, options->json);
  command.callback([&job, options] { fit(job, *options); });
}

void add_report(CLI::App& app, Job& job) {
  const auto options = std::make_shared<ReportOptions>();
  CLI::App& command = *app.add_subcommand("report", "Compare runs on one HTML page");
  command.add_option("RUN", options->runs, "Run folders or sweep folders")
      ->transform(as_path)
      ->required();
  command.add_option("--output", options->output, "The HTML file")->transform(as_path)->required();
  command.add_option("--charts", options->charts, "A folder for each chart as an SVG file as well")
      ->transform(as_path);
  add_json_flag(command, options->json);
  command.callback([&job, options] { report(job, *options); });
}

int run_command_line(Job& job, bool is_leader, int argc, char** argv) {
  CLI::App app("Trains Mixture-of-Experts language models, alone or under mpirun.", "conclave");
  app.set_version_flag("--version",
                       [] { return "conclave " CONCLAVE_VERSION "\n" + describe_build(); });
  app.require_subcommand(1);
  add_train(app, job);
  add_verify(app, job);
  add_eval(app, job);
  add_generate(app, job);
  add_chat(app, job);
  int status = 0;
  add_export(app, job);
  add_inspect(app, job, status);
  add_prepare(app, job);
  add_tokenizer(app, job);
  add_doctor(app, job, status);
  CLI::App& bench =
      *app.add_subcommand("bench", "Time the trainer, or a part of it")->require_subcommand(1);
  add_bench_step(bench, job);
  add_bench_moe(bench, job);
  add_bench_matmul(bench, job);
  add_bench_all_to_all(bench, job);
  add_plan(app, job);
  add_sweep(app, job, status);
  add_fit(app, job);
  add_report(app, job);
  app.add_subcommand("trial")
      ->group("")
      ->add_option_function<std::string>("REQUEST", trial)
      ->required();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (is_leader) app.exit(error);
    return error.get_exit_code() == 0 ? 0 : 2;
  }
  return status;
}

}  // namespace
}  // namespace conclave

int main(int argc, char** argv) {
  return conclave::run_job(CONCLAVE_VERSION, [&](conclave::Job& job, bool is_leader) {
    return conclave::run_command_line(job, is_leader, argc, argv);
  });
}
