"""Detect the label format of a data set and read its labels.

Each name in `FormatName` is a module of this package that defines `FORMAT`, a `LabelFormat`. The other modules are
helpers that the readers share. The entry point is `read_labels`.
"""

import copy
import importlib
import logging
import re
import typing
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ssd.choices import FormatName
from ssd.data.labels import archives
from ssd.data.labels.formats import coco
from ssd.data.labels.formats.base import LabelFormat, Labels, LabelSource, Request
from ssd.data.labels.formats.sniffing import (
    EXPECTED_CONTENT,
    OTHER_TOOLS_SUFFIXES,
    read_head,
    sample_evenly,
    unknown_format_message,
    unsupported_format_message,
)
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import name_key
from ssd.errors import UserError
from ssd.files import matching

log = logging.getLogger(__name__)
FORMATS: dict[str, LabelFormat] = {
    name: importlib.import_module(f"{__name__}.{name}").FORMAT for name in typing.get_args(FormatName)
}
# These win over other formats, because data sets are usually converted to them with the original labels left in place.
_PREFERRED = ("coco", "voc", "yolo")
# VOC and YOLO files are found by name alone. If another format is present too, some must also match these patterns.
_CONTENT_PATTERNS = {
    "voc": re.compile(r"<(\w+:)?annotation[\s>]", re.IGNORECASE),
    "yolo": re.compile(r"(^|[\r\n]) *(\d+(\.0*)?|[^\s:]+)([ \t,;]+-?[01]?[.,]\d+(e-\d+)?){4}"),
}
_OTHER_ARCHIVES = (".gz", ".7z", ".rar")
_NOT_LABELS = re.compile(r"(?i)(^|/)(readme|licen[cs]e|_?classes|notes|requirements)[^/]*$")
# If several formats are present, one whose per-image files cover less than this share of the images is ignored.
_STRAY_SHARE = 0.25


def _format_of_file(file: Path) -> str | None:
    """Return the name of a single label file's format, or None.

    A format that recognises the file's content wins over one that only accepts its suffix.
    """
    fitting = {name: format for name, format in FORMATS.items() if file.suffix.lower() in format.file_suffixes}
    by_content = [name for name, format in fitting.items() if format.recognises and format.recognises(file)]
    by_suffix_only = [name for name, format in fitting.items() if not format.recognises]
    return next(iter(by_content or by_suffix_only), None)


def _index_without(index: FolderIndex, claimed: set[str]) -> FolderIndex:
    """Return a shallow copy of the index that omits the `claimed` files."""
    rest = copy.copy(index)
    rest.files = defaultdict(list, {key: [p for p in paths if p not in claimed] for key, paths in index.files.items()})
    return rest


def _preferred_files(index: FolderIndex, others: dict[str, list[str]], min_files: float) -> dict[str, list[str]]:
    """Return the files of each preferred format, among those that the `others` formats have not claimed.

    `min_files` is the number of per-image label files that is too large to be a few stray files.
    """
    rest = _index_without(index, {path for found in others.values() for path in found}) if others else index
    preferred = {name: found for name in _PREFERRED if (found := FORMATS[name].candidates(rest))}
    most_files = max((len(found) for name, found in others.items() if not FORMATS[name].in_one_file), default=0)

    def is_convincing(name: str) -> bool:
        if not others or name not in _CONTENT_PATTERNS:
            return True
        texts = [text for path in sample_evenly(preferred[name], 64) if (text := read_head(index.root / path))]
        has_enough_files = len(preferred[name]) >= min(min_files, most_files)
        return has_enough_files and (not texts or any(map(_CONTENT_PATTERNS[name].search, texts)))

    return {name: found for name, found in preferred.items() if is_convincing(name)}


def _no_labels_error(index: FolderIndex) -> UserError:
    """Build the error for a folder without readable labels, with the most specific advice that its files allow."""
    sample = (index.root / path for suffix in OTHER_TOOLS_SUFFIXES for path in sample_evenly(index.files[suffix], 64))
    if refusal := next(filter(None, map(unsupported_format_message, sample)), None):
        return UserError(refusal)
    supported_archives = [
        path for paths in index.files.values() for path in paths if path.lower().endswith(archives.SUFFIXES)
    ]
    other_archives = [path for suffix in _OTHER_ARCHIVES for path in index.files[suffix]]
    texts = [path for suffix in EXPECTED_CONTENT for path in index.files[suffix] if not _NOT_LABELS.search(path)]
    remedy = "Export one of these, and give its folder as --data."
    if supported_archives:
        remedy = f"Give {index.root / supported_archives[0]} itself as --data."
    elif other_archives:
        remedy = f"Unpack {other_archives[0]} first."
    elif texts:
        largest = max((index.root / path for path in sample_evenly(texts)), key=lambda path: path.stat().st_size)
        remedy = unknown_format_message(largest)
    *titles, last_title = (format.title for format in FORMATS.values())
    return UserError(
        f"{index.root} has {len(index.images):,} images and no labels in a known format: {', '.join(titles)} or "
        f"{last_title}. {remedy}"
    )


