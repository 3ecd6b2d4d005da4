#include "launch/library/session.h"

#include "launch/job/log.h"
#include "launch/run/run_setup.h"

namespace conclave {

Session::State::State() { log::start(job.is_leader()); }

// After an exception the other ranks may never join in, and mpirun ends them when this one exits.
Session::State::~State() {
  if (std::uncaught_exceptions() == 0) mpi.finish(job.limits());
}

Config Session::State::configure(const std::string& file,
                                 const std::vector<std::string>& overrides) const {
  Settings settings;
  job.run_on_all_ranks([&] { settings = read_settings(file, overrides); });
  return resolve_run_config(job, settings);
}

Session::Session() : state_(std::make_shared<State>()) {}

int Session::rank() const { return state_->job.world()->rank(); }
int Session::ranks() const { return state_->job.world()->size(); }

}  // namespace conclave
