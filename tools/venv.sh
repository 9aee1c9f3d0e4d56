# Sourced by the scripts that set themselves up, with $root set to the repository's root.
# DRAGONLITE_VENV names the environment's folder, and PYTHON the interpreter that makes it.

venv=${DRAGONLITE_VENV:-$root/.venv}
case $venv in /*) ;; *) venv=$PWD/$venv ;; esac

# install_project [EXTRAS]: make $venv if need be, and install the project into it.
install_project() {
    # pip is the last thing that venv sets up, so a half-made environment is made again.
    if [ ! -x "$venv/bin/pip" ]; then
        if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "DragonLite needs Python 3.11 or newer: name one, as in PYTHON=python3.12 $0" >&2
            exit 1
        fi
        "${PYTHON:-python3}" -m venv "$venv"
    fi

    # The install is editable, so only a change to pyproject.toml calls for another.
    installed=$venv/installed${1:+-$1}.toml
    if ! cmp -s "$root/pyproject.toml" "$installed"; then
        echo "Installing DragonLite${1:+[$1]} into $venv" >&2
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
            --editable "$root${1:+[$1]}"
        cp "$root/pyproject.toml" "$installed"
    fi
}
