# Sourced by the other scripts. `prepare EXTRAS` makes .venv in the repository, unless it is up to date.
# It installs the tested versions, which constraints.txt lists.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# Prints cuda12 or cuda13, or nothing without an NVIDIA GPU. CUDA 13 needs driver 580 and compute capability 7.5.
cuda_build() {
    { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2> /dev/null || true; } | awk -F ', ' '
        /^[0-9]/ { found = 1; if ($1 + 0 < 580 || $2 + 0 < 7.5) old = 1 }
        END { if (found) print (old ? "cuda12" : "cuda13") }'
}

pip_install() {
    "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" "$@" >&2
}

# Both builds of DALI write the same files, so the one that every install brings must make way.
use_dali_for_cuda13() {
    "$venv/bin/python" -m pip uninstall --quiet --yes nvidia-dali-cuda120 nvidia-nvimgcodec-cu12 nvidia-libnvcomp-cu12
    pip_install --force-reinstall --no-deps $(
        "$venv/bin/python" -m pip freeze | grep -E '^nvidia-(dali-cuda130|nvimgcodec-cu13|libnvcomp-cu13)=='
    )
}

prepare() {
    local build=${SSD_CUDA-$(cuda_build)}
    local extras=$1${build:+,$build}
    local stamp="$venv/.installed-$extras"
    cat "$root/pyproject.toml" "$root/constraints.txt" | cmp -s - "$stamp" && return
    echo "Installing into $venv${build:+, for $build}. The first time, this downloads some 3 GB." >&2
    [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
    if [[ $build == cuda12 ]] && ! "$venv/bin/python" -m pip freeze | grep -E '^torch==.*\+cu12' > /dev/null; then
        # torch's default build is for CUDA 13. Its own index has the one for CUDA 12.
        "$venv/bin/python" -m pip uninstall --quiet --yes torch torchvision 2> /dev/null
        pip_install torch torchvision --index-url "${SSD_TORCH_INDEX:-https://download.pytorch.org/whl/cu126}"
    fi
    pip_install --editable "$root[$extras]"
    if [[ $1 == dev ]]; then
        pip_install --no-deps trackers  # for the docs' example; it would put a second OpenCV over the headless one
    fi
    if [[ $build == cuda13 ]]; then
        use_dali_for_cuda13
    fi
    cat "$root/pyproject.toml" "$root/constraints.txt" > "$stamp"
}

# Go into a new folder that is removed at the end, with a cache of its own.
enter_scratch_folder() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch"
    export XDG_CACHE_HOME=$scratch/cache
}
