#!/usr/bin/env bash
# Set up a virtual environment and run the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev
cd "$root"
exec "$venv/bin/python" -m pytest "$@"
