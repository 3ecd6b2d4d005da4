# shellcheck shell=bash
# Shared by the other scripts. Everything that they install or build goes under build/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environments=$root/build/environments
export CCACHE_BASEDIR=$root CCACHE_SLOPPINESS=pch_defines,time_macros

die() {
  echo "error: $1" >&2
  exit "${2:-1}"
}

# Prints the build flavour: CONCLAVE_BUILD if it is set, or else cuda or cpu to suit this machine.
default_flavour() {
  if [[ -n ${CONCLAVE_BUILD:-} ]]; then
    echo "$CONCLAVE_BUILD"
  elif nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then
    echo cuda
  else
    echo cpu
  fi
}

# Prints the packages of some lists in scripts/environments, which are written for x86-64, with the
# names that they have on this machine.
packages_in() {
  local renames=''
  [[ $(uname -m) != aarch64 ]] || renames='s/linux-64/linux-aarch64/; s/_mkl/_generic/'
  sed -e '/^#/d' -e "$renames" "$@"
}

# Creates the named conda-forge environment, unless it exists with the same list of packages.
ensure_environment() {
  local prefix=$environments/$1 lists=("$root/scripts/environments/$1.txt") packages tool
  if [[ $1 == cpu || $1 == cuda ]]; then lists+=("$root/scripts/environments/native.txt"); fi
  mapfile -t packages < <(packages_in "${lists[@]}")
  if [[ -f $prefix/.packages && $(<"$prefix/.packages") == "${packages[*]}" ]]; then return; fi

  tool=$(type -P micromamba mamba conda | head -n 1) || true
  tool=${tool:-${MAMBA_EXE:-${CONDA_EXE:-}}}
  echo "Installing the $1 environment in $prefix" >&2
  rm -rf "$prefix"
  mkdir -p "$environments"
  if [[ -z $tool ]]; then
    mkdir "$prefix"
    source "$root/scripts/environments/without-conda.sh"
    install_without_conda "$1"
  else
    # The override lets the CUDA packages install on a machine that has no GPU.
    CONDA_OVERRIDE_CUDA=13.0 "$tool" create --yes --prefix "$prefix" \
      --override-channels --channel conda-forge "${packages[@]}" >"$prefix.log" 2>&1 || {
      tail -n 40 "$prefix.log" >&2
      die "could not install the $1 environment; the full log is $prefix.log"
    }
  fi
  echo "${packages[*]}" >"$prefix/.packages"
}

# Usage: ensure_python_extra NAME PACKAGE...
# Installs Python packages, without dependencies, in $PYTHON_EXTRAS/NAME, which some tests put on
# their path.
ensure_python_extra() {
  export PYTHON_EXTRAS=$environments/extras
  local folder=$environments/extras/$1
  if [[ -f $folder/.packages && $(<"$folder/.packages") == "${*:2}" ]]; then return; fi
  rm -rf "$folder"
  "$environments/python/bin/python" -m pip install --quiet --no-deps --no-compile --target "$folder" "${@:2}" >&2
  echo "${*:2}" >"$folder/.packages"
}

ensure_peft() {
  ensure_python_extra accelerate 'accelerate==1.15.*'
  ensure_python_extra peft 'peft==0.22.*'
}

ensure_trl() {
  ensure_peft
  ensure_python_extra pyarrow 'pyarrow==25.*'
  ensure_python_extra datasets 'datasets==4.8.*' 'dill==0.4.*' 'multiprocess==0.70.*' 'pandas==3.1.*' \
    'python-dateutil==2.9.*' six xxhash
  ensure_python_extra trl 'trl==1.21.*'
}

# Installs the newest transformers and PEFT over the tests' PyTorch: as pinned, or with
# CONCLAVE_FULL whatever is newest today.
ensure_newest_python() {
  local prefix=$environments/newest list=$root/scripts/environments/newest.txt packages
  export NEWEST_PYTHON=$prefix/bin/python
  mapfile -t packages < <(packages_in "$list")
  if [[ -n ${CONCLAVE_FULL:-} ]]; then
    packages=("${packages[@]%%==*}")
  elif cmp -s "$list" "$prefix/.packages"; then
    return
  fi
  "$environments/python/bin/python" -m venv --clear "$prefix"
  "$environments/python/bin/python" -c 'import site; print(site.getsitepackages()[0])' \
    >"$("$NEWEST_PYTHON" -c 'import site; print(site.getsitepackages()[0])')/tests.pth"
  "$NEWEST_PYTHON" -m pip install --quiet --no-compile --upgrade "${packages[@]}" >&2
  [[ -n ${CONCLAVE_FULL:-} ]] || cp "$list" "$prefix/.packages"
}

