#!/bin/sh
# shellcheck shell=sh
# Each program in the archive's bin/ is this script, which runs its namesake in libexec/. Open MPI
# and libcurl have the paths of their files compiled in, so it tells them where the archive is now.
# Nothing is written, so the folder may be read-only, and may be moved at any time.
self=$(command -p readlink -f "$0")
prefix=${self%/bin/*}
export OPAL_PREFIX="$prefix" PRTE_PREFIX="$prefix" PMIX_PREFIX="$prefix"
export SSL_CERT_FILE="${SSL_CERT_FILE:-$prefix/ssl/cacert.pem}"
export PATH="$prefix/bin:$PATH"
# This PMIx has no munge, and would warn of that under a Slurm that offers it.
export PMIX_MCA_psec="${PMIX_MCA_psec:-^munge}"
# Open MPI does not start without a home folder.
export HOME="${HOME:-$(command -p getent passwd "$(command -p id -u)" | command -p cut -d: -f6)}"

# mpirun's defaults are those of `conclave launch`, which launch/job/mpirun.cpp explains.
export PRTE_MCA_rmaps_default_mapping_policy="${PRTE_MCA_rmaps_default_mapping_policy:-slot:oversubscribe}"
export PRTE_MCA_hwloc_default_binding_policy="${PRTE_MCA_hwloc_default_binding_policy:-none}"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

exec "$prefix/libexec/${self##*/}" "$@"
