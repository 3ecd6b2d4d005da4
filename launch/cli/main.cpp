#include "core/elements/elements.h"
#include "launch/cli/completion.h"
#include "launch/cli/hints.h"
#include "launch/cli/options.h"

namespace conclave {
namespace {

// Each function below adds a subcommand, whose callback owns its options.

void add_init(CLI::App& app, Job& job) {
  const auto options = std::make_shared<std::pair<std::string, std::string>>();
  CLI::App& command =
      add_command(app, "init", "Write a commented configuration, or a script to go with one",
                  "conclave init finetune --output my-run.yaml");
  command.add_option("KIND", options->first)
      ->required()
      ->transform(
          CLI::IsMember({"pretrain", "finetune", "dpo", "grpo", "distill", "slurm", "trl-reward"},
                        CLI::ignore_case));
  command.add_option("--output", options->second, "A new file; default: the standard output")
      ->transform(as_path);
  command.callback([&job, options] { init(job, options->first, options->second); });
}

void add_train(CLI::App& app, Job& job) {
  const auto options = std::make_shared<TrainOptions>();
  CLI::App& command =
      add_command(app, "train", "Train a model, or resume its run",
                  "mpirun -n 2 conclave train quickstart data.train=texts output=runs/first");
  add_train_options(command, *options);
  command.callback([&job, options] { train(job, *options); });
}

void add_launch(CLI::App& app, Job& job, int& status) {
  const auto options = std::make_shared<std::pair<LaunchOptions, TrainOptions>>();
  LaunchOptions& own = options->first;
  CLI::App& command =
      add_command(app, "launch", "Train through mpirun, and restart a job that fails",
                  "conclave launch --ranks 2 quickstart data.train=texts output=runs/first");
  add_train_options(command, options->second);
  std::vector<CLI::Option*> of_train = command.get_options();
  command.add_option("--hostfile", own.hostfile, "Default: Slurm's allocation, or else this host")
      ->transform(as_path);
  command.add_option("--ranks", own.ranks, "Default: one for each slot of those hosts, or else 1")
      ->check(number_between(1, 999'999, "a number from 1 to 999999"));
  command.add_option("--restarts", own.restarts, "How often to restart from the checkpoint")
      ->capture_default_str()
      ->check(number_between(0, 999'999, "a number from 0 to 999999"));
  command.add_flag("--requeue", own.requeue, "After SIGUSR1, put the Slurm job back in the queue");
  command.callback([&job, &status, options, of_train] {
    std::vector<std::string>& arguments = options->first.train_arguments;
    for (const CLI::Option* option : of_train) {
      for (const std::string& value : option->results())
        arguments.push_back(option->get_positional() ? value : option->get_name() + "=" + value);
    }
    status = launch(job, options->first);
  });
}

void add_verify(CLI::App& app, Job& job) {
  const auto options = std::make_shared<VerifyOptions>();
  CLI::App& command =
      add_command(app, "verify", "Compare a few steps in this layout with one rank's",
                  "mpirun -n 4 conclave verify quickstart data.train=texts --steps 2");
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

void add_scoring_options(CLI::App& command, ScoringOptions& options) {
  command.option_defaults()->always_capture_default();
  CLI::Option* file =
      command.add_option("--answers", options.file, "A file of questions to answer, and score")
          ->transform(as_path);
  command
      .add_option_function<std::vector<std::string>>(
          "--reward", [&options](const auto& names) { options.rewards = names; },
          "exact (the default), number, pattern:REGEX or command:PROGRAM; several are summed")
      ->allow_extra_args(false)
      ->needs(file);
  command.add_option("--reward-timeout", options.timeout, "Seconds for a program's answer")
      ->check(number_between(0.01, 1e6, "a number from 0.01 to 1000000"))
      ->needs(file);
  command.add_option("--against", options.against, "A second MODEL, to score on the same rows")
      ->transform(as_path)
      ->needs(file);
  add_batch_options(command, options.batching, file);
  add_sampling_options(command, options.max_tokens, options.sampling);
  for (const char* name : {"--max-tokens", "--temperature", "--top-k", "--top-p", "--seed"})
    command.get_option(name)->needs(file);
  command.get_option("--temperature")
      ->description("Default: 0, or 1 with several samples")
      ->default_str("");
}

void add_eval(CLI::App& app, Job& job) {
  const auto options = std::make_shared<EvalOptions>();
  CLI::App& command = add_command(app, "eval", "Measure a model's loss, or its score on a task",
                                  "conclave eval runs/first --data held-out.txt");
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
  command.add_flag("--truncate,!--no-truncate", options->truncate,
                   "As data.truncate; default: the run's");
  add_row_options(command, options->reading);
  command
      .add_option("--context-length", options->model.context_length,
                  "Tokens in a sequence; default: the model's")
      ->check(at_least(1));
  add_choice<TokenType>(command, "--token-type", options->token_type, {"auto", "uint16", "uint32"},
                        "Of token files with no header; default: the run's");
  add_scoring_options(command, options->answers);
  command.callback([&job, &command, options] {
    if (options->answers.batching.samples > 1 && command.count("--temperature") == 0)
      options->answers.sampling.temperature = 1;
    eval(job, *options);
  });
}

void add_generate(CLI::App& app, Job& job) {
  const auto options = std::make_shared<GenerateOptions>();
  CLI::App& command =
      add_command(app, "generate", "Continue a prompt, or each row of a file",
                  "conclave generate runs/first --prompt \"Once upon a time\" --max-tokens 50");
  command.option_defaults()->always_capture_default();
  add_model_options(command, options->model);
  CLI::Option* prompt = command.add_option("--prompt", options->prompt, "The text to continue");
  CLI::Option* file =
      command.add_option("--prompts", options->prompts, "A file of rows; it writes JSON Lines")
          ->transform(as_path)
          ->excludes(prompt);
  add_batch_options(command, options->batching, file);
  add_row_options(command, options->reading);
  for (const char* name : {"--columns", "--skip-bad-rows"}) command.get_option(name)->needs(file);
  add_sampling_options(command, options->max_tokens, options->sampling);
  command.add_flag("--logits", options->logits, "Add each step's logits to the JSON")
      ->needs("--json")
      ->excludes(file);
  command.callback([&job, options, prompt] {
    if (prompt->count() == 0 && !options->prompts)
      throw CLI::RequiredError("--prompt or --prompts");
    generate(job, *options);
  });
}

void add_chat(CLI::App& app, Job& job) {
  const auto options = std::make_shared<ChatOptions>();
  CLI::App& command =
      add_command(app, "chat", "Talk to a model: a turn for each line of input",
                  "conclave chat runs/finetune --system \"Answer in one sentence.\"");
  command.option_defaults()->always_capture_default();
  add_model_options(command, options->model);
  command.add_option("--system", options->system, "The system message; default: the template's");
  add_sampling_options(command, options->max_tokens, options->sampling);
  command.callback([&job, options] { chat(job, *options); });
}

void add_export(CLI::App& app, Job& job) {
  const auto options = std::make_shared<ExportOptions>();
  CLI::App& command = add_command(
      app, "export", "Write a model or an adapter, for transformers, llama.cpp or a server",
      "conclave export runs/first --format gguf --dtype bf16 --output first.gguf");
  command.option_defaults()->always_capture_default();
  command.add_option("MODEL", options->model, model_help)->transform(as_path)->required();
  command.add_option("--format", options->format)
      ->required()
      ->transform(CLI::IsMember({"hf", "gguf", "peft"}, CLI::ignore_case));
  const std::vector<std::string> types{"auto", "fp32", "bf16", "fp16", "q8_0", "q4_k_m", "mxfp4"};
  command
      .add_option("--dtype", options->type,
                  "auto is the type of the published model that it began as, or else fp32. The "
                  "last three are for gguf")
      ->transform(CLI::IsMember(types, CLI::ignore_case));
  const std::vector<std::string> readers{"transformers", "transformers4", "vllm", "sglang"};
  command
      .add_option_function<std::string>(
          "--reader",
          [options, readers](const std::string& name) {
            options->reader =
                static_cast<AdapterReader>(std::ranges::find(readers, name) - readers.begin());
          },
          "What will load the adapter. The last three take an A and a B for each expert")
      ->transform(CLI::IsMember(readers, CLI::ignore_case));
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
  command.add_flag("--trained-only", options->trained_only,
                   "Leave out the base's vision tower, and its layers for multi-token prediction");
  command.add_flag("--adapter", options->adapter,
                   "With gguf: only a LoRA run's adapters, for llama.cpp's --lora");
  command.add_flag_callback(
      "--no-check", [options] { options->checks = false; },
      "Skip reading the export back and comparing it with the run");
  add_json_flag(command, options->json);
  command.callback([&job, options] { export_model(job, *options); });
}

void add_inspect(CLI::App& app, Job& job, int& status) {
  const auto options = std::make_shared<InspectRowsOptions>();
  CLI::App& command = add_command(
      app, "inspect", "Describe and check a run, checkpoint or export, or show a data file's rows",
      "conclave inspect chats.jsonl --model runs/finetune --rows 2");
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
  add_row_options(command, options->reading);
  for (const char* name : {"--columns", "--skip-bad-rows"}) command.get_option(name)->needs(model);
  add_json_flag(command, options->json);
  command.callback([&job, &status, options, model] {
    if (model->count() > 0) return inspect_rows(job, *options);
    status = inspect(job, options->file, options->json) ? 0 : 2;
  });
}

void add_prepare(CLI::App& app, Job& job) {
  const auto options = std::make_shared<PrepareOptions>();
  CLI::App& command =
      add_command(app, "prepare", "Turn documents into token shards",
                  "conclave prepare 'corpus/*.jsonl.zst' --tokenizer gpt2 --output tokens");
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
      add_command(app, "tokenizer", "Train or use a tokenizer",
                  "conclave tokenizer train texts --vocab-size 4096 --output tokenizer");
  group.require_subcommand(1);
  CLI::App& train =
      add_command(group, "train", "Learn a byte-level BPE vocabulary",
                  "conclave tokenizer train texts --vocab-size 4096 --output tokenizer");
  train.add_option("--vocab-size", options->vocab_size, "With the 256 bytes and end-of-text")
      ->required()
      ->check(number_between(257, 1 << 24, "a number from 257 to 16777216"));
  add_corpus_options(train, options->corpus);
  train.callback([&job, options] { train_tokenizer(job, options->corpus, options->vocab_size); });

  CLI::App& encode = add_command(group, "encode", "Print a file's ids",
                                 "conclave tokenizer encode gpt2 letter.txt");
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
  CLI::App& command = add_command(app, "doctor", "Check the kernels and collectives here",
                                  "mpirun -n 2 conclave doctor");
  add_link_options(command, *options);
  command.callback([&job, &status, options] { status = doctor(job, *options) ? 0 : 1; });
}

void add_bench_step(CLI::App& bench, Job& job) {
  const auto options = std::make_shared<BenchStepOptions>();
  CLI::App& command = add_command(bench, "step", "Training steps on random tokens, by phase",
                                  "conclave bench step bench-coarse moe.top_k=4 --steps 5");
  command.option_defaults()->always_capture_default();
  add_config_options(command, options->config, options->overrides);
  command.add_option("--steps", options->steps, "How many to time")->check(at_least(1));
  add_json_flag(command, options->json);
  command.callback([&job, options] { bench_step(job, *options); });
}

void add_bench_matmul(CLI::App& bench, Job& job) {
  const auto options = std::make_shared<ModelOptions>();
  CLI::App& command = add_command(bench, "matmul", "The ceiling: one large matrix product",
                                  "conclave bench matmul --device cpu");
  command.add_option("--device", options->device)->type_name("{auto,cpu,cuda}");
  add_json_flag(command, options->json);
  command.callback([&job, options] { bench_matmul(job, options->device, options->json); });
}

void add_bench_moe(CLI::App& bench, Job& job) {
  const auto options = std::make_shared<BenchMoeOptions>();
  CLI::App& command = add_command(bench, "moe", "One SwiGLU MoE layer, forward and backward",
                                  "conclave bench moe --shape 4096,512,256,32,4");
  command
      .add_option("--shape", options->shapes,
                  "TOKENS,WIDTH,EXPERT_WIDTH,EXPERTS,K; may be repeated")
      ->delimiter(',')
      ->check(at_least(1));
  command.add_option("--device", options->device)->type_name("{auto,cpu,cuda}");
  command.add_option("--precision", options->precision)->type_name("{auto,fp32,bf16}");
  command.add_option("--gpu-kernels", options->gpu_kernels)->type_name("{auto,cutlass,library}");
  add_json_flag(command, options->json);
  command.callback([&job, options] { bench_moe(job, *options); });
}

void add_bench_all_to_all(CLI::App& bench, Job& job) {
  const auto options = std::make_shared<std::pair<LinkOptions, int64_t>>(LinkOptions{}, 1 << 24);
  CLI::App& command = add_command(bench, "all-to-all", "The link's latency and bandwidth",
                                  "mpirun -n 2 conclave bench all-to-all --bytes 1048576");
  command.option_defaults()->always_capture_default();
  add_link_options(command, options->first);
  command.add_option("--bytes", options->second, "Each rank's buffer in the largest exchange")
      ->check(number_between(1024, 1 << 30, "a number from 1024 to 1073741824"));
  command.callback([&job, options] { bench_all_to_all(job, options->first, options->second); });
}

void add_plan(CLI::App& app, Job& job) {
  const auto options = std::make_shared<PlanOptions>();
  const CLI::Validator rank_count = number_between(1, 1 << 20, "a number from 1 to 1048576");
  CLI::App& command =
      add_command(app, "plan", "Estimate memory, traffic and time by layout",
                  "conclave plan qwen3-multinode --ranks 32 --gpu h100 --link ib-400");
  add_config_options(command, options->config, options->overrides, [](const std::string& text) {
    std::error_code ignored;  // a folder is a model
    return std::filesystem::is_directory(text, ignored) ? as_path(text) : as_config(text);
  });
  command.add_option("--ranks", options->machine.ranks, "The size of the job")
      ->required()
      ->check(rank_count);
  command
      .add_option("--ranks-per-host", options->machine.ranks_per_host,
                  "Default: one for each GPU, or all")
      ->check(rank_count);
  command.add_option("--gpu", options->machine.gpu,
                     "rtx4090, l40s, a100, h100, b200, ...; default: this host's device");
  command
      .add_option("--gpu-memory", options->machine.gpu_gibibytes, "In GiB; default: the GPU's own")
      ->check(number_between(1, 1 << 20, "a number from 1 to 1048576"));
  command.add_option("--link", options->machine.link,
                     "Between hosts, for each rank: ib-400, ethernet-25, ...");
  command
      .add_option("--rates", options->machine.rates,
                  "The JSON of bench step or bench all-to-all; may be repeated")
      ->allow_extra_args(false);
  command.add_option("--loads", options->loads, "A run whose experts' loads to plan for");
  add_json_flag(command, options->json);
  command.callback([&job, options] { plan(job, *options); });
}

void add_sweep(CLI::App& app, Job& job, int& status) {
  const auto options = std::make_shared<SweepOptions>();
  CLI::App& command = add_command(app, "sweep", "Train a grid or list of settings, or resume it",
                                  "conclave sweep sweeps/balance data.train=input.txt");
  command.add_option("SWEEP", options->file, "A YAML file, or the name of a shipped one")
      ->transform(as_config)
      ->required();
  command.add_option("OVERRIDES", options->overrides,
                     "key=value for every point; output is the sweep's folder");
  add_json_flag(command, options->json);
  command.callback([&job, &status, options] { status = sweep(job, *options) ? 0 : 1; });
}

void add_fit(CLI::App& app, Job& job) {
  const auto options = std::make_shared<FitOptions>();
  CLI::App& command = add_command(app, "fit", "Fit a scaling law to the losses of many runs",
                                  "conclave fit runs/scaling --flops 1e20");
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
  CLI::App& command = add_command(app, "report", "Compare runs on one HTML page",
                                  "conclave report runs/first runs/second --output report.html");
  command.add_option("RUN", options->runs, "Run folders or sweep folders")
      ->transform(as_path)
      ->required();
  command.add_option("--output", options->output, "The HTML file")->transform(as_path)->required();
  command.add_option("--charts", options->charts, "A folder for each chart as an SVG file as well")
      ->transform(as_path);
  add_json_flag(command, options->json);
  command.callback([&job, options] { report(job, *options); });
}

void add_completion(CLI::App& app, Job& job) {
  add_command(app, "completion", "Print the script that completes commands in a shell",
              "source <(conclave completion bash)")
      .add_option_function<std::string>(
          "SHELL", [&job](const std::string& shell) { print_completion_script(job, shell); })
      ->required()
      ->transform(CLI::IsMember({"bash", "zsh"}, CLI::ignore_case));
  const auto words = std::make_shared<std::vector<std::string>>();
  CLI::App& hidden = *app.add_subcommand("complete")->group("");
  hidden.add_option("WORDS", *words);
  hidden.callback([&app, words] { std::cout << complete(app, *words); });
}

int run_command_line(Job& job, bool is_leader, int argc, char** argv) {
  CLI::App app("Trains Mixture-of-Experts language models, alone or under mpirun.", "conclave");
  app.set_version_flag("--version",
                       [] { return "conclave " CONCLAVE_VERSION "\n" + describe_build(); });
  app.require_subcommand(1);
  app.footer("Example:\nconclave launch --ranks 2 quickstart data.train=texts output=runs/first");
  // This runs before a command does, and not for --help or --version.
  app.parse_complete_callback([&job] { check_launch(job); });
  int status = 0;
  add_init(app, job);
  add_train(app, job);
  add_launch(app, job, status);
  add_verify(app, job);
  add_eval(app, job);
  add_generate(app, job);
  add_chat(app, job);
  add_export(app, job);
  add_inspect(app, job, status);
  add_prepare(app, job);
  add_tokenizer(app, job);
  add_doctor(app, job, status);
  CLI::App& bench = add_command(app, "bench", "Time the trainer, or a part of it",
                                "conclave bench step bench-coarse");
  bench.require_subcommand(1);
  add_bench_step(bench, job);
  add_bench_moe(bench, job);
  add_bench_matmul(bench, job);
  add_bench_all_to_all(bench, job);
  add_plan(app, job);
  add_sweep(app, job, status);
  add_fit(app, job);
  add_report(app, job);
  add_completion(app, job);
  app.add_subcommand("trial")
      ->group("")
      ->add_option_function<std::string>("REQUEST", trial)
      ->required();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    const std::string unknown = describe_unknown_command(app, {argv + 1, argv + argc});
    if (is_leader) unknown.empty() ? void(app.exit(error)) : log::error(unknown);
    return error.get_exit_code() == 0 && unknown.empty() ? 0 : 2;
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
