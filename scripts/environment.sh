# Sourced by the other scripts. `prepare EXTRAS` makes .venv in the repository, unless it is up to date.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

prepare() {
    local stamp="$venv/.installed-$1"
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing into $venv. The first time, this downloads some 3 GB." >&2
        [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --editable "$root[$1]" >&2
        cp "$root/pyproject.toml" "$stamp"
    fi
}