def _detect_format(request: Request) -> tuple[str, dict[str, list[str]]]:
    """Return the name of the data set's format, and the files of each non-preferred format that lost to it.

    Raise `UserError` if there are no labels, or if several formats are equally likely.
    """
    index = request.index
    for file in filter(None, (request.file, *request.split_sources.values())):
        if (file == request.file or file.suffix.lower() == ".json") and (name := _format_of_file(file)):
            return name, {}
    min_files = max(_STRAY_SHARE * len(index.images), 2)
    others = {name: found for name in FORMATS if name not in _PREFERRED and (found := FORMATS[name].candidates(index))}
    files = _preferred_files(index, others, min_files) or others
    present = list(files)
    if len(present) > 1:
        present = [name for name in present if FORMATS[name].in_one_file or len(files[name]) >= min_files] or present
    if len(present) > 1:
        listed = " and ".join(f"{name} ({files[name][0]})" for name in present)
        raise UserError(f"{index.root} holds labels in several formats: {listed}. Choose one with --format.")
    if not present and any(index.files[suffix] for suffix in (".yaml", ".yml")) and not index.images:
        return "yolo", {}  # its data.yaml may point elsewhere
    present = present or [name for name in map(_format_of_file, request.split_sources.values()) if name]
    if not present:
        raise _no_labels_error(index)
    return present[0], {name: found for name, found in others.items() if name != present[0]}


def _existing_path(path: str | Path, flag: str, root: Path | None = None) -> Path:
    """Return the absolute form of the path given with `flag`, or raise `UserError` if it does not exist.

    A relative path is looked up in `root` first, then in the working directory. The split flags also accept wildcards.
    """
    places = [Path(path).expanduser()]
    if root:
        places.append(root / path)
    allows_wildcards = flag.endswith("-split")
    found = [place for place in places if place.exists() or (allows_wildcards and matching(place))]
    if not found:
        raise UserError(f"{flag} {path} does not exist. Check the path, which is taken from {Path.cwd()}.")
    return found[-1].absolute()


def _check_label_file(file: Path, argument: str) -> None:
    """Raise `UserError` unless `file` is a label file that may be given in place of the data set's folder."""
    suffix = file.suffix.lower()
    format = _format_of_file(file)
    if (format is None or (format == "coco" and not coco.recognises(file))) and (
        refusal := unsupported_format_message(file)
    ):
        raise UserError(refusal)
    if format:
        return
    if suffix in EXPECTED_CONTENT and suffix != ".txt" and not _CONTENT_PATTERNS["voc"].search(read_head(file)):
        raise UserError(unknown_format_message(file))
    remedy = "Unpack it and give" if suffix in _OTHER_ARCHIVES else "Give"
    raise UserError(
        f"{argument} is neither a label file for a whole data set nor a .zip or .tar. {remedy} the set's folder."
    )


def _unpack_if_archive(place: Path, warnings: list[str]) -> tuple[Path, Path | None]:
    """Unpack `place` if it is an archive, and return the data set's folder and the archive's top folder.

    Any other path gives `(place, None)`. Warnings from unpacking are logged and appended to `warnings`.
    """
    if not archives.is_archive(place):
        return place, None
    content = archives.unpacked(place)
    for warning in content.warnings:
        log.warning(warning)
    warnings += content.warnings
    return content.folder, content.top


def _holds_images(folder: Path) -> bool:
    index = FolderIndex(folder)
    index.scan(folder, take_files=False)
    return bool(index.images)


def read_labels(source: LabelSource, wanted: tuple[str, ...]) -> tuple[Labels, Path]:
    """Read a data set's labels from a folder, an archive or a label file, detecting the format if it is "auto".

    `wanted` names the splits that the caller needs; a reader may skip the files of the others. Return the labels and
    the folder that their images' paths are relative to.
    """
    images = source.images
    warnings: list[str] = []
    root, archive_top = _unpack_if_archive(_existing_path(source.path, source.flag), warnings)
    file = None
    if not root.is_dir():
        file = root
        root = file.parent
        _check_label_file(file, f"{source.flag} {source.path}")
        if root.name.lower() == "annotations":
            root = root.parent
    if images and source.own_images_first and not file and _holds_images(root):
        images = None
    index = FolderIndex(root)
    if images:
        image_folder, _ = _unpack_if_archive(_existing_path(images, "--images", root), warnings)
        index.scan(image_folder, take_files=False)
    index.scan(root, take_images=not images)
    file_lists_images = file and file.suffix.lower() not in (".yaml", ".yml")
    if file_lists_images and not index.images and name_key(f"{root.name}/x") == ("x",):
        index.scan(root.parent, take_files=False)  # `root` has a name such as `labels`, so the images are beside it
    index.note_classes(())
    sources = {split: _existing_path(path, f"--{split}-split", root) for split, path in source.split_sources.items()}
    request = Request(index, file, sources, wanted, source.box_format, source.unlabelled_images, archive_top)
    format, others = _detect_format(request) if source.format == "auto" else (source.format, {})
    ignored_labels = [f"{found[0]} ({name})" for name, found in others.items()]
    if others and format in _PREFERRED:
        request = replace(request, index=_index_without(index, {path for found in others.values() for path in found}))
    labels = FORMATS[format].read(request)
    labels.folder = index.root
    may_name_test = "test" in sources or bool(index.files[".yaml"] or index.files[".yml"])
    names = chain(index.images, *index.files.values())
    labels.may_have_test_split = may_name_test or any("test" in name.lower() for name in names)
    labels.problems.hints |= dict.fromkeys(warnings)
    labels.problems.add("noted", "labels in another format, not read unless --format names it", ignored_labels)
    if source.unlabelled_images == "skip" and format != "yolo":
        labels.problems.add("noted", "labels that are not YOLO's, so --unlabelled-images has no effect", source.path)
    if source.box_format != "auto" and not labels.uses_box_format:
        what = "labels that state their own box format, so --box-format has no effect"
        labels.problems.add("noted", what, source.path)
    return labels, labels.image_root or index.root
