#include "launch/commands/commands.h"
#include "launch/job/installation.h"
#include "launch/job/job.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

constexpr int64_t largest_shipped_file = 1 << 20;

}  // namespace

void init(Job& job, const std::string& kind, const std::string& output) {
  job.run_on_all_ranks([&] {
    if (!job.is_leader()) return;
    const char* extension = kind == "slurm" ? ".sbatch" : kind == "trl-reward" ? ".py" : ".yaml";
    const Path shipped = shipped_configs() / (kind + extension);
    const std::string text = read_file(shipped, largest_shipped_file);
    if (output.empty()) return job.print(text);
    const AtomicOutput draft(output, "--output");
    write_file(draft.path(), text);
    draft.publish();
    log::info(concat("wrote ", output, "; its first lines say how to use it"));
  });
}

void print_completion_script(Job& job, const std::string& shell) {
  const char* file = shell == "bash" ? "share/bash-completion/completions/conclave"
                                     : "share/zsh/site-functions/_conclave";
  job.print(read_file(installation() / file, largest_shipped_file));
}

}  // namespace conclave
