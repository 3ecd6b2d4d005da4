#include "launch/trial/kept_verdicts.h"

#include <torch/csrc/api/include/torch/version.h>

#include "launch/hub/hub.h"
#include "launch/hub/private_cache.h"
#include "launch/job/log.h"

namespace conclave {
namespace {

namespace fs = std::filesystem;

constexpr int64_t verdict_version = 1;

// Everything that a verdict depends on. The program's size and time stand for its build.
Json subject_of(Fusable operation, gpu::TrialShape shape, const Device& device) {
  if (operation == Fusable::experts) {
    shape.vocabulary = 0;
  } else {
    shape = {.tokens = shape.tokens,
             .width = shape.width,
             .vocabulary = shape.vocabulary,
             .exact_gradients = shape.exact_gradients,
             .logit_cap = shape.logit_cap};
  }
  const Path program = "/proc/self/exe";
  return {
      {"format", "conclave-verdict"},
      {"version", verdict_version},
      {"operation", fusable_names[static_cast<size_t>(operation)]},
      {"gpu", device.model_and_driver()},
      {"build", concat(fs::file_size(program), " ",
                       fs::last_write_time(program).time_since_epoch().count(), " " TORCH_VERSION)},
      {"shape", to_json(shape)}};
}

Path file_of(const Json& subject) {
  return verdicts_folder() / concat(std::hex, hash_text(0, to_line(subject)), ".json");
}

// A file that cannot be read only costs another trial.
std::optional<Verdict> read_verdict(const Json& subject) try {
  if (!fs::exists(file_of(subject))) return {};
  return with_json_file<Json>(file_of(subject), verdict_from_json);
} catch (const std::exception&) {
  return {};
}

void keep_verdict(Json subject, const Verdict& verdict) try {
  const Path file = file_of(subject);
  subject.update(to_json(verdict));
  create_private_cache();
  fs::create_directories(file.parent_path());
  write_file(file, to_line(subject) + "\n");
} catch (const std::exception& error) {
  log::warn(concat("the next start will try the GPU's kernels again, because ", error.what()));
}

}  // namespace

Path verdicts_folder() { return cache_folder() / "kernels"; }

std::vector<Verdict> find_verdicts(const std::vector<Fusable>& operations,
                                   const gpu::TrialShape& shape, const Device& device,
                                   double seconds) {
  std::map<Fusable, Verdict> found;
  std::vector<Fusable> untried;
  for (const Fusable operation : operations) {
    if (const auto kept = read_verdict(subject_of(operation, shape, device))) {
      found[operation] = *kept;
    } else {
      untried.push_back(operation);
    }
  }
  if (!untried.empty()) log::info("trying the CUTLASS kernels on this GPU and these shapes, once");
  const std::vector<Verdict> fresh =
      try_in_child(untried, shape, device.location().index(), seconds);
  for (size_t i = 0; i < untried.size(); ++i) {
    found[untried[i]] = fresh[i];
    if (fresh[i].is_conclusive) keep_verdict(subject_of(untried[i], shape, device), fresh[i]);
  }
  std::vector<Verdict> verdicts(operations.size());
  std::ranges::transform(operations, verdicts.begin(), [&](Fusable one) { return found.at(one); });
  return verdicts;
}

}  // namespace conclave
