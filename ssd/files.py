"""Writing files atomically, and reading users' text and YAML safely."""

import glob
import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ssd.errors import UserError, brief

MAX_NAME_BYTES = 255
MAX_TEXT_BYTES = 256 * 2**20
MAX_YAML_BYTES = 4 * 2**20
# How a text in each encoding starts: with a byte order mark, or with the zero bytes of an ASCII character.
_WIDE_ENCODINGS = {
    "utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff", "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-32-be": rb"\0\0", "utf-16-be": rb"\0", "utf-32-le": rb".\0\0\0", "utf-16-le": rb".\0",
}  # fmt: skip


class Stamp(NamedTuple):
    """A file's size, times in nanoseconds and inode, which show that it has changed without reading it."""

    size: int
    modified: int
    changed: int  # the ctime. Unlike the time of modification, no tool can set it back.
    inode: int


@contextmanager
def scratch_for(path: Path, writer: str = "ssd") -> Iterator[Path]:
    """Yield a hidden temporary path beside `path`, and delete any file there when the block ends.

    The same `writer` always gets the same name, so a later try clears away what a killed one left.
    """
    scratch = path.with_name(f".{writer}-{path.name}.partial")
    if len(os.fsencode(scratch.name)) > MAX_NAME_BYTES:
        scratch = path.with_name(f".{writer}-{hashlib.sha256(os.fsencode(path.name)).hexdigest()}.partial")
    try:
        scratch.unlink(missing_ok=True)
        yield scratch
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):
            error.filename = str(path)  # a failed write names no file, and the scratch file means nothing to users
        raise
    finally:
        scratch.unlink(missing_ok=True)


def file_stamp(path: str | os.PathLike[str], follows_links: bool = True) -> Stamp | None:
    """Return a value that changes when the file does, or None if it can't be reached."""
    try:
        status = os.stat(path, follow_symlinks=follows_links)
    except (OSError, ValueError):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def is_scratch(path: Path, writer: str) -> bool:
    """Return whether `path` has the kind of name that `scratch_for` gives to this `writer`."""
    return path.name.startswith(f".{writer}-") and path.name.endswith(".partial")


def flush_to_disk(path: Path) -> None:
    """Make a file's content survive a power cut, with fsync."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def as_bytes(content: str | bytes | memoryview) -> bytes | memoryview:
    """Encode text as UTF-8, escaping what can't be encoded. Bytes are returned as they are."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_atomically(path: Path, content: str | bytes | memoryview, is_cache: bool = False) -> None:
    """Write a file atomically, so that readers see either the old content or the new.

    With `is_cache`, several processes may write it at once, and it is not synced, since it need not survive a power
    cut.
    """
    with scratch_for(path, uuid.uuid4().hex if is_cache else "ssd") as scratch:
        scratch.write_bytes(as_bytes(content))
        if not is_cache:
            flush_to_disk(scratch)
        scratch.replace(path)


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces the cache's `folder` if the block succeeds. The caller must hold its lock."""
    scratch = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)  # left by a process that was killed
    try:
        scratch.mkdir()
        yield scratch
        shutil.rmtree(folder, ignore_errors=True)
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def finite(value: Any) -> Any:
    """Replace NaN and infinity with None, also inside dicts and lists, because JSON can't hold them."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(value: object, indent: int | None = None) -> str:
    """Return strict JSON that ends with a newline. Numbers that are not finite become null."""
    return json.dumps(finite(value), indent=indent, allow_nan=False) + "\n"


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    """Write a value atomically as strict JSON."""
    write_atomically(path, json_line(value, indent))


def matching(pattern: Path) -> list[Path]:
    """Return the path itself if it exists, and otherwise the sorted paths that match it as a glob.

    Only `*` is a wildcard, because file names may contain brackets.
    """
    if pattern.exists():
        return [pattern]
    return sorted(map(Path, glob.glob("*".join(map(glob.escape, str(pattern).split("*"))))))


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Read a file, and raise UserError if it can't be read or has more than `limit` bytes."""
    try:
        size = path.stat().st_size
        if size > limit:
            raise UserError(f"{path} has {size >> 20:,} MiB; the limit for such a file is {limit >> 20:,}. Split it.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check the path and its permissions.") from error


class NotUnicode(UserError):
    """Raised for a text file that is in a legacy code page, or is not text at all."""


def decoded(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 if a byte order mark or the first character's zero bytes show that."""
    encoding = next((name for name, start in _WIDE_ENCODINGS.items() if re.match(start, data, re.S)), "utf-8-sig")
    return data.decode(encoding, errors)


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a text file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    Anything else raises NotUnicode, because an 8-bit code page could only be guessed.
    """
    data = read_bytes(path, limit)
    try:
        return decoded(data).rstrip("\x1a")  # the end-of-file mark of DOS
    except UnicodeDecodeError as error:
        line = max(data.count(end, 0, error.start) for end in (b"\n", b"\r")) + 1
        raise NotUnicode(f"{path}, line {line}: the text's encoding is not Unicode. Save it as UTF-8.") from error


def split_lines(text: str) -> list[str]:
    """Split text at any system's line ends, and drop byte order marks, which concatenated files have in the middle."""
    return re.split(r"\r*\n|[\r\x85\u2028\u2029]", text.replace("\ufeff", ""))


def parse_yaml(text: str, source: object) -> Any:
    """Parse YAML into lists, dicts and strings only. The caller knows each value's type, and converts it.

    Invalid YAML, custom tags and repeated keys raise a UserError that names `source`.
    """
    import yaml  # imported here, since an exported model runs without it

    class TextLoader(yaml.BaseLoader):
        """Leaves every scalar as text, so that `no`, `007` and `1e3` are not retyped."""

        def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
            if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
                raise yaml.MarkedYAMLError(problem=f"the tag {node.tag} is not allowed", problem_mark=node.start_mark)
            if isinstance(node, yaml.MappingNode):
                keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
                if len(set(keys)) < len(keys):
                    twice = next(key for at, key in enumerate(keys) if key in keys[:at])
                    raise yaml.MarkedYAMLError(problem=f"the key {twice} is given twice", problem_mark=node.start_mark)
            return super().construct_object(node, deep)

    try:
        return yaml.load(text, TextLoader)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{place}: not usable YAML: {error.problem}. Correct it.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not YAML: {brief(error)}. Save it as plain text.") from error
    except RecursionError:
        raise UserError(f"{source} is nested too deeply. Flatten it.") from None


def read_yaml(path: Path) -> Any:
    """Read a YAML file as `parse_yaml` does, after turning tabs and no-break spaces into plain spaces.

    Editors indent with tabs, and text copied from a web page has no-break spaces. YAML allows neither as indentation.
    """
    text = "\n".join(split_lines(read_text(path, MAX_YAML_BYTES))).expandtabs()
    return parse_yaml(re.sub(r"(?m)(^|[:,-])[ \xa0]+", lambda gap: gap[0].replace("\xa0", " "), text), path)
