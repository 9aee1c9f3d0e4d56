# Sourced by every check. Moves to the repository's root, and makes a scratch folder that goes with
# the script, so that no environment or compiled kernel is left over from an earlier run.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
shared=$root/../shared
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

unset PYTHONPATH DRAGONLITE_DEVICE DRAGONLITE_STRICT DRAGONLITE_VENV GLOG_minloglevel
export DRAGONLITE_CACHE_DIR=$scratch/kernels PIP_DISABLE_PIP_VERSION_CHECK=1

heading() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS"; }

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# use_fresh_venv [EXTRAS]: install the checkout, and put its commands first on the path.
use_fresh_venv() {
    export DRAGONLITE_VENV=$scratch/venv
    . "$root/tools/venv.sh"
    install_project "$@"
    PATH=$venv/bin:$PATH
}

install_debian() {
    local sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$@" >/dev/null
}

# require_between WHAT VALUE LEAST MOST
require_between() {
    echo "$1: $2"
    awk -v x="$2" -v least="$3" -v most="$4" 'BEGIN { exit !(x != "" && least <= x && x <= most) }' ||
        fail "$1 should be from $3 to $4"
}

# logged LOG COMMAND...: show a long command's output only if it fails.
logged() {
    local log=$1
    shift
    "$@" >"$log" 2>&1 || { tail -n 30 "$log" >&2; fail "$*"; }
}

last_test_accuracy() { awk '/Test net output #0: accuracy/ { x = $11 } END { print x }' "$1"; }

# conformance EVERY [OPTION...]: check every EVERYth case. With --device gpu, on the simulated GPU.
conformance() {
    local suite=$shared/conformance/run.py every=$1 launcher=()
    shift
    [[ " $* " != *" --device gpu "* ]] || launcher=("$root/tests/cuda_on_host/run")
    python "$suite" list | awk -v n="$every" 'NR % n == 0' >"$scratch/cases"
    DRAGONLITE_STRICT=1 "${launcher[@]}" python "$suite" check --names "$scratch/cases" "$@"
}

# ssd [OPTION...]: the cases of SSD's training, with conformance's options.
ssd() {
    local launcher=()
    [[ " $* " != *" --device gpu "* ]] || launcher=("$root/tests/cuda_on_host/run")
    DRAGONLITE_STRICT=1 "${launcher[@]}" python "$shared/conformance/run.py" check --cases "$shared/ssd" "$@"
}

zoo() {
    DRAGONLITE_STRICT=1 python "$shared/zoo/check.py" | grep -v '^ok '
}
