"""From a label file to values: JSON, XML and tables, whose records may lack anything or hold the wrong type."""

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
_GROUPED = re.compile(r"\s*-?\d{1,3}(?:([.,])\d{3}(?=(?!\1)[.,])|[ '\u2019\xa0\u202f]\d{3})([.,]\d+)?\s*")


def read_json(path: Path, title: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_text(path, MAX_LABEL_FILE_BYTES), object_hook=object_hook)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. If it was cut short, copy or export it again.") from error
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a {title} file. Export it again.") from None


def read_json_list(path: Path, title: str) -> list[Any]:
    if not isinstance(content := read_json(path, title), list):
        raise UserError(f"{path} is not a list with a record for each image, as {title} writes it. Export it again.")
    return content


def _in_declared_encoding(content: bytes) -> str | None:
    """Decode XML as its declaration says, unless that names Unicode, or an editor has plainly saved it as UTF-8."""
    if not (declared := re.match(rb"\s*<\?xml[^>]*encoding\s*=\s*[\"']([\w.-]+)", content)):
        return None
    try:
        encoding = codecs.lookup(declared[1].decode()).name
        text = content.decode("gb18030" if encoding in ("gb2312", "gbk") else encoding)  # which holds the other two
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


def xml_bytes(path: Path, limit: int) -> bytes:
    """Return an XML file's content as UTF-8 without a declaration, or as it is if its encoding is unknown."""
    content = read_bytes(path, limit)
    try:
        text = _in_declared_encoding(content) or decoded(content).rstrip("\x1a")
    except UnicodeDecodeError:
        return content.lstrip()
    return re.sub(r"\A[\s\ufeff]*(<\?xml[^>]*>)?", "", text, count=1).encode()


def parse_table(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, with their line numbers. A stray quote spoils only its own line."""
    if (longest := sum(map(len, lines))) > csv.field_size_limit():  # Label Studio puts an image's regions into one cell
        csv.field_size_limit(min(longest + len(lines), 2**31 - 1))
    done = 0
    while done < len(lines):
        start, rest = done, (f"{lines[at]}\n" for at in range(done, len(lines)))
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
    return parse_table(split_lines(read_text(path, MAX_LABEL_FILE_BYTES).replace("\0", "")), delimiter)


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def first_of(record: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if record.get(key) is not None:
            return record[key]
    return None


@lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", "").split())


def number(value: object) -> float:
    """Parse a number. As text it may have a decimal comma or a thousands separator. NaN if it is not a number."""
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        if isinstance(value, str) and _GROUPED.fullmatch(value):
            return number(re.sub(r"(?<=\d)\D", "", value, count=1))
        return math.nan


def is_set(flag: object) -> bool:
    return bool(flag) and str(flag).strip().lower() in ("1", "1.0", "true", "yes")
