# shellcheck shell=bash disable=SC2154 # common.sh sets $root
# Sourced on a host that has pip's PyTorch and no network. It unpacks the packages from
# scripts/gpu-pack, and builds the programs against them and that PyTorch.

pack=$root/build/gpu-packages
work=$root/build/gpu-check
usr=$work/packages/usr
lib=$usr/lib/x86_64-linux-gnu
python=${PYTHON:-python3}
programs=(conclave unit_tests parallel_tests)

# Sets up the unpacked Debian Open MPI, which is not at its usual prefix, for single-host jobs.
enter_offline_environment() {
  mpirun=$usr/bin/orterun
  PATH=$work/programs:$PATH
  if [[ $1 == rehearse ]]; then
    PATH=$work/rehearsal/simulated/bin:$PATH
    unset LD_LIBRARY_PATH # the loader must find pip's libraries unaided
  fi
  export LD_LIBRARY_PATH=$lib:$lib/pmix2/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export OPAL_PREFIX=$usr OPAL_LIBDIR=$lib/openmpi/lib OPAL_PKGLIBDIR=$lib/openmpi/lib/openmpi3
  export PMIX_INSTALL_PREFIX=$lib/pmix2 PMIX_MCA_mca_base_component_path=$lib/pmix2/lib/pmix
  export PMIX_MCA_mca_base_component_show_load_errors=0 OMPI_MCA_mca_base_component_show_load_errors=0
  export OMPI_MCA_plm=isolated OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
  export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
}

unpack_packages() {
  local package link
  [[ -d $pack ]] || die "build/gpu-packages is missing; run scripts/gpu-pack first"
  [[ $(cat "$work/packages/unpacked" 2>/dev/null) != "$(ls "$pack")" ]] || return 0
  rm -rf "$work/packages"
  for package in "$pack"/*.deb; do dpkg -x "$package" "$work/packages"; done
  cp -a "$work/packages/lib/." "$usr/lib"
  tar -xzf "$pack/cutlass.tar.gz" -C "$usr/include"
  while read -r link; do
    ln -sfn "$usr/$(readlink "$link" | sed -E 's#^(/usr)?/##')" "$link"
  done < <(find "$usr/lib" -type l -lname '/*')
  ls "$pack" >"$work/packages/unpacked"
}

# Prints PyTorch's version and a hash of the sources. Built programs are reused while it is
# unchanged.
fingerprint() (
  cd "$root" || exit
  cat "$work/site/torch/version.py"
  find CMakeLists.txt core parallel launch tests -type f \
    \( -name '*.cpp' -o -name '*.h' -o -name '*.cu*' -o -name CMakeLists.txt -o -path 'core/*.py' \) -print0 |
    LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum
)

# Prints the path of an nvcc whose toolkit has the CUDA runtime and no other CUDA library.
stripped_nvcc() {
  local top target toolkit=$work/toolkit
  if [[ ! -x $toolkit/bin/nvcc ]]; then
    top=$(dirname "$(dirname "$(realpath "$(type -P nvcc)")")") target=targets/x86_64-linux
    mkdir -p "$toolkit/$target/lib"
    cp -aL "$top/$target/include" "$toolkit/$target"
    rm -rf "$toolkit/$target"/include/{cublas,cudnn,cufft,cufile,cupti,curand,cusolver,cusparse,nccl,npp,nvjpeg,nvrtc,nvtx}*
    cp -aL "$top/$target"/lib/libcuda{rt,devrt}* "$toolkit/$target/lib"
    ln -s "$top/nvvm" "$target/include" "$target/lib" "$toolkit"
    ln -s lib "$toolkit/lib64"
    cp -aL "$top/bin" "$toolkit"
  fi
  echo "$toolkit/bin/nvcc"
}

# Usage: build_programs FOLDER TARGET...
build_programs() {
  local folder=$1 options=() launcher
  if [[ $folder == */rehearsal ]]; then
    options=("-DCMAKE_CUDA_COMPILER=$(stripped_nvcc)")
  elif nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then
    options=(-DCMAKE_CUDA_ARCHITECTURES=native)
  fi
  if launcher=$(type -P ccache); then options+=("-DCMAKE_CXX_COMPILER_LAUNCHER=$launcher"); fi
  # The rpath goes through the symlink `site`, so the programs find PyTorch on another host too.
  # shellcheck disable=SC2016 # the loader expands it
  local site='$ORIGIN/../site'
  cmake -S "$root" -B "$folder" -G Ninja -DCONCLAVE_CUDA=ON "${options[@]}" \
    -DCMAKE_PREFIX_PATH="$work/site/torch;$usr" -DCMAKE_DISABLE_FIND_PACKAGE_CURL=ON \
    -DCMAKE_BUILD_RPATH="$site/torch/lib;$site/nvidia/cu13/lib;$site/nvidia/nccl/lib" \
    -DMPI_SKIP_COMPILER_WRAPPER=ON -DMPI_CXX_HEADER_DIR="$lib/openmpi/include" \
    -DMPI_CXX_LIB_NAMES=mpi -DMPI_mpi_LIBRARY="$lib/libmpi.so.40" -DMPIEXEC_EXECUTABLE="$mpirun"
  cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${programs[@]}" "${@:2}"
  cp "${programs[@]/#/$folder/bin/}" "$work/programs"
}

# Fills $work/programs with the packed programs if their fingerprint matches, or else builds them.
prepare_programs() {
  local site
  mkdir -p "$work/programs"
  unpack_packages
  site=$("$python" -c 'from importlib.util import find_spec as f; print(*f("torch").submodule_search_locations)') ||
    die "$python has no PyTorch; name one that has in PYTHON"
  ln -sfn "$(dirname "$site")" "$work/site"
  if [[ $1 == rehearse ]]; then
    build_programs "$work/rehearsal" simulated_{conclave,unit_tests,parallel_tests}
  elif [[ $(cat "$pack/programs.fingerprint" 2>/dev/null) == "$(fingerprint)" ]]; then
    echo "using the packed programs"
    tar -xzf "$pack/programs.tar.gz" -C "$work/programs"
  else
    build_programs "$work/build"
  fi
}
