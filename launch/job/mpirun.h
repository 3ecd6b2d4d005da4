#pragma once

#include "core/util/files.h"

namespace conclave {

// Returns the full path of the mpirun that is installed with this program, or else of the one on
// the PATH. Open MPI then looks for its daemon at the same place on other hosts.
//
// It also gives this process Open MPI's settings for a training job, except those that the user has
// set. scripts/common.sh has the same ones, for jobs that are started with mpirun itself.
Path prepare_mpirun(bool names_hosts);

}  // namespace conclave
