"""Reading JSON whose records may lack anything, or hold the wrong type."""

import json
from pathlib import Path
from typing import Any

from ssd.errors import UserError
from ssd.files import read_text

MAX_LABEL_FILE_BYTES = 4 * 2**30


def read_json_list(path: Path, title: str) -> list[Any]:
    try:
        content = json.loads(read_text(path, MAX_LABEL_FILE_BYTES))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. If it was cut short, copy or export it again.") from error
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a {title} file. Export it again.") from None
    if not isinstance(content, list):
        raise UserError(f"{path} is not a list with a record for each image, as {title} writes it. Export it again.")
    return content


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def first_of(record: dict[str, Any], *keys: str) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)
