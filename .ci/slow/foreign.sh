# Sourced, after common.sh, by the checks that run another platform's Python. Everything that they
# download goes into the scratch folder: the system's packages stay as they are.

# unpack_debian FOLDER ARCHITECTURE PACKAGE...: with their dependencies. For the machine's own
# architecture, those that are installed already are left out.
unpack_debian() {
    local folder=$1 architecture=$2 state deb
    shift 2
    state=$(mktemp -d -p "$scratch")
    mkdir -p "$folder" "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    [ "$architecture" != "$(dpkg --print-architecture)" ] || cp /var/lib/dpkg/status "$state"
    local apt=(
        apt-get -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
    )
    logged "$state/log" "${apt[@]}" update
    logged "$state/log" "${apt[@]}" install -y --download-only --reinstall --no-install-recommends "$@"
    for deb in "$state"/archives/*.deb; do dpkg -x "$deb" "$folder"; done
}

# install_wheels FOLDER PLATFORM [REQUIREMENT...]: DragonLite's dependencies and the tests'. Unlike pip,
# uv chooses the dependencies for that platform too.
install_wheels() {
    "${PYTHON:-python3}" -m venv "$scratch/tools"
    logged "$scratch/tools.log" "$scratch/tools/bin/pip" install uv
    UV_SYSTEM_CERTS=1 "$scratch/tools/bin/uv" pip install --quiet --python "$scratch/tools/bin/python" \
        --target "$1" --python-platform "$2" --python-version 3.11 --only-binary :all: \
        -r "$root/pyproject.toml" pytest hypothesis "${@:3}"
}

# check_with PYTHON...: the command that runs the other Python, which must find the checkout.
check_with() {
    "$@" -c 'import platform; print(platform.system(), platform.machine())' | cat

    heading "Each operator's kernels and gradients"
    "$@" -m pytest -q -p no:cacheprovider -m "not gpu" tests/ops/test_operator_table.py \
        -k test_kernels_match_the_reference | cat

    heading "A short training run"
    mkdir "$scratch/run"
    cp -r examples/fashion_mnist/. "$scratch/run"
    cd "$scratch/run"
    "$@" train.py --work . --iterations 1 | cat
    sed -i 's/^max_iter: .*/max_iter: 100/; s/^test_interval: .*/test_interval: 100/' solver.prototxt
    "$@" -m dragonlite train --solver solver.prototxt 2>&1 | tee train.log | tail -n 8
    require_between "Test accuracy" "$(last_test_accuracy train.log | tr -d '\r')" 0.6 1
    [ -s lenet_iter_100.caffemodel ] || fail "there is no snapshot"
}

# check_from_c TARGET ZIG_TARGET EMULATOR: two trained nets, compiled here and built with Zig's cc.
check_from_c() {
    heading "Compiled nets, from C"
    cd "$root"
    use_fresh_venv
    pip install --quiet ziglang
    python "$root/.ci/slow/c_results.py" "$shared/zoo" "$1" "python -m ziglang cc -target $2" "$3"
}
