"""The mark of a data set whose labels a model has made."""

from pathlib import Path

from ssd.data.labels import archives

MODEL_LABELLED = "MODEL_LABELLED"  # a file of this name in the set's folder


def is_model_labelled(data: str) -> bool:
    """`data` is the set's folder, one of its label files, or an archive of it."""
    path = Path(data).expanduser()
    if path.is_dir():
        return (path / MODEL_LABELLED).is_file()
    if path.is_file() and archives.is_archive(path):
        folder = archives.unpacked(path).folder
        return (folder / MODEL_LABELLED).is_file() or any(folder.glob(f"*/{MODEL_LABELLED}"))
    return any((folder / MODEL_LABELLED).is_file() for folder in path.absolute().parents[:2])
