#include "launch/run/resume_checks.h"

#include "launch/hub/hub_data.h"
#include "launch/run/adapter_base.h"

namespace conclave {
namespace {

const Change* other_data_in(const std::vector<Change>& changes) {
  const auto found = std::ranges::find(changes, "data.train", &Change::key);
  return found == changes.end() ? nullptr : &*found;
}

std::string run_of(const Checkpoint& checkpoint) {
  return checkpoint.folder().parent_path().parent_path().string();
}

double held_out_share(const DataConfig& data) {
  return data.validation.empty() ? data.validation_fraction : 0;
}

// Collective. Once `before` is gone, a folder of the same name is taken for it.
bool has_moved(const Job& job, const Path& before, const Path& now) {
  std::error_code ignored;
  const bool seems_to =
      before.is_absolute() && !std::filesystem::exists(before, ignored) &&
      (before / "").parent_path().filename() == (now / "").parent_path().filename();
  return !on_any_rank(*job.world(), !seems_to);
}

// Collective.
bool is_same_place(const Job& job, const Path& before, const Path& now) {
  std::error_code ignored;
  const bool is_same = now == before || std::filesystem::equivalent(now, before, ignored);
  return !on_any_rank(*job.world(), !is_same);
}

// Collective.
bool is_same_start(const Job& job, const StoredModel& resumed, const std::string& init_from) {
  const Path before = resumed.config.train.init_from;
  if (before.empty()) return false;
  if (resumed.base.digest.empty()) return has_moved(job, before, init_from);
  const StoredModel given = open_without_base(job, init_from, HubFiles::everything);
  return record_of(job, given).digest == resumed.base.digest;
}

}  // namespace

void make_absolute(std::string& path) {
  if (!path.empty() && !path.starts_with('~') && !is_hub_data(path))
    path = std::filesystem::absolute(path).string();
}

StoredModel model_of_checkpoint(const Job& job, const std::shared_ptr<const Checkpoint>& checkpoint,
                                const std::string& init_from) {
  StoredModel resumed = stored_model(checkpoint, Origin::same_run);
  const std::string& before = resumed.config.train.init_from;
  std::string named = init_from;
  if (!is_on_hub(named)) make_absolute(named);
  const bool is_elsewhere = !named.empty() && !is_same_place(job, before, named);
  if (is_elsewhere && !is_same_start(job, resumed, init_from)) {
    throw AgreedError(concat(
        "train.init_from is ", init_from, ", but the run in ", run_of(*checkpoint), " began with ",
        before.empty() ? "random weights" : "another model, " + before,
        ". Give the new run its own output, or leave train.init_from out to go on with that one"));
  }
  if (is_elsewhere && !resumed.config.lora.is_on() && !resumed.base.location.empty())
    resumed.base.location =
        record_of(job, open_without_base(job, init_from, HubFiles::everything)).location;
  return with_base(job, resumed, is_elsewhere ? init_from : "", "train.init_from");
}

void refuse_other_branch(const Job& job, const std::string& output, const std::string& given,
                         const std::string& own) {
  if (!own.empty() && (is_same_place(job, own, given) || has_moved(job, own, given))) return;
  throw AgreedError(concat("output: ", output, " holds a run that ",
                           own.empty() ? "is not a branch" : "branched from " + own,
                           ". Give the branch a folder of its own, or leave out train.branch_from "
                           "to resume"));
}

std::string why_reread(const Checkpoint& checkpoint, DataConfig now) {
  const DataConfig before = config_of(checkpoint).data;
  std::ranges::for_each(now.train, make_absolute);
  if (now.train != before.train) return "";
  if (held_out_share(now) != held_out_share(before)) return "only the share that is held out has";
  if (!read_by_older_rules(checkpoint)) return "";
  return "this release reads them differently from the one that began the run; see "
         "docs/changelog.md";
}

void refuse_longer_data(const Checkpoint& checkpoint, int64_t longest) {
  const std::string run = run_of(checkpoint);
  throw AgreedError(concat(run, " holds a run on other data, with a context of ",
                           plural(config_of(checkpoint).model.context_length, "token"),
                           ", but these conversations need ", with_commas(longest),
                           ". For a new run, set output to another folder. To start that ",
                           "from this run's weights, also set train.init_from=", run));
}

void refuse_other_data(const std::string& output, const std::vector<Change>& changes) {
  const Change* change = other_data_in(changes);
  if (!change || change->is_reread) return;
  throw AgreedError(concat(output, " holds a run on other data: ", change->text(),
                           ". For a new run, set output to another folder. To go on training that "
                           "run on this data, set output=",
                           output));
}

void refuse_unread_data(const Config& config, const std::vector<Change>& changes) {
  const Change* change = other_data_in(changes);
  if (!change) return;
  const char* length = config.train.epochs > 0   ? "train.epochs"
                       : config.train.tokens > 0 ? "train.tokens"
                                                 : "train.steps";
  throw AgreedError(concat(change->text(), ", but the run in ", config.output,
                           " has reached its length, and would read none of it. Raise ", length,
                           ", or set output to another folder"));
}

}  // namespace conclave
