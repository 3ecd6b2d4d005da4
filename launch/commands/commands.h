#pragma once

// The commands and their options. This header keeps LibTorch out of the command-line parser.

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/data/tokens/shards.h"
#include "core/formats/peft/adapter_reader.h"
#include "core/kernels/ops/sampling_options.h"
#include "launch/job/run_job.h"
#include "launch/job/stop_request.h"
#include "launch/plan/machine_options.h"
#include "launch/run/model_options.h"

namespace conclave {

// `kind` names a shipped file. With no `output`, it prints the file.
void init(Job& job, const std::string& kind, const std::string& output);

// `shell` is bash or zsh.
void print_completion_script(Job& job, const std::string& shell);

struct LaunchOptions {
  std::string hostfile;
  std::optional<int64_t> ranks;
  int64_t restarts = 3;
  bool requeue = false;
  std::vector<std::string> train_arguments;
};

// Runs `train` through mpirun, and returns its exit status.
int launch(Job& job, const LaunchOptions& options);

struct TrainOptions {
  std::string config;
  std::vector<std::string> overrides;
  StopOptions stop;
  std::string trace;
  bool json = false;
};

void train(Job& job, const TrainOptions& options);

struct VerifyOptions {
  std::string config;
  std::vector<std::string> overrides;
  int64_t steps = 3;
  std::optional<int64_t> layers;
  std::string distort;
  bool json = false;
};

void verify(Job& job, const VerifyOptions& options);

// How to read files of rows. What is not given is as the model was trained.
struct RowOptions {
  std::optional<ColumnNames> columns;
  std::optional<bool> skip_bad_rows;

  void apply_to(DataConfig& data) const {
    data.columns = columns.value_or(data.columns);
    data.skip_bad_rows = skip_bad_rows.value_or(data.skip_bad_rows);
  }
};

// How to answer the rows of a file.
struct BatchOptions {
  int64_t samples = 1;
  int64_t batch = TrainConfig().generation_batch;
};

struct ScoringOptions {
  std::optional<std::string> file;
  std::vector<std::string> rewards = default_rewards();
  double timeout = AnswersConfig().timeout_seconds;
  std::optional<std::string> against;
  int64_t max_tokens = AnswersConfig().max_tokens;
  SamplingOptions sampling{.temperature = 0};
  BatchOptions batching;
};

struct EvalOptions {
  ModelOptions model;
  std::vector<std::string> data;
  std::vector<std::string> names;  // of the entries of `data`
  std::optional<std::string> choices;
  ScoringOptions answers;
  std::optional<bool> packing;          // default: the run's data.packing
  std::optional<TokenType> token_type;  // default: the run's data.token_type
  std::optional<bool> truncate;         // default: the run's data.truncate
  RowOptions reading;
};

void eval(Job& job, const EvalOptions& options);

struct GenerateOptions {
  ModelOptions model;
  std::string prompt;
  std::optional<std::string> prompts;  // a file, in place of `prompt`
  BatchOptions batching;
  RowOptions reading;
  int64_t max_tokens = 200;
  bool logits = false;
  SamplingOptions sampling{.temperature = 0.8};
};

void generate(Job& job, const GenerateOptions& options);

struct ChatOptions {
  ModelOptions model;
  std::optional<std::string> system;
  int64_t max_tokens = 1024;  // in each answer
  SamplingOptions sampling{.temperature = 0.8};
};

void chat(Job& job, const ChatOptions& options);

struct ExportOptions {
  std::string base;
  std::string family;  // empty: as the model says
  std::string model;
  std::string format;
  std::string type = "auto";
  std::optional<AdapterReader> reader;
  std::string output;
  int64_t shard_bytes = 5'000'000'000;
  bool trained_only = false;
  bool adapter = false;  // for gguf
  bool checks = true;
  bool json = false;
};

void export_model(Job& job, const ExportOptions& options);

// Returns whether `path` holds a complete model.
bool inspect(Job& job, const std::string& path, bool json);

struct InspectRowsOptions {
  std::string file;
  std::string model;
  int64_t rows = 3;                 // how many to show
  std::optional<std::string> date;  // default: today
  RowOptions reading;
  bool json = false;
};

void inspect_rows(Job& job, const InspectRowsOptions& options);

// For commands that read documents and write a folder.
struct CorpusOptions {
  std::vector<std::string> inputs;
  std::string output;
  DocumentOptions documents;
  bool json = false;
};

struct PrepareOptions {
  CorpusOptions corpus;
  std::string tokenizer;
  ShardOptions shards{.validation_fraction = 0.01};
};

void prepare(Job& job, const PrepareOptions& options);
void train_tokenizer(Job& job, const CorpusOptions& options, int64_t vocab_size);
void encode_file(Job& job, const std::string& tokenizer, const std::string& file, bool json);

struct LinkOptions {
  std::string device = "auto";
  std::string backend = "auto";
  bool json = false;
};

// Returns whether every check passed.
bool doctor(Job& job, const LinkOptions& options);

// The child process of a trial of the GPU's kernels. It is not for users, and `request` is JSON.
void trial(const std::string& request);

struct BenchMoeOptions {
  std::vector<std::array<int64_t, 5>> shapes;
  std::string device = "auto";
  std::string precision = "auto";
  std::string gpu_kernels = "auto";
  bool json = false;
};

void bench_moe(Job& job, const BenchMoeOptions& options);

struct BenchStepOptions {
  std::string config;
  std::vector<std::string> overrides;
  int64_t steps = 10;
  bool json = false;
};

void bench_step(Job& job, const BenchStepOptions& options);
void bench_matmul(Job& job, const std::string& device, bool json);
void bench_all_to_all(Job& job, const LinkOptions& options, int64_t most_bytes);

struct PlanOptions {
  std::string config;
  std::vector<std::string> overrides;
  MachineOptions machine;
  std::string loads;  // a run folder; empty: even ones
  bool json = false;
};

void plan(Job& job, const PlanOptions& options);

struct SweepOptions {
  std::string file;
  std::vector<std::string> overrides;
  bool json = false;
};

// Returns false if any point failed.
bool sweep(Job& job, const SweepOptions& options);

struct FitOptions {
  std::vector<std::string> inputs;
  std::optional<double> flops;
  bool json = false;
};

void fit(Job& job, const FitOptions& options);

struct ReportOptions {
  std::vector<std::string> runs;
  std::string output;
  std::string charts;
  bool json = false;
};

void report(Job& job, const ReportOptions& options);

// Describes this build: a line for its devices, and a line for each library's version.
std::string describe_build();

}  // namespace conclave
