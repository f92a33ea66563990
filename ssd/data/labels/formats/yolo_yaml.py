"""Read YOLO's data.yaml, which gives the class names and the location of each split."""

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

_CLASSES_KEY = re.compile(r"""(^[^\w\s]{0,4}|[{,]\s*["']?)(names|nc)["']?\s*:""")
_NULLS = ("", "null", "~")


@dataclass(frozen=True)
class DataYaml:
    """The content of a data.yaml: class names by number, and each split's image folders or list files."""

    names: dict[int, str]
    splits: dict[str, list[Path]]
    has_keypoints: bool = False


def _class_names(listed: Any, path: Path, archive_top: Path | None) -> dict[int, str]:
    """Return the class names by number from the `names` value: a list, a mapping, or the path of a class list."""
    if isinstance(listed, str):
        file = _resolve_literally(listed, "", path.parent, archive_top) or _resolve_by_tail(listed, "", path.parent)
        if file and file.is_file():
            return read_class_list(file)
    if isinstance(listed, list) and all(isinstance(item, dict) for item in listed):  # "- 0: cat"
        listed = {key: name for item in listed for key, name in item.items()}
    if isinstance(listed, list):
        listed = {str(number): name for number, name in enumerate(listed)}
    if not isinstance(listed, dict) or not all(k.isdecimal() and isinstance(v, str) for k, v in listed.items()):
        raise UserError(f"{path}: `names` must be a list of class names, or map numbers to them, as `0: cat`.")
    return dict(sorted((int(number), name) for number, name in listed.items()))


def _resolve_literally(written: str, base: str, yaml_folder: Path, archive_top: Path | None) -> Path | None:
    """Resolve a path in data.yaml literally, and return None if it does not exist.

    `written` is relative to `base`, the value of `path:`. A relative `base` starts at the YAML file's folder
    `yaml_folder` or at its parent, where Ultralytics keeps all data sets. For a data set from an archive, paths outside
    `archive_top` are rejected, because whatever exists there is other data.
    """
    path = os.path.expanduser(PurePosixPath(base.replace("\\", "/"), written.replace("\\", "/")))
    starts = [yaml_folder, yaml_folder.parent] if base and not base.startswith(".") else [yaml_folder]
    places = [start / path for start in starts if os.path.exists(start / path)]
    allowed = (place for place in places if not archive_top or place.resolve().is_relative_to(archive_top.resolve()))
    return next(allowed, None)


def _resolve_by_tail(written: str, base: str, yaml_folder: Path) -> Path | None:
    """Resolve a path from another computer by trying its trailing parts under `yaml_folder`, longest first."""
    path = PurePosixPath(base.replace("\\", "/"), written.replace("\\", "/"))
    parts = [part for part in path.parts if part not in ("/", "..")]
    # A tail must still name the split: `test/images` must not be shortened to `images`.
    split = split_of("/".join(parts[-2:]))
    has_generic_name = len(name_key(f"{path.name}/x")) == 1  # such as `images` or `labels`
    needs_parent = has_generic_name and len(PurePosixPath(written).parts) > 1
    tail_count = len(parts) - 1 if needs_parent else len(parts)
    tails = ["/".join(parts[start:]) for start in range(tail_count)]
    places = [yaml_folder / tail for tail in tails if split is None or split_of(tail) == split]
    return next((place for place in places if os.path.exists(place)), None)


def _locate_splits(
    content: dict[str, Any], path: Path, archive_top: Path | None, problems: Problems
) -> dict[str, list[Path]]:
    """Return the existing paths of each split in the parsed data.yaml, and record missing or ambiguous ones."""
    yaml_folder = path.parent
    base = content["path"] if isinstance(content.get("path"), str) else ""
    base = "" if base in _NULLS else base
    listed: list[tuple[str, str]] = []
    for key, value in content.items():
        if key.isalpha() and (split := split_of(key)):
            values = value if isinstance(value, list) else [value]
            listed += [(split, written) for written in values if isinstance(written, str) and written not in _NULLS]
    exact = {written: _resolve_literally(written, base, yaml_folder, archive_top) for _, written in listed}
    # If `path:` leads to a data set elsewhere, the one beside the YAML file must not supply the splits that it lacks.
    is_elsewhere = base and any(p and not p.resolve().is_relative_to(yaml_folder.resolve()) for p in exact.values())
    splits: dict[str, list[Path]] = {}
    for split, written in listed:
        beside = _resolve_by_tail(written, base, yaml_folder)
        place = exact[written] or (None if is_elsewhere else beside)
        if not place:
            problems.add("noted", f"paths in {path.name} that were not found", written)
            continue
        splits.setdefault(split, []).append(place)
        if beside and not beside.samefile(place):
            problems.add(
                "noted", f"same-named paths beside {path.name}, not read", os.path.relpath(beside, yaml_folder)
            )
        elif base and not exact[written]:
            problems.add("repaired", f"splits that are not in `path: {base}`, taken from beside {path.name}", written)
    return splits


def _read_data_yaml(path: Path, archive_top: Path | None, problems: Problems) -> DataYaml:
    """Parse and validate one data.yaml."""
    content = read_yaml(path)
    if not isinstance(content, dict) or not content.keys() & {"names", "nc"}:
        raise UserError(f"{path} has no `names`. Give the data.yaml of a YOLO data set.")
    names = _class_names(content.get("names", []), path, archive_top)
    if names and content.get("nc", "") not in ("", str(len(names))):
        raise UserError(f"{path}: `nc` does not agree with the {len(names)} class names. Correct one of them.")
    splits = _locate_splits(content, path, archive_top, problems)
    if splits.get("val") and splits["val"] == splits.get("train"):
        problems.add("repaired", "a validation split that is the training split, replaced by a held-out one", path.name)
        del splits["val"]
    return DataYaml(names, splits, "kpt_shape" in content)


def _is_data_yaml(path: Path) -> bool:
    """Return whether a YAML file has a top-level `names` or `nc` key.

    The text is searched without parsing it, so that a damaged or non-Unicode data.yaml is reported and not skipped.
    """
    is_usual_name = path.stem.lower() in ("data", "dataset")
    if path.stat().st_size > MAX_YAML_BYTES and not is_usual_name:
        return False
    lines = split_lines(decoded(read_bytes(path, MAX_YAML_BYTES), "replace"))
    top_level_indent = min((len(line) - len(line.lstrip()) for line in lines if re.match(r"\s*\w", line)), default=0)
    return any(_CLASSES_KEY.search(line[top_level_indent:]) for line in lines)


def load_data_yaml(request: Request, problems: Problems) -> DataYaml | None:
    """Read the YAML file that --data names, or else the folder's most complete one. Return None if there is none."""
    index = request.index
    paths = [index.root / path for path in index.files[".yaml"] + index.files[".yml"]]
    paths = [request.file] if request.file else list(filter(_is_data_yaml, paths))
    descriptions = {path: _read_data_yaml(path, request.archive_top, problems) for path in paths}
    if not descriptions:
        return None
    # A model's YAML file has `nc` but no names, and that of another data set has no split that exists here.
    ranks = {path: (bool(found.splits), bool(found.names)) for path, found in descriptions.items()}
    best = max(ranks, key=ranks.__getitem__)
    for path in (path for path in paths if descriptions[path] != descriptions[best]):
        if ranks[path] == ranks[best]:
            raise UserError(f"{best} and {path} describe different data. Give the right one as --data.")
        problems.add("noted", f"YAML files that describe less than {best.name}, not read", path.name)
    return descriptions[best]
