# shellcheck shell=bash
# Sourced by the other scripts: finds or installs what a build needs. Tools go in .tools/, and all
# messages go to standard error.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TOOLS=$ROOT/.tools
TARGET=$(cd "$ROOT" && realpath -m "${CARGO_TARGET_DIR:-target}")
CUDA_TOOLS_VERSION=13.0
# Builds with other features or profiles then share their compiled kernels.
export FERROFUSE_PTX_CACHE=${FERROFUSE_PTX_CACHE:-$TARGET/ptx-cache}

say() { printf '%s\n' "$*" >&2; }
fail() {
    say "error: $*"
    exit 1
}
have() { command -v "$1" >/dev/null 2>&1; }

# Runs a command in the checkout, where rust-toolchain.toml applies.
in_root() { (cd "$ROOT" && "$@"); }

# from_conda_forge FOLDER [FLAG...] PACKAGE...: installs into .tools/FOLDER, whole or not at all.
from_conda_forge() {
    local prefix=$TOOLS/$1 client
    shift
    for client in micromamba mamba conda; do
        have "$client" || continue
        say "installing from conda-forge into $prefix: $*"
        mkdir -p "$TOOLS"
        rm -rf "$prefix"
        "$client" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 && return
        rm -rf "$prefix"
    done
    return 1
}

need_rust() {
    local version
    version=$(sed -n 's/^channel = "\(.*\)"/\1/p' "$ROOT/rust-toolchain.toml")
    have cargo || PATH=$PATH:${CARGO_HOME:-${HOME:-}/.cargo}/bin:$TOOLS/rust/bin
    have cargo || from_conda_forge rust "rust=$version" ||
        fail "Rust $version is missing, and cannot be installed without micromamba, mamba or conda." \
            "Install rustup, which fetches the rest."
    in_root rustc --version >/dev/null || fail "Rust $version could not be started or installed."
    have cc || fail "a C linker (cc) is missing. Install gcc or clang; on Debian and Ubuntu, build-essential."
}

# The kernels are compiled against Rust's sources.
need_rust_sources() {
    local library=lib/rustlib/src/rust/library version
    [ -z "${FERROFUSE_RUST_SRC:-}${FERROFUSE_PTX_DIR:-}" ] || return 0
    [ ! -f "$(in_root rustc --print sysroot)/$library/core/src/lib.rs" ] || return 0
    version=$(in_root rustc --version | cut -d' ' -f2)
    if [ ! -f "$TOOLS/rust-src-$version/$library/core/src/lib.rs" ]; then
        # conda-forge comes first, because it leaves the user's toolchain as it is.
        if have micromamba || have mamba || have conda; then
            from_conda_forge "rust-src-$version" --no-deps "rust-src=$version"
        else
            have rustup && in_root timeout 300 rustup component add rust-src >/dev/null 2>&1 && return
        fi || fail "rust-src $version is missing, and could not be installed from conda-forge or by rustup." \
            "Run 'rustup component add rust-src', or set FERROFUSE_RUST_SRC to its 'library' folder."
    fi
    export FERROFUSE_RUST_SRC=$TOOLS/rust-src-$version/$library
}

# Prints the path of the NVIDIA driver's library, as the loader would find it.
find_driver() {
    local folder folders
    IFS=: read -ra folders <<<"${LD_LIBRARY_PATH:-}"
    for folder in "${folders[@]}"; do
        if [ -f "$folder/libcuda.so.1" ]; then realpath "$folder/libcuda.so.1" && return; fi
    done
    PATH=$PATH:/sbin:/usr/sbin ldconfig -p 2>/dev/null |
        awk '$1 == "libcuda.so.1" && /64/ && !found++ { print $NF } END { exit !found }'
}

# Gives the `cuda` feature a libcuda to link: the toolkit's, else the driver's, else conda-forge's stub.
need_libcuda() {
    local library
    [ -z "${CUDA_LIBRARY_PATH:-}" ] || return 0
    for library in /usr/local/cuda/lib64/stubs/libcuda.so /opt/cuda/lib64/stubs/libcuda.so; do
        [ ! -f "$library" ] || return 0
    done
    if ! library=$(find_driver); then
        library=$TOOLS/cuda-stub/targets/x86_64-linux/lib/stubs/libcuda.so
        [ -f "$library" ] || from_conda_forge cuda-stub --no-deps "cuda-driver-dev_linux-64=$CUDA_TOOLS_VERSION" ||
            fail "libcuda is missing, and cannot be installed without micromamba, mamba or conda." \
                "Install NVIDIA's driver or toolkit, or set CUDA_LIBRARY_PATH to a folder with lib64/libcuda.so."
    fi
    mkdir -p "$TOOLS/cuda-link/lib64"
    ln -sfn "$library" "$TOOLS/cuda-link/lib64/libcuda.so"
    export CUDA_LIBRARY_PATH=$TOOLS/cuda-link
}

# Puts ptxas and cuobjdump on PATH, in a version that knows every GPU that the gate assembles for.
need_ptxas() {
    PATH=$TOOLS/ptxas/bin:$PATH:/usr/local/cuda/bin
    if have ptxas && [[ $(ptxas --help) == *sm_120* ]]; then return; fi
    from_conda_forge ptxas --no-deps cuda-{nvcc-tools,cuobjdump,nvdisasm}="$CUDA_TOOLS_VERSION" ||
        fail "ptxas 12.8 or later is missing, and cannot be installed without micromamba, mamba or conda."
    hash -r
}

# Sets up a build that needs nothing of CUDA and uses a GPU if there is one, and sets FEATURES to its cargo flags.
# shellcheck disable=SC2034
need_native_build() {
    need_rust
    need_rust_sources
    FEATURES=(--no-default-features --features ferrofuse/dynamic-loading)
}

# Where there is a GPU, makes the tests use it or fail. Left to choose, some of them would only use the simulator.
require_gpu_if_present() {
    [ -z "${FERROFUSE_BACKEND:-}" ] && [ -n "${CUDA_VISIBLE_DEVICES-all}" ] && find_driver >/dev/null || return 0
    if compgen -G '/dev/nvidia[0-9]*' >/dev/null || [[ $(nvidia-smi --list-gpus 2>/dev/null) == GPU* ]]; then
        say "there is a GPU, so FERROFUSE_BACKEND is cuda"
        export FERROFUSE_BACKEND=cuda
    fi
}

# cargo_artifacts FLAG...: builds, and prints cargo's JSON line for each executable.
cargo_artifacts() {
    in_root cargo build --locked --message-format=json-render-diagnostics "$@" | grep -F '"executable":"'
}

# Reads those lines, and prints the executables' paths.
executables() { sed 's/.*"executable":"\([^"]*\)".*/\1/'; }

# build_cli FLAG...: builds ferrofuse, and prints its path.
build_cli() { cargo_artifacts --package ferrofuse-cli "$@" | executables; }
