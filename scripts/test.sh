#!/usr/bin/env bash
# Set up a virtual environment and run the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev
cd "$root"
# Much of the time goes on starting Python, which uses one core: two workers of one thread each fill two cores.
OMP_NUM_THREADS=1 exec "$venv/bin/python" -m pytest --numprocesses 2 --dist worksteal "$@"
