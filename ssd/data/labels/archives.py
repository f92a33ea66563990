"""Unpacking a data set's .zip or .tar file into the cache."""

import errno
import gzip
import logging
import lzma
import os
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ssd.data.labels.cache import byte_limit, cached_folder
from ssd.data.labels.index import MAX_DEPTH
from ssd.data.labels.names import split_of
from ssd.errors import UserError, brief

log = logging.getLogger(__name__)
SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_MEMBERS = 5_000_000
_UTF8_NAME = 0x800  # a flag bit of a zip member
_ENCRYPTED = 0x1  # another such bit
_MAX_LINK_BYTES = 4096
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
)


class Unpacked(NamedTuple):
    """The location of an unpacked archive, and the warnings from unpacking it."""

    folder: Path  # the data set's folder: `top`, or the single folder inside it
    top: Path  # the folder into which the archive was unpacked
    warnings: list[str]


class _Member(NamedTuple):
    """A file, link or special file in an archive. Folders are not listed."""

    name: str  # checked, and with forward slashes
    size: int
    extract: Callable[[Path], object] | None  # None for a link, a device or a pipe
    link: str = ""  # a link's target, relative to the archive's root
    has_legacy_name: bool = False


def is_archive(path: Path) -> bool:
    """Return whether `path` is an existing file with a .zip or .tar suffix, compressed or not."""
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def _checked_name(name: str, path: Path) -> str:
    """Return a member's name with forward slashes. Refuse one that escapes the folder or is nested too deep."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    if ".." in parts or (parts and re.match(r"[/\\]|[A-Za-z]:", name)):
        raise UserError(f"{path} holds {name!r}, which would land outside its folder. Pack the data set again.")
    if len(parts) > MAX_DEPTH:
        raise UserError(f"{path} has folders nested over {MAX_DEPTH} deep. Pack a folder further in.")
    return "/".join(parts)


def _zip_members(archive: zipfile.ZipFile, path: Path) -> Iterator[_Member]:
    for info in archive.infolist():
        if info.flag_bits & _ENCRYPTED:
            raise UserError(f"{path} needs a password. Unpack it yourself, and give the folder.")
        name = info.filename
        is_legacy = False
        if not info.flag_bits & _UTF8_NAME and name == info.orig_filename:
            try:  # macOS writes UTF-8 without saying so
                name = name.encode("cp437").decode()
            except UnicodeError:
                is_legacy = True
        info.filename = _checked_name(name, path)
        if stat.S_ISLNK(info.external_attr >> 16) and info.file_size <= _MAX_LINK_BYTES:
            link = os.path.join(os.path.dirname(info.filename), os.fsdecode(archive.read(info)))
            yield _Member(info.filename, 0, None, link)
        elif not name.endswith(("/", "\\")):
            yield _Member(info.filename, info.file_size, partial(archive.extract, info), has_legacy_name=is_legacy)


def _tar_members(archive: tarfile.TarFile, path: Path) -> Iterator[_Member]:
    archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.10.12 and 3.11.4 on
    for info in archive:
        info.name = _checked_name(info.name, path)
        is_legacy = bool(re.search("[\\udc80-\\udcff]", info.name))
        if info.isfile():
            extract = partial(archive.extract, info, set_attrs=False)
            yield _Member(info.name, info.size, extract, has_legacy_name=is_legacy)
        elif not info.isdir():
            start = os.path.dirname(info.name) if info.issym() else ""
            yield _Member(info.name, 0, None, info.linkname and os.path.join(start, info.linkname))
    # tarfile takes a missing or damaged header for the end. Reading on also checks the compression's checksum.
    stream: Any = archive.fileobj
    if stream.tell() < archive.offset + tarfile.BLOCKSIZE or stream.read(2**24).strip(b"\0"):
        raise EOFError("it does not end as a tar file does")


def _within_limits(members: Iterable[_Member], path: Path) -> Iterator[_Member]:
    """Yield the members except macOS metadata, and stop a decompression bomb by its file count or total size."""
    total = 0
    limit = byte_limit([path])
    for count, member in enumerate(members, 1):
        total += member.size
        if count > MAX_MEMBERS or total > limit:
            excess = f"{MAX_MEMBERS:,} files" if count > MAX_MEMBERS else f"{limit >> 20:,} MiB"
            raise UserError(
                f"{path} unpacks to over {excess}, which is the limit for it. If you trust it, unpack it yourself and "
                "give the folder."
            )
        if member.name and "__MACOSX" not in member.name.split("/"):
            yield member


def _members(path: Path) -> Iterator[_Member]:
    """Yield the checked members of a zip or tar file. The type is detected from the content, not the suffix."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK" and not tarfile.is_tarfile(path)  # a tar starts with its first member's name
    if is_zip:
        with zipfile.ZipFile(path) as zipped:  # a zip has an index, so all of it is checked before extracting
            yield from list(_within_limits(_zip_members(zipped, path), path))
    else:
        with tarfile.open(path) as tarred:
            yield from _within_limits(_tar_members(tarred, path), path)


