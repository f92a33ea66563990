#!/usr/bin/env bash
# Download COCO 2017 into a folder: 20 GB, and twice that while it unpacks. Run it again to continue.
set -euo pipefail
mkdir -p "${1:?usage: download_coco.sh FOLDER}"
cd "$1"
for archive in annotations/annotations_trainval2017 zips/val2017 zips/train2017; do
    name=$(basename "$archive")
    [[ -e .$name.done ]] && continue
    curl --fail --location --retry 5 --continue-at - --output "$name.zip" "${COCO_URL:-http://images.cocodataset.org}/$archive.zip"
    python3 -m zipfile --extract "$name.zip" .
    touch ".$name.done"
    rm "$name.zip"
done
