"""Interpreting names: which image a path refers to, which split it names, and which classes mirror each other."""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import unquote

from ssd.data.media.images import SUFFIXES, UNREADABLE_SUFFIXES

# Folder names that only say what kind of file is inside, and so don't help to identify an image.
_GENERIC_FOLDERS = {
    "", ".", "..", "images", "image", "imgs", "img", "jpegimages", "labels", "label", "annotations", "annotation",
    "xml", "xmls", "imagesets", "main",
}  # fmt: skip
_SPLIT_WORDS = {
    "train": "train", "training": "train", "trainval": "train", "val": "val", "valid": "val", "validation": "val",
    "minival": "val", "eval": "val", "test": "test", "testing": "test",
}  # fmt: skip
_FILLER_WORDS = _GENERIC_FOLDERS | {"set", "split", "data", "obj", "instances", "coco", "list", "json"}
_LABEL_FILES = (".json", ".jsonl", ".xml", ".csv", ".tsv", ".parquet", ".yaml", ".yml")
IMAGE_ENDINGS = SUFFIXES + UNREADABLE_SUFFIXES
_ENDINGS = re.compile("(?:{})*(?:\\?.*=.*)?$".format("|".join(map(re.escape, (*IMAGE_ENDINGS, ".txt", ".xml")))))
# Label Studio puts a random `1a2b3c4d-` before an upload's name, and `1a2b3c4d__` before that of a download.
TOOL_PREFIX = re.compile(r"^((\d{1,6}-)?(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__))+")  # but not a date
_SIDE = re.compile(r"(?<![a-z])(left|right)(?=(wards?|most|hand(ed)?|turn|arrow|eye|ear|foot|lane)?(?![a-z]))")
_SIDE_LETTER = re.compile(r"(?<![^\W_])[lr](?![^\W_])")


@lru_cache(maxsize=4096)
def split_of(path: str, plainly: bool = False) -> str | None:
    """Return the split ("train", "val" or "test") that a path names, or None. The last component is tried first.

    A clear name, such as `valid` or `instances_val2017`, wins over a loose one, such as `pets_test` or `test_tube`.
    With `plainly`, only clear names count.
    """
    loose = None
    for part in reversed(path.replace("\\", "/").split("/")):
        spaced = re.sub("(?<=[a-z])(?=[A-Z]|set(?![a-z]))", " ", part)
        words = re.findall("[a-z]+", spaced.lower())
        if named := [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]:
            split = "train" if named[-2:] == ["train", "val"] else named[-1]
            if all(word in _SPLIT_WORDS or word in _FILLER_WORDS for word in words):
                return split
            loose = loose or split
    return None if plainly else loose


def folder_of(path: str) -> str:
    """Return the folder of a path with forward slashes, or "" for a bare name."""
    return path.rpartition("/")[0]


def name_key(path: str) -> tuple[str, ...]:
    """Normalise a path for matching: ignore case, Unicode form, URL escapes, extensions and folders like `images`.

    For example, `Train/images/Cat%201.JPG` gives ("train", "cat 1").
    """
    text = unicodedata.normalize("NFC", unquote(path)).casefold().replace("\\", "/").replace("?d=", "/")
    *folders, name = text.strip().split("/")
    return (*(folder for folder in folders if folder not in _GENERIC_FOLDERS), _ENDINGS.sub("", name, count=1))


def _name_of_set(path: str) -> str:
    """Return a data set's name. For a folder such as `labels`, or a label file of no split, it is the parent's."""
    *_, folder, name = ["", *os.path.abspath(os.path.expanduser(path)).split(os.sep)]
    if name.lower() in _GENERIC_FOLDERS or (name.lower().endswith(_LABEL_FILES) and not split_of(name)):
        return folder
    return name


def split_of_set(path: str, among: Sequence[str]) -> str | None:
    """Return the split that a whole data set is named after, as with `valid` or `bees_test.zip`, or None.

    A loose name such as `test_tube` or `my-test-project` counts only if one of the sets `among` is named after the
    training or validation split.
    """
    name = _name_of_set(path)
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name.partition(".")[0])
    is_clear = split_of(name, plainly=True) or (words and split_of(words[-1]))
    is_one_of_several = any(split_of(_name_of_set(other)) in ("train", "val") for other in among)
    split = split_of(name)
    return split if split != "test" or is_clear or is_one_of_several else None


def flipped_classes(classes: Sequence[str]) -> dict[str, str | None]:
    """Map each class that names a side, such as `left_arrow` or `TurnRight`, to its class after a horizontal flip.

    The value is None if there is no class for the other side. Classes that name no side are not in the result.
    """
    words = {name: re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in classes}
    spelt_out = {
        name: _SIDE_LETTER.sub(lambda side: "left" if side[0] == "l" else "right", text) for name, text in words.items()
    }
    # A lone l or r may mean anything, such as a size. They count only where they form a pair, and then in every name.
    swapped = {_SIDE_LETTER.sub(lambda side: "r" if side[0] == "l" else "l", text): text for text in words.values()}
    if any(text != swapped.get(text, text) and len(text) > 1 for text in words.values()):
        words = {name: spelt_out[name] if len(text) > 1 else text for name, text in words.items()}
    by_letters = {re.sub(r"[\W_]", "", text): name for name, text in words.items()}
    mirrored = {
        name: _SIDE.sub(lambda side: "left" if side[1] == "right" else "right", text)
        for name, text in words.items()
        if _SIDE.search(text)
    }
    partners = {name: by_letters.get(re.sub(r"[\W_]", "", text)) for name, text in mirrored.items()}
    return {name: other if other and partners.get(other) == name else None for name, other in partners.items()}
