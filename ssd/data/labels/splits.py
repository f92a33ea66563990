"""A validation split for data that has none."""

import hashlib
import math
import re
from collections import Counter, defaultdict

from ssd.data.labels.formats.base import Entry, Labels
from ssd.data.labels.names import name_key

# Roboflow names the augmented copies of one photo `name_jpg.rf.<hash>`; they must stay in the same split.
_COPY_MARK = re.compile(r"\.rf\.[0-9a-f]+$")


def _lot(name: str, seed: int) -> float:
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode(errors="replace")).digest()[:8], "big") / 2**64


def hold_out(labels: Labels, share: float, seed: int) -> None:
    """A hash of each image's name picks its split, so it stays there when other images are added, removed or moved."""
    with_boxes = set(labels.boxes["entry"].tolist())
    by_lot: dict[float, list[Entry]] = defaultdict(list)
    useful = set()
    keys = [name_key(entry.match.path if entry.match else entry.name) for entry in labels.entries]
    uses = Counter(key[-1] for key in keys)
    for number, (entry, key) in enumerate(zip(labels.entries, keys)):
        if "train" in entry.splits:
            lot = _lot(_COPY_MARK.sub("", "/".join(key[-2:]) if uses[key[-1]] > 1 else key[-1]), seed)
            by_lot[lot].append(entry)
            if number in with_boxes:
                useful.add(lot)
    lots = sorted(useful)
    if len(lots) < 2:
        return
    # In a small set the hashes may be uneven, so make sure that each split gets at least half of its share.
    least_held, least_kept = math.ceil(share * len(lots) / 2), math.ceil((1 - share) * len(lots) / 2)
    limit = min(max(share, math.nextafter(lots[least_held - 1], 1)), lots[-least_kept])
    for lot, entries in by_lot.items():
        for entry in entries if lot < limit else ():
            entry.splits = tuple("val" if split == "train" else split for split in entry.splits)
