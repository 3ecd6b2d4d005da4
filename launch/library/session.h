#pragma once

#include "conclave/conclave.h"
#include "launch/job/job.h"

namespace conclave {

struct Session::State {
  State();
  ~State();
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  // Collective.
  [[nodiscard]] Config configure(const std::string& file,
                                 const std::vector<std::string>& overrides) const;

  MpiSession mpi;
  Job job{mpi};
};

}  // namespace conclave
