"""The label formats, and which of them a folder is in."""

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
from ssd.data.labels.formats.base import LabelFormat, Labels, Request, Source
from ssd.data.labels.formats.sniffing import (
    EXPECTED,
    OTHER_TOOLS_SUFFIXES,
    head,
    other_tools_format,
    spread,
    unknown_text,
)
from ssd.data.labels.index import FolderIndex
from ssd.data.labels.names import name_key
from ssd.errors import UserError
from ssd.files import matching

log = logging.getLogger(__name__)
FORMATS: dict[str, LabelFormat] = {
    name: importlib.import_module(f"{__name__}.{name}").FORMAT for name in typing.get_args(FormatName)
}
# Sets are usually converted to these, with the original left beside them, so they win over the other formats.
_PREFERRED = ("coco", "voc", "yolo")
# VOC and YOLO go by file names. Where another format is there too, some of their files must hold this.
_CONTENT = {
    "voc": re.compile(r"<(\w+:)?annotation[\s>]", re.IGNORECASE),
    "yolo": re.compile(r"(^|[\r\n]) *(\d+(\.0*)?|[^\s:]+)([ \t,;]+-?[01]?[.,]\d+(e-\d+)?){4}"),
}
_OTHER_ARCHIVES = (".gz", ".7z", ".rar")
_NOT_LABELS = re.compile(r"(?i)(^|/)(readme|licen[cs]e|_?classes|notes|requirements)[^/]*$")
# Per-image label files for fewer than this share of the images are strays, where another format is there.
_STRAY_SHARE = 0.25


def _format_of_file(file: Path) -> str | None:
    """A format that knows the content wins over one that goes by the suffix."""
    fitting = {name: format for name, format in FORMATS.items() if file.suffix.lower() in format.file_suffixes}
    known = [name for name, format in fitting.items() if format.recognises and format.recognises(file)]
    return next(iter(known or [name for name, format in fitting.items() if not format.recognises]), None)


def _without(index: FolderIndex, claimed: set[str]) -> FolderIndex:
    rest = copy.copy(index)
    rest.files = defaultdict(list, {key: [p for p in paths if p not in claimed] for key, paths in index.files.items()})
    return rest


def _preferred_files(index: FolderIndex, others: dict[str, list[str]], enough: float) -> dict[str, list[str]]:
    """The files of each preferred format, among those that the other formats have not claimed."""
    rest = _without(index, {path for found in others.values() for path in found}) if others else index
    preferred = {name: found for name in _PREFERRED if (found := FORMATS[name].candidates(rest))}
    most_files = max((len(found) for name, found in others.items() if not FORMATS[name].in_one_file), default=0)

    def is_real(name: str) -> bool:
        if not others or name not in _CONTENT:
            return True
        texts = [text for path in spread(preferred[name], 64) if (text := head(index.root / path))]
        return len(preferred[name]) >= min(enough, most_files) and (not texts or any(map(_CONTENT[name].search, texts)))

    return {name: found for name, found in preferred.items() if is_real(name)}


def _no_labels(index: FolderIndex) -> UserError:
    sample = (index.root / path for suffix in OTHER_TOOLS_SUFFIXES for path in spread(index.files[suffix], 64))
    if refusal := next(filter(None, map(other_tools_format, sample)), None):
        return UserError(refusal)
    packed = [path for paths in index.files.values() for path in paths if path.lower().endswith(archives.SUFFIXES)]
    foreign = [path for suffix in _OTHER_ARCHIVES for path in index.files[suffix]]
    texts = [path for suffix in EXPECTED for path in index.files[suffix] if not _NOT_LABELS.search(path)]
    remedy = "Export one of these, and give its folder as --data."
    if packed or foreign:
        remedy = f"Give {index.root / packed[0]} itself as --data." if packed else f"Unpack {foreign[0]} first."
    elif texts:
        remedy = unknown_text(max((index.root / path for path in spread(texts)), key=lambda path: path.stat().st_size))
    *titles, last_title = (format.title for format in FORMATS.values())
    return UserError(
        f"{index.root} has {len(index.images):,} images and no labels in a known format: {', '.join(titles)} or "
        f"{last_title}. {remedy}"
    )


