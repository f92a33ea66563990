"""For the formats whose label files can hold the images themselves."""

from collections.abc import Mapping
from pathlib import Path

from ssd.data.labels.formats.base import Labels
from ssd.data.labels.index import Match


def move_to_cache(labels: Labels, root: Path, cache: Path, embedded: Mapping[int, str]) -> None:
    """Point the `embedded` entries at their paths in `cache`. Any other images stay where they are, below `root`."""
    is_mixed = any(entry.match and at not in embedded for at, entry in enumerate(labels.entries))
    labels.image_root = root if is_mixed else cache
    for at, path in embedded.items():
        labels.entries[at].match = Match((cache / path).as_posix() if is_mixed else path, ())
