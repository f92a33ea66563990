"""Unpacking a data set's .zip or .tar file into the cache."""

import errno
import gzip
import logging
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from ssd.data.labels.index import MAX_DEPTH
from ssd.data.labels.names import split_of
from ssd.data.labels.cache import byte_limit, filled_once
from ssd.errors import UserError, brief

log = logging.getLogger(__name__)
SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_MEMBERS = 5_000_000
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)


class _Member(NamedTuple):
    name: str
    size: int
    is_folder: bool
    is_plain: bool  # not a link, a device or a pipe
    open: Callable[[], IO[bytes] | Any]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def _zip_members(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if info.flag_bits & _ENCRYPTED:
                raise UserError(f"{path} needs a password. Unpack it yourself, and give the folder.")
            name = info.filename
            if not info.flag_bits & _UTF8_NAME:
                with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
                    name = name.encode("cp437").decode()
            is_link = stat.S_ISLNK(info.external_attr >> 16)
            yield _Member(name, info.file_size, name.endswith(("/", "\\")), not is_link, partial(archive.open, info))


def _tar_members(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            yield _Member(info.name, info.size, info.isdir(), info.isfile(), partial(archive.extractfile, info))
        # tarfile takes a missing or damaged header for the end. Reading on also checks the compression's checksum.
        stream: Any = archive.fileobj
        if stream.tell() < archive.offset + tarfile.BLOCKSIZE or stream.read(2**24).strip(b"\0"):
            raise EOFError("it does not end as a tar file does")


def _parts(member: _Member, path: Path) -> list[str]:
    parts = [part for part in re.split(r"[/\\]", member.name) if part not in ("", ".")]
    if ".." in parts or (parts and re.match(r"[/\\]|[A-Za-z]:", member.name)):
        raise UserError(f"{path} holds {member.name!r}, which would land outside its folder. Pack the data set again.")
    if len(parts) > MAX_DEPTH:
        raise UserError(f"{path} has folders nested over {MAX_DEPTH} deep. Pack a folder further in.")
    return parts


def _write(member: _Member, target: Path, path: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with member.open() as source, target.open("wb") as file:
            shutil.copyfileobj(source, file)
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise UserError(f"{path} uses one name for a file and a folder, at {member.name}. Pack it again.") from None
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise UserError(f"{path} holds a name that is too long, {member.name[:99]}... Shorten it.") from None
    except NotImplementedError as error:
        raise UserError(f"{path}: {brief(error)}. Unpack it yourself, and give the folder.") from error


def _within_limits(members: Iterable[_Member], path: Path) -> Iterator[_Member]:
    total, limit = 0, byte_limit([path])
    for count, member in enumerate(members, 1):
        total += member.size
        if count > MAX_MEMBERS or total > limit:
            excess = f"{MAX_MEMBERS:,} files" if count > MAX_MEMBERS else f"{limit >> 20:,} MiB"
            raise UserError(
                f"{path} unpacks to over {excess}, which is the limit for it. If you trust it, unpack it yourself and "
                "give the folder."
            )
        yield member


def _members(path: Path) -> Iterator[_Member]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if not is_zip:
        return _within_limits(_tar_members(path), path)
    for member in _within_limits(_zip_members(path), path):  # a zip lists its files, so it is refused before any work
        _parts(member, path)
    return _zip_members(path)


def _unpack(path: Path, folder: Path) -> None:
    log.info(f"Unpacking {path} into {folder.parent}, once.")
    links = []
    try:
        for member in _members(path):
            parts = _parts(member, path)
            if member.is_folder or not parts or "__MACOSX" in parts:
                continue
            if member.is_plain:
                _write(member, folder.joinpath(*parts), path)
            else:
                links.append(member.name)
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno and error.filename != str(path):
            raise  # the cache's fault
        raise UserError(
            f"{path} can't be unpacked: {brief(error).rstrip(':')}. If it was cut short, copy or download it again."
        ) from error
    if links:
        log.warning(f"{path}: {len(links):,} links and special files were not unpacked, such as {links[0]}.")


def unpacked(path: Path) -> Path:
    """The folder of the data set in an archive. A single top folder is entered, unless it is a split's."""
    folder = filled_once("archives", [path], partial(_unpack, path))
    inside = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    is_wrapped = len(inside) == 1 and inside[0].is_dir() and not split_of(inside[0].name, plainly=True)
    return inside[0] if is_wrapped else folder
