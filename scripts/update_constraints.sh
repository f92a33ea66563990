#!/usr/bin/env bash
# Write constraints.txt from the versions in .venv. Run it after the tests have passed with new ones.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"
installed=$(mktemp)
trap 'rm -f "$installed"' EXIT
"$venv/bin/python" -m pip list --format freeze --exclude-editable | sed 's/+.*//' > "$installed"
"$venv/bin/uv" pip compile pyproject.toml --python "$venv/bin/python" \
    --all-extras --no-header --no-annotate --quiet --output-file "$installed"
{
    echo "# The tested versions, written by scripts/update_constraints.sh. Many of them no longer support Python 3.10."
    # Each build of torch pins its own CUDA libraries, so those are left out.
    grep -vP '^(nvidia-(?!dali|nvimgcodec)|cuda-|triton=)' "$installed" | sed 's/$/; python_version >= "3.11"/'
} > constraints.txt