ensure_newest_llama() {
  rm -f "$environments/newest-llama/.packages"
  ensure_environment newest-llama
}

# Installs from pip what scripts/gpu-check finds on a GPU host.
ensure_gpu_host_python() {
  local prefix=$environments/gpu-host list=$root/scripts/environments/gpu-host.txt
  if cmp -s "$list" "$prefix/.packages"; then return; fi
  ensure_environment python
  "$environments/python/bin/python" -m venv --clear "$prefix"
  "$prefix/bin/pip" install --quiet --no-cache-dir --no-compile -r "$list" >&2
  cp "$list" "$prefix/.packages"
}

# Debian 12 and Ubuntu 24.04 ship Open MPI 4, whose settings have other names than in version 5.
has_open_mpi_4() { [[ $(realpath "$(type -P mpirun || echo .)") == *orterun ]]; }

# Prints the name of the environment that a flavour is built in.
environment_of() { if [[ $1 == cuda ]]; then echo cuda; else echo cpu; fi; }

# Puts a flavour's conclave and mpirun on the PATH. The user's own Open MPI settings are kept.
enter_environment() {
  PATH=$root/build/$1/bin:$environments/$(environment_of "$1")/bin:$PATH
  # Map by slot: mapping by core would put all ranks of an oversubscribed job on the first host.
  export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy:-slot:oversubscribe}
  # Disable binding, or mpirun would give each rank of a small job a single core.
  export PRTE_MCA_hwloc_default_binding_policy=${PRTE_MCA_hwloc_default_binding_policy:-none}
  if has_open_mpi_4; then
    export OMPI_MCA_rmaps_base_mapping_policy=${OMPI_MCA_rmaps_base_mapping_policy:-slot:oversubscribe}
    export OMPI_MCA_hwloc_base_binding_policy=${OMPI_MCA_hwloc_base_binding_policy:-none}
  fi
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
}

# Restricts Open MPI to shared memory for a single-host job, so that it does not probe the network.
stay_on_this_host() {
  # Every Open MPI version accepts the name vader for its shared-memory transport.
  export OMPI_MCA_pml=${OMPI_MCA_pml:-ob1} OMPI_MCA_btl=${OMPI_MCA_btl:-self,vader}
  # UCX is unused here, but would spend 0.4 s of each start on hooking the memory calls.
  export UCX_MEM_MMAP_HOOK_MODE=${UCX_MEM_MMAP_HOOK_MODE:-none}
}

# Sets up a flavour and runs CMake for it, unless that has been done.
configure() (
  local flavour=$1 prefix
  prefix=$environments/$(environment_of "$flavour")
  [[ $flavour == @(cpu|cuda|sanitized) ]] || die "expected cpu, cuda or simulated, but got \"$flavour\"" 2
  ensure_environment "${prefix##*/}"
  ensure_environment arrow
  local newest=$prefix/.packages cutlass=''
  [[ $newest -nt $environments/arrow/.packages ]] || newest=$environments/arrow/.packages
  if [[ $flavour == cuda ]]; then
    ensure_environment cutlass
    cutlass=";$environments/cutlass"
    [[ $newest -nt $environments/cutlass/.packages ]] || newest=$environments/cutlass/.packages
  fi
  [[ ! $root/build/$flavour/build.ninja -nt $newest ]] || return 0
  enter_environment "$flavour"
  cd "$root" || exit
  local compiler pinned=ON
  compiler=$prefix/bin/$(uname -m)-conda-linux-gnu-g++
  if [[ -e $prefix/pyvenv.cfg ]]; then
    compiler=/usr/bin/g++ pinned=OFF prefix=$(echo "$prefix"/lib/python3*/site-packages/torch)
  fi
  CXX=$compiler CUDAHOSTCXX=$compiler cmake --preset "$flavour" --fresh --log-level=WARNING \
    -DCMAKE_PREFIX_PATH="$prefix$cutlass" -DARROW_PREFIX="$environments/arrow" \
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCONCLAVE_WERROR=$pinned >&2
)

# Usage: build_targets FLAVOUR TARGET...
# The simulated programs are a part of the CPU build, whose objects they share.
build_targets() (
  if [[ $1 == simulated ]]; then
    mkdir -p "$root/build"
    ln -sfn cpu/simulated "$root/build/simulated"
    set -- cpu "${@:2}"
    set -- "${@/#conclave/simulated_conclave}"
  fi
  configure "$1"
  enter_environment "$1"
  cd "$root" || exit
  local jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(env -u OMP_NUM_THREADS nproc)}
  cmake --build --preset "$1" --parallel "$jobs" --target "${@:2}" >&2
)
