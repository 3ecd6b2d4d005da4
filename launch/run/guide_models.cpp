#include "launch/run/guide_models.h"

#include "core/util/random.h"
#include "launch/config/print.h"
#include "launch/run/adapter_base.h"
#include "launch/run/teacher.h"
#include "parallel/estimate/footprint.h"

namespace conclave {
namespace {

constexpr int table_version = 1;
constexpr size_t table_tokens_at_once = 1 << 20;

Path table_file(const Config& config) { return Path(config.output) / "reference.json"; }

// Appends the documents of `source` whose keys are new to the table, and reserves their places.
void take_new(const Documents& source, ReferenceTable& table, Documents& wanted) {
  const std::vector<uint64_t> keys = document_keys(source);
  for (int64_t i = 0, first = 0; i < std::ssize(keys); first += source.lengths[i++]) {
    if (!table.try_emplace(keys[i]).second) continue;
    const int64_t length = wanted.lengths.emplace_back(source.lengths[i]);
    std::copy_n(source.inputs.begin() + first, length, std::back_inserter(wanted.inputs));
    std::copy_n(source.targets.begin() + first, length, std::back_inserter(wanted.targets));
  }
}

}  // namespace

GuideModels::GuideModels(const Job& job, const RunSetup& setup) : job_(job), setup_(setup) {
  if (setup.config.keeps_reference_model()) of_reference_ = first_weights();
}

bool GuideModels::has_table() const {
  return setup_.config.trains_by(ObjectiveChoice::dpo) && !setup_.config.lora.is_on();
}

std::shared_ptr<const TensorSource> GuideModels::first_weights() const {
  const Config& config = setup_.config;
  if (!setup_.start.checkpoint) return setup_.start.weights(config);
  if (setup_.base.location.empty()) return Start{Start::fresh}.weights(config);
  return open_base(job_, setup_.base, "this run's reference is the model that it began as, ")
      .weights(config);
}

// The teacher has experts of its own, and so groups of its own.
Guides GuideModels::load(const Runtime& runtime, const JobShape& shape,
                         const std::vector<int>& hosts) {
  const Config& config = setup_.config;
  Guides guides{.table = has_table() ? &table_ : nullptr};
  if (of_reference_) {
    guides.reference = &models_.emplace_back(config, runtime, ShardedModel::Use::inference);
    guides.reference->parameters().load(*of_reference_);
  }
  if (!setup_.teacher) return guides;
  const Config own = config_of_teacher(config, setup_.teacher->config);
  if (own.model.num_layers < shape.stages) {
    throw AgreedError(concat("distill.teacher has too few layers for ",
                             plural(shape.stages, "stage"), "; set parallel.pipeline"));
  }
  const Mesh& mesh = meshes_.emplace_back(runtime.mesh.world, teacher_expert_group(own, shape),
                                          hosts, shape.stages, shape.context);
  GpuOptions gpu = runtime.gpu;
  gpu.uses_cutlass = {};  // its trial was on the student's shapes
  guides.teacher =
      &models_.emplace_back(own, Runtime(own, runtime.device, mesh, runtime.compute_type, gpu),
                            ShardedModel::Use::inference);
  guides.teacher->parameters().load(*setup_.teacher->weights(own));
  return guides;
}

bool GuideModels::fill_table(Trainer& trainer, int64_t last_step,
                             const std::function<bool()>& goes_on) {
  if (!has_table()) return false;
  read_table();

  bool has_loaded = false;
  Documents wanted;
  ProgressLines progress("computing the reference");
  double done = 0;
  const auto compute = [&](double done_after) {
    if (wanted.lengths.empty()) return true;
    if (!std::exchange(has_loaded, true)) {
      trainer.start_from(*first_weights());
      trainer.gather_weights();
    }
    const std::vector<uint64_t> keys = document_keys(wanted);
    const std::vector<double> sums =
        log_likelihoods(trainer.model(), std::exchange(wanted, {}), [&](double part) {
          progress.note(std::lerp(done, done_after, part));
          return goes_on();
        });
    if (sums.empty()) return false;
    for (size_t i = 0; i < keys.size(); ++i) table_[keys[i]] = sums[i];
    if (setup_.folder) write_table();
    done = done_after;
    return true;
  };
  for (const ValidationSet& set : setup_.validation.sets)
    take_new(set.sequences.read_documents(0, set.sequences.per_epoch()), table_, wanted);
  const Progress start = setup_.start.progress();
  const int64_t count = (last_step - start.step) * setup_.config.train.batch_size;
  for (int64_t i = 0; i < count; ++i) {
    take_new(setup_.training.read_documents(start.sequences + i, 1), table_, wanted);
    if (wanted.inputs.size() >= table_tokens_at_once &&
        !compute(static_cast<double>(i) / static_cast<double>(count)))
      return true;
  }
  compute(1);
  return has_loaded;
}

std::string GuideModels::table_owner() const {
  return concat(setup_.base.digest, "-", std::hex, hash_text(0, to_json(setup_.config)));
}

// Without a checkpoint, the table may be that of another run that took no step.
void GuideModels::read_table() {
  const Path file = table_file(setup_.config);
  std::string text;
  job_.run_on_all_ranks([&] {
    if (job_.is_leader() && std::filesystem::exists(file)) text = read_file(file, INT64_MAX);
  });
  text = broadcast_text(*job_.world(), text);
  if (text.empty()) return;
  const std::string owner = broadcast_text(*job_.world(), table_owner());
  job_.run_on_all_ranks([&] {
    with_json<Json>(text, file.string(), [&](const Json& fields) {
      if (whole_number(fields["version"]) > table_version)
        reject(file.string(), ": this has format version ", fields["version"],
               "; use a newer Conclave");
      if (setup_.start.kind == Start::resumed || fields.value("owner", "") == owner)
        table_ = fields["sums"].get<ReferenceTable>();
    });
  });
}

void GuideModels::write_table() const {
  const Json fields = {{"format", "conclave-reference"},
                       {"version", table_version},
                       {"owner", table_owner()},
                       {"sums", table_}};
  write_file(table_file(setup_.config), to_line(fields) + "\n");
}

}  // namespace conclave
