"""--write-labels."""

import logging
import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ssd.console import track
from ssd.data.catalog import Catalog
from ssd.data.labels.cache import folder_in_cache
from ssd.data.labels.model_labels import MODEL_LABELLED, marks_text
from ssd.data.labels.writers import WRITERS, inner_name, refuse_shared_stems
from ssd.errors import UserError
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def _with_copied_images(catalog: Catalog, target: Path, folder: RunFolder) -> Catalog:
    names = [inner_name(catalog, image) for image in range(len(catalog))]
    for image, name in enumerate(track(names, len(names), "Copying images")):
        with folder.replacing(target / name) as scratch:
            shutil.copyfile(catalog.path(image), scratch)
    return replace(catalog, root=str(target), files=np.array([os.fsencode(name) for name in names]))


def write_labels(
    splits: Mapping[str, Catalog], format: str, folder: RunFolder, *, is_merged: bool = False, model_note: str = ""
) -> Path:
    """`model_note` is written into the files if some boxes are a model's. Returns their folder."""
    model_note = model_note if any(part.by_model.any() for part in splits.values()) else ""
    if any(any(part.unlabelled) for part in splits.values()):
        raise UserError(
            "--write-labels would lose something: some classes are labelled in only some of the merged sets, and no "
            "label file can say so. Train on the sets as they are, by giving them all to --data. If those classes do "
            "not occur in the other sets' images, add --unlabelled-classes background."
        )
    refuse_shared_stems((inner_name(part, image) for part in splits.values() for image in range(len(part))), format)
    in_use = (part.path(image) for part in splits.values() for image in range(len(part)))
    labels = folder.empty_subfolder("labels", in_use)
    if model_note:  # first, so that an interrupted set has it too
        folder.write(labels / MODEL_LABELLED, "".join(marks_text(splits.values(), model_note)))
    images = os.path.commonpath([catalog.root for catalog in splits.values()])
    flags = ["--data", str(labels), "--images", images]
    paths = (Path(catalog.path(image)) for catalog in splits.values() for image in range(len(catalog)))
    cache = folder_in_cache("").resolve()
    if is_merged or any(path.is_relative_to(cache) for path in paths):  # no folder of the user's holds just these
        splits = {name: _with_copied_images(part, labels / "images" / name, folder) for name, part in splits.items()}
        flags = flags[:2]
    for name, pieces in WRITERS[format](splits, model_note):
        with (
            folder.replacing(labels / name) as scratch,
            scratch.open("w", encoding="utf-8", errors="surrogateescape") as file,
        ):
            file.writelines(pieces)
    log.info(f"Wrote the labels as {format}. To use them: {shlex.join(flags)}")
    return labels
