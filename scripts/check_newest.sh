#!/usr/bin/env bash
# Run the walk-through as a new user's plain `pip install` would: on the newest Python, with the newest libraries.
# NEWEST_PYTHON is a version, which uv downloads, or the path of an interpreter.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev
enter_scratch_folder

# ONNX Runtime has no build for a later Python yet.
"$venv/bin/uv" venv --quiet --python "${NEWEST_PYTHON:-3.14}" env
"$venv/bin/uv" pip install --quiet --python env "$root[onnx,video]"
env/bin/python -c 'import av, sys, torch; print("Python", sys.version.split()[0], "torch", torch.__version__, "av", av.__version__)'
env/bin/python "$root/scripts/walkthrough.py"
