"""The rows of Hugging Face's Parquet files, and the images in them. Only this file needs pyarrow."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ssd.data.labels.cache import byte_limit, filled_once, safe_name
from ssd.data.labels.formats.parsing import as_dict
from ssd.errors import UserError, brief

log = logging.getLogger(__name__)
_IMAGES_AT_ONCE = 32
BOX_KEYS = ("bbox", "bboxes", "boxes")
CLASS_KEYS = ("category", "categories", "label", "labels", "category_id", "class", "classes", "class_id")
_LABEL_COLUMNS = ("objects", *BOX_KEYS, *CLASS_KEYS, "area", "iscrowd", "width", "height", "file_name")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f'{path} needs pyarrow. Install it with: pip install "ssd-dali[parquet]"') from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{path} can't be read as Parquet: {brief(error)} If it was cut short or is a pointer of Git LFS, "
            "download it again."
        ) from error


def has_boxes(path: Path) -> bool:
    """A file that can't be opened counts too, so that its reader gives the cause."""
    with suppress(UserError), _opened(path) as file:
        return not {"objects", *BOX_KEYS}.isdisjoint(file.schema_arrow.names)
    return True


def features(path: Path) -> Any:
    with _opened(path) as file, suppress(ValueError):
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        return as_dict(as_dict(described).get("info")).get("features")


def _image_column(file: Any) -> tuple[str | None, bool]:
    """The column of images, and whether it has their paths too."""
    leaves = [file.schema.column(at).path for at in range(len(file.schema))]
    columns = [leaf.removesuffix(".bytes") for leaf in leaves if leaf.endswith(".bytes") and leaf.count(".") == 1]
    column = "image" if "image" in file.schema_arrow.names else next(iter(columns), None)
    return column, f"{column}.path" in leaves


def rows(path: Path, with_images: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, with a file name for its image that no other row of the file has. The image is under `image`."""
    taken: set[str] = set()
    with _opened(path) as file:
        image, has_paths = _image_column(file)
        columns = [name for name in _LABEL_COLUMNS if name in file.schema_arrow.names]
        if image and (with_images or has_paths or file.schema_arrow.field(image).type == "string"):
            columns.append(f"{image}.path" if has_paths and not with_images else image)
        for batch in file.iter_batches(_IMAGES_AT_ONCE if with_images else 1024, columns=columns):
            for row in batch.to_pylist():
                row["image"] = row.pop(image, None)
                written = row["image"] if isinstance(row["image"], str) else as_dict(row["image"]).get("path")
                row["file_name"] = written or row.get("file_name")
                name = safe_name(str(row["file_name"] or "")) or f"{safe_name(path.stem)}-{len(taken):06}.jpg"
                while name.casefold() in taken:
                    name = f"{len(taken)}-{name}"
                taken.add(name.casefold())
                yield name, row


def extracted(paths: list[Path]) -> Path:
    """A folder in the cache, with the images of the first file in `0`, those of the second in `1`, and so on."""

    def fill(folder: Path) -> list[str]:
        log.info(f"Taking the images of {paths[0].parent} out into {folder.parent}, once.")
        total, limit = 0, byte_limit(paths)
        for at, path in enumerate(paths):
            (folder / str(at)).mkdir()
            for name, row in rows(path, with_images=True):
                content = row["image"] if isinstance(row["image"], bytes) else as_dict(row["image"]).get("bytes")
                if isinstance(content, bytes):
                    if (total := total + len(content)) > limit:
                        raise UserError(
                            f"{path}: the images come to over {limit >> 20:,} MiB, which is the limit for these "
                            "files. If you trust them, save the data set as an `imagefolder`."
                        )
                    (folder / str(at) / name).write_bytes(content)
        return []

    return filled_once("parquet", paths, fill)[0]
