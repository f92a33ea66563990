"""Tolerant parsing of JSON, XML and CSV label files, whose records may lack any field or hold the wrong type."""

import codecs
import csv
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ssd.errors import UserError
from ssd.files import decoded, read_bytes, read_text, split_lines

MAX_LABEL_FILE_BYTES = 4 * 2**30
# Thousands separators that can't be decimal marks: 1,000.5 and 1.000,5, and 1 000 or 1'000 with or without decimals.
_WITH_THOUSANDS_SEPARATOR = re.compile(
    r"\s*-?\d{1,3}(?:([.,])\d{3}(?=(?!\1)[.,])|[ '\u2019\xa0\u202f]\d{3})([.,]\d+)?\s*"
)


def read_json(path: Path, title: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse a JSON file, or raise `UserError` if it is invalid. `title` names the label format in messages."""
    try:
        return json.loads(read_text(path, MAX_LABEL_FILE_BYTES), object_hook=object_hook)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. If it was cut short, copy or export it again.") from error
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a {title} file. Export it again.") from None


def read_json_list(path: Path, title: str) -> list[Any]:
    """Parse a JSON file whose top level must be a list. `title` names the label format in messages."""
    if not isinstance(content := read_json(path, title), list):
        raise UserError(f"{path} is not a list with a record for each image, as {title} writes it. Export it again.")
    return content


def _decode_as_declared(content: bytes) -> str | None:
    """Decode XML in the legacy encoding that it declares, or as UTF-8 if an editor has evidently saved it so.

    Return None if the declaration is missing, names a Unicode encoding, or does not fit the content.
    """
    if not (declared := re.match(rb"\s*<\?xml[^>]*encoding\s*=\s*[\"']([\w.-]+)", content)):
        return None
    try:
        encoding = codecs.lookup(declared[1].decode()).name
        # GB18030 is a superset of GB2312 and GBK.
        text = content.decode("gb18030" if encoding in ("gb2312", "gbk") else encoding)
    except (LookupError, UnicodeError):
        return None
    if encoding.startswith("utf"):
        return None
    with suppress(UnicodeDecodeError):
        # One Chinese character's two bytes are often valid UTF-8 too, but only ever as a letter below U+0800.
        has_wide_characters = len(text) < len(content)
        as_utf8 = content.decode()
        if not has_wide_characters or max(as_utf8) >= "\u0800":
            return as_utf8
    return text


def read_xml_bytes(path: Path, limit: int) -> bytes:
    """Return an XML file's content as UTF-8 without a declaration, or as it is if its encoding is unknown."""
    content = read_bytes(path, limit)
    try:
        text = _decode_as_declared(content) or decoded(content).rstrip("\x1a")
    except UnicodeDecodeError:
        return content.lstrip()
    return re.sub(r"\A[\s\ufeff]*(<\?xml[^>]*>)?", "", text, count=1).encode()


def parse_table(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number, from 1, and the stripped cells of each non-empty CSV row.

    After a syntax error, such as a stray quote, that line is parsed alone so that it can't swallow the following rows.
    """
    total_length = sum(map(len, lines))
    if total_length > csv.field_size_limit():  # Label Studio puts all of an image's regions into one cell
        csv.field_size_limit(min(total_length + len(lines), 2**31 - 1))
    done = 0
    while done < len(lines):
        start = done
        rest = (f"{lines[at]}\n" for at in range(done, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if any(cells := list(map(str.strip, row))):
                    yield done + 1, cells
                done = start + reader.line_num
        except csv.Error:
            line = lines[done].replace('"', "") if lines[done].count('"') % 2 else lines[done]
            done += 1
            yield done, [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def read_table(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Read a CSV file and return its rows as `parse_table` yields them."""
    return parse_table(split_lines(read_text(path, MAX_LABEL_FILE_BYTES).replace("\0", "")), delimiter)


def as_dict(value: object) -> dict[str, Any]:
    """Return `value` if it is a dict, and an empty dict otherwise."""
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    """Return `value` if it is a list, and an empty list otherwise."""
    return value if isinstance(value, list) else []


def first_of(record: dict[str, Any], *keys: str) -> Any:
    """Return the value of the first of `keys` that is present and not None, or else None."""
    for key in keys:
        if record.get(key) is not None:
            return record[key]
    return None


@lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    """Normalise a class name: convert it to Unicode NFC, drop NUL characters and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", "").split())


def number(value: object) -> float:
    """Convert a value to float, or to NaN if it is not a number. Text may have a decimal comma or separators."""
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        if isinstance(value, str) and _WITH_THOUSANDS_SEPARATOR.fullmatch(value):
            return number(re.sub(r"(?<=\d)\D", "", value, count=1))
        return math.nan


def is_set(flag: object) -> bool:
    """Return whether a flag in a label file is on: 1, "true" or "yes", in any letter case."""
    return bool(flag) and str(flag).strip().lower() in ("1", "1.0", "true", "yes")
