#!/usr/bin/env bash
# Install into a new environment outside the checkout, then train, predict and export there, with DALI and without.
# The export then runs in the small install of docs/deployment.md, which has no torch.
#   scripts/check_install.sh        from a wheel built here
#   scripts/check_install.sh git    from this repository's git URL
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare dev
export PIP_CACHE_DIR=$("$venv/bin/python" -m pip cache dir)  # the usual one, before the cache moves
enter_scratch_folder

if [[ ${1:-wheel} == git ]]; then
    package="ssd-dali[onnx] @ git+file://localhost$root"  # pip 23 refuses a URL without a host here
else
    "$venv/bin/python" -m build --outdir dist "$root" > build.log 2>&1 || { cat build.log; exit 1; }
    package="$(echo dist/*.whl)[onnx]"
fi
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$package"

env/bin/ssd --version
env/bin/ssd --epochs 1 --save with-dali
grep -q '"loader": "dali"' with-dali/summary.json
env/bin/ssd --mode predict --checkpoint with-dali/best.pt --input cache/ssd-dali/demo-1/val --save predicted
env/bin/ssd --mode export --checkpoint with-dali/best.pt --save exported
test -s with-dali/report.html -a -s predicted/detections.json -a -s exported/model.onnx

"${PYTHON:-python3}" -m venv small
small/bin/pip install --quiet numpy pillow onnxruntime
small/bin/pip install --quiet --no-deps "$package"
small/bin/python - << 'PYTHON'
import importlib.util
import json

import ssd

assert not any(map(importlib.util.find_spec, ["torch", "matplotlib", "pydantic", "yaml", "onnx"]))
best = max(json.load(open("predicted/detections.json")), key=lambda row: row["score"])
found = ssd.load_detector("exported/model.onnx", score_threshold=0.05)(best["file"])
assert abs(found[0].score - best["score"]) < 0.05, (found[0], best)
tiled = ssd.load_detector("exported/model.onnx", score_threshold=0.05, tile=96)
assert len(list(tiled.stream("cache/ssd-dali/demo-1/val"))) > 1
assert found.plot().tobytes() != found.image.tobytes() and len(found.crops()) == len(found)
PYTHON

env/bin/pip uninstall --quiet --yes nvidia-dali-cuda120
env/bin/ssd --mode self-test --no-compile --save self-test
env/bin/ssd --epochs 1 --save without-dali
grep -q '"loader": "torch"' without-dali/summary.json
echo "The installed package works."
