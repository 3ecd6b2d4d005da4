#include "core/model/objectives/cross_entropy.h"
#include "core/model/objectives/distill.h"
#include "core/model/objectives/dpo.h"
#include "core/model/objectives/grpo.h"

namespace conclave {
namespace {

struct NamedObjective {
  std::string_view name;  // for train.objective
  std::unique_ptr<const Objective> (*make)(const Config& config);
};

template <class Kind>
std::unique_ptr<const Objective> make(const Config& config) {
  return std::make_unique<Kind>(config);
}

// They start in the order of ObjectiveChoice.
constexpr std::array objectives{
    NamedObjective{"cross_entropy", make<CrossEntropyObjective>},
    NamedObjective{"dpo", make<DpoObjective>},
    NamedObjective{"grpo", make<GrpoObjective>},
    NamedObjective{"distill", make<DistillObjective>},
};

}  // namespace

std::vector<std::string_view> objective_names() {
  std::vector<std::string_view> names(objectives.size());
  std::ranges::transform(objectives, names.begin(), &NamedObjective::name);
  return names;
}

std::unique_ptr<const Objective> make_objective(const Config& config) {
  return objectives.at(static_cast<size_t>(config.train.objective)).make(config);
}

}  // namespace conclave
