"""YOLO's data.yaml: the class names, and where the splits are."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ssd.data.labels.formats.base import Request
from ssd.data.labels.formats.lists import read_class_list
from ssd.data.labels.names import name_key, split_of
from ssd.data.labels.problems import Problems
from ssd.errors import UserError
from ssd.files import MAX_YAML_BYTES, decoded, read_bytes, read_yaml, split_lines

_DESCRIBES = re.compile(r"""(^[^\w\s]{0,4}|[{,]\s*["']?)(names|nc)["']?\s*:""")
_NULLS = ("", "null", "~")


@dataclass(frozen=True)
class Description:
    names: dict[int, str]
    splits: dict[str, list[Path]]
    has_keypoints: bool = False


def _names(listed: Any, path: Path, top: Path | None) -> dict[int, str]:
    if isinstance(listed, str):
        file = _as_written(listed, "", path.parent, top) or _by_its_tail(listed, "", path.parent)
        if file and file.is_file():
            return read_class_list(file)
    if isinstance(listed, list) and all(isinstance(item, dict) for item in listed):  # "- 0: cat"
        listed = {key: name for item in listed for key, name in item.items()}
    if isinstance(listed, list):
        listed = {str(number): name for number, name in enumerate(listed)}
    if not isinstance(listed, dict) or not all(k.isdecimal() and isinstance(v, str) for k, v in listed.items()):
        raise UserError(f"{path}: `names` must be a list of class names, or map numbers to them, as `0: cat`.")
    return dict(sorted((int(number), name) for number, name in listed.items()))


def _as_written(written: str, base: str, home: Path, top: Path | None) -> Path | None:
    """A relative `path:` starts at the file's folder, or at the one above it, where Ultralytics keeps all sets.

    In an archive, whose content lies in `top`, what exists elsewhere on this computer is other data.
    """
    path = os.path.expanduser(PurePosixPath(base.replace("\\", "/"), written.replace("\\", "/")))
    starts = [home, home.parent] if base and not base.startswith(".") else [home]
    places = [start / path for start in starts if os.path.exists(start / path)]
    return next((place for place in places if not top or place.resolve().is_relative_to(top.resolve())), None)


def _by_its_tail(written: str, base: str, home: Path) -> Path | None:
    """Resolve a path from another computer: try its tails under `home`, longest first."""
    path = PurePosixPath(base.replace("\\", "/"), written.replace("\\", "/"))
    parts = [part for part in path.parts if part not in ("/", "..")]
    # A tail must still name the split: `test/images` must not be shortened to `images`.
    split, is_role = split_of("/".join(parts[-2:])), len(name_key(f"{path.name}/x")) == 1
    tails = [
        "/".join(parts[start:]) for start in range(len(parts) - (is_role and len(PurePosixPath(written).parts) > 1))
    ]
    places = [home / tail for tail in tails if split is None or split_of(tail) == split]
    return next((place for place in places if os.path.exists(place)), None)


def _locate_splits(content: dict[str, Any], path: Path, top: Path | None, problems: Problems) -> dict[str, list[Path]]:
    home, base = path.parent, content["path"] if isinstance(content.get("path"), str) else ""
    base = "" if base in _NULLS else base
    listed = [
        (split, written)
        for key, value in content.items()
        if key.isalpha() and (split := split_of(key))
        for written in (value if isinstance(value, list) else [value])
        if isinstance(written, str) and written not in _NULLS
    ]
    exact = {written: _as_written(written, base, home, top) for _, written in listed}
    # Once `path:` has led to another set, the set beside the file must not fill in what that one lacks.
    is_elsewhere = base and any(p and not p.resolve().is_relative_to(home.resolve()) for p in exact.values())
    splits: dict[str, list[Path]] = {}
    for split, written in listed:
        beside = _by_its_tail(written, base, home)
        if not (place := exact[written] or (None if is_elsewhere else beside)):
            problems.add("noted", f"paths in {path.name} that lead nowhere", written)
            continue
        splits.setdefault(split, []).append(place)
        if beside and not beside.samefile(place):
            problems.add("noted", f"namesakes of the paths in {path.name}, not read", os.path.relpath(beside, home))
        elif base and not exact[written]:
            problems.add("repaired", f"splits that are not in `path: {base}`, taken from beside {path.name}", written)
    return splits


def _read(path: Path, top: Path | None, problems: Problems) -> Description:
    content = read_yaml(path)
    if not isinstance(content, dict) or not content.keys() & {"names", "nc"}:
        raise UserError(f"{path} has no `names`. Give the data.yaml of a YOLO data set.")
    names = _names(content.get("names", []), path, top)
    if names and content.get("nc", "") not in ("", str(len(names))):
        raise UserError(f"{path}: `nc` does not agree with the {len(names)} class names. Correct one of them.")
    splits = _locate_splits(content, path, top, problems)
    if splits.get("val") and splits["val"] == splits.get("train"):
        problems.add("repaired", "a validation split that is the training split, replaced by a held-out one", path.name)
        del splits["val"]
    return Description(names, splits, "kpt_shape" in content)


def _describes_data(path: Path) -> bool:
    """A damaged file, or one in a code page, must match too, to be refused and not passed over."""
    is_usual_name = path.stem.lower() in ("data", "dataset")
    if path.stat().st_size > MAX_YAML_BYTES and not is_usual_name:
        return False
    lines = split_lines(decoded(read_bytes(path, MAX_YAML_BYTES), "replace"))
    margin = min((len(line) - len(line.lstrip()) for line in lines if re.match(r"\s*\w", line)), default=0)
    return any(_DESCRIBES.search(line[margin:]) for line in lines)


def describe(request: Request, problems: Problems) -> Description | None:
    index, given = request.index, request.file
    paths = [index.root / path for path in index.files[".yaml"] + index.files[".yml"]]
    paths = [given] if given else list(filter(_describes_data, paths))
    descriptions = {path: _read(path, request.archive_top, problems) for path in paths}
    if not descriptions:
        return None
    # A network's YAML has only `nc`, and another set's has no split that is here.
    ranks = {path: (bool(found.splits), bool(found.names)) for path, found in descriptions.items()}
    best = max(ranks, key=ranks.__getitem__)
    for path in (path for path in paths if descriptions[path] != descriptions[best]):
        if ranks[path] == ranks[best]:
            raise UserError(f"{best} and {path} describe different data. Give the right one as --data.")
        problems.add("noted", f"YAML files that describe less than {best.name}, not read", path.name)
    return descriptions[best]
