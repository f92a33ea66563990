"""From a label file to values: JSON, XML and tables, whose records may lack anything or hold the wrong type."""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ssd.errors import UserError
from ssd.files import NotUnicode, read_bytes, read_text, split_lines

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


def xml_bytes(path: Path, limit: int) -> bytes:
    """Editors change a file's encoding and leave its declaration, so that counts only if the text is not Unicode."""
    try:
        return re.sub(r"\A[\s\ufeff]*(<\?xml[^>]*>)?", "", read_text(path, limit), count=1).encode()
    except NotUnicode:
        return read_bytes(path, limit).lstrip()


def parse_table(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, with their line numbers. A stray quote spoils only its own line."""
    csv.field_size_limit(2**31 - 1)  # Label Studio puts all of an image's regions into one cell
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