def _detect(request: Request) -> tuple[str, dict[str, list[str]]]:
    """The format, and the files of each other format that gave way to it."""
    index = request.index
    for file in filter(None, (request.file, *request.split_sources.values())):
        if (file == request.file or file.suffix.lower() == ".json") and (name := _format_of_file(file)):
            return name, {}
    enough = max(_STRAY_SHARE * len(index.images), 2)
    others = {name: found for name in FORMATS if name not in _PREFERRED and (found := FORMATS[name].candidates(index))}
    files = _preferred_files(index, others, enough) or others
    present = list(files)
    if len(present) > 1:
        present = [name for name in present if FORMATS[name].in_one_file or len(files[name]) >= enough] or present
    if len(present) > 1:
        listed = " and ".join(f"{name} ({files[name][0]})" for name in present)
        raise UserError(f"{index.root} holds labels in several formats: {listed}. Choose one with --format.")
    if not present and any(index.files[suffix] for suffix in (".yaml", ".yml")) and not index.images:
        return "yolo", {}  # its data.yaml may point elsewhere
    present = present or [name for name in map(_format_of_file, request.split_sources.values()) if name]
    if not present:
        raise _no_labels(index)
    return present[0], {name: found for name, found in others.items() if name != present[0]}


def _existing(path: str | Path, flag: str, root: Path | None = None) -> Path:
    places = [Path(path).expanduser(), *([root / path] if root else [])]
    if not (found := [place for place in places if place.exists() or (flag.endswith("-split") and matching(place))]):
        raise UserError(f"{flag} {path} does not exist. Check the path, which is taken from {Path.cwd()}.")
    return found[-1].absolute()


def _refuse_other_file(file: Path, named: str) -> None:
    suffix = file.suffix.lower()
    format = _format_of_file(file)
    if (format is None or (format == "coco" and not coco.recognises(file))) and (refusal := other_tools_format(file)):
        raise UserError(refusal)
    if format:
        return
    if suffix in EXPECTED and suffix != ".txt" and not _CONTENT["voc"].search(head(file)):
        raise UserError(unknown_text(file))
    remedy = "Unpack it and give" if suffix in _OTHER_ARCHIVES else "Give"
    raise UserError(f"{named} is no file that labels a whole data set, and no .zip or .tar. {remedy} the set's folder.")


def _opened(place: Path, warnings: list[str]) -> tuple[Path, Path | None]:
    """The place itself or, for an archive, its data set's folder and its top folder."""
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


def read_labels(source: Source, wanted: tuple[str, ...]) -> tuple[Labels, Path]:
    """The labels, and the folder that their paths are relative to."""
    images, format = source.images, source.format
    warnings: list[str] = []
    (root, archive_top), file = _opened(_existing(source.path, source.flag), warnings), None
    if not root.is_dir():
        root, file = root.parent, root
        _refuse_other_file(file, f"{source.flag} {source.path}")
        if root.name.lower() == "annotations":
            root = root.parent
    if images and source.own_images_first and not file and _holds_images(root):
        images = None
    index = FolderIndex(root)
    if images:
        index.scan(_opened(_existing(images, "--images", root), warnings)[0], take_files=False)
    index.scan(root, take_images=not images)
    names_images = file and file.suffix.lower() not in (".yaml", ".yml")
    if names_images and not index.images and name_key(f"{root.name}/x") == ("x",):
        index.scan(root.parent, take_files=False)  # from a folder such as `labels`, the images lie beside it
    index.note_classes(())
    sources = {split: _existing(path, f"--{split}-split", root) for split, path in source.split_sources.items()}
    request = Request(index, file, sources, wanted, source.box_format, source.unlabelled_images, archive_top)
    format, others = _detect(request) if format == "auto" else (format, {})
    passed_over = [f"{found[0]} ({name})" for name, found in others.items()]
    if others and format in _PREFERRED:
        request = replace(request, index=_without(index, {path for found in others.values() for path in found}))
    labels = FORMATS[format].read(request)
    labels.folder = index.root
    may_name_test = "test" in sources or bool(index.files[".yaml"] or index.files[".yml"])
    names = chain(index.images, *index.files.values())
    labels.names_test = may_name_test or any("test" in name.lower() for name in names)
    labels.problems.hints |= dict.fromkeys(warnings)
    labels.problems.add("noted", "labels in another format, not read unless --format names it", passed_over)
    if source.unlabelled_images == "skip" and format != "yolo":
        labels.problems.add("noted", "labels that are not YOLO's, so --unlabelled-images has no effect", source.path)
    if source.box_format != "auto" and not labels.uses_box_format:
        what = "labels that say what their numbers are, so --box-format has no effect"
        labels.problems.add("noted", what, source.path)
    return labels, labels.image_root or index.root