def _extract(extract: Callable[[Path], object], name: str, folder: Path, path: Path) -> None:
    """Extract one member into `folder`, and report faults of the archive at `path` as user errors."""
    try:
        extract(folder)
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise UserError(f"{path} uses one name for a file and a folder, at {name}. Pack it again.") from None
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise UserError(f"{path} holds a name that is too long, {name[:99]}... Shorten it.") from None
    except NotImplementedError as error:
        raise UserError(f"{path}: {brief(error)}. Unpack it yourself, and give the folder.") from error


def _make_link(member: _Member, folder: Path) -> bool:
    """Create a symbolic link if it stays inside the archive's folder, and return whether that succeeded.

    Links are created after all files, so that nothing is ever written through one.
    """
    top = folder.resolve()
    place, target = (Path(os.path.realpath(top / name)) for name in (member.name, member.link))
    if not (member.link and place.is_relative_to(top) and target.is_relative_to(top)):
        return False
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        if place != target:  # tar stores a file that it is given twice as a link to itself
            place.symlink_to(os.path.relpath(target, place.parent))
    except OSError:
        return False
    return True


def _unpack(path: Path, folder: Path) -> list[str]:
    """Unpack the archive at `path` into `folder`, and return the warnings."""
    log.info(f"Unpacking {path} into {folder.parent}.")
    links, legacy_names = [], []
    try:
        for member in _members(path):
            if member.has_legacy_name:
                legacy_names.append(member.name)
            if member.extract:
                _extract(member.extract, member.name, folder, path)
            else:
                links.append(member)
    except (*_CORRUPTION_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno and error.filename != str(path):
            raise  # writing to the cache failed, so the archive is not to blame
        raise UserError(
            f"{path} can't be unpacked: {brief(error).rstrip(':')}. If it was cut short, copy or download it again."
        ) from error
    warnings = []
    if lost := [member.name for member in links if not _make_link(member, folder)]:
        warnings.append(f"{len(lost):,} special files and links to other places were not unpacked, such as {lost[0]}.")
    if legacy_names:
        warnings.append(
            f"{len(legacy_names):,} names are in a legacy encoding and may be garbled, such as {legacy_names[0]!r}. If "
            "labels miss their images, pack it with UTF-8 names, or unpack it yourself and give the folder."
        )
    return warnings


def unpacked(path: Path) -> Unpacked:
    """Unpack an archive into the cache, unless it is there already, and return its location.

    If it holds a single folder, that is the data set's folder, unless it is named after a split.
    """
    top, warnings = cached_folder("archives", [path], partial(_unpack, path))
    inside = [entry for entry in top.iterdir() if not entry.name.startswith(".")]
    is_wrapped = len(inside) == 1 and inside[0].is_dir() and not split_of(inside[0].name, plainly=True)
    return Unpacked(inside[0] if is_wrapped else top, top, [f"{path}: {warning}" for warning in warnings])
