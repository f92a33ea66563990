"""Interpreting paths: which image a path refers to, and which split it names."""

import re
import unicodedata
from functools import lru_cache
from urllib.parse import unquote

from ssd.data.media.images import SUFFIXES, UNREADABLE_SUFFIXES

# Folder names that only say what kind of file is inside, and so don't help to identify an image.
_ROLES = {
    "", ".", "..", "images", "image", "imgs", "img", "jpegimages", "labels", "label", "annotations", "annotation",
    "xml", "xmls", "imagesets", "main",
}  # fmt: skip
_SPLIT_WORDS = {
    "train": "train", "training": "train", "trainval": "train", "val": "val", "valid": "val", "validation": "val",
    "minival": "val", "eval": "val", "test": "test", "testing": "test",
}  # fmt: skip
_FILLERS = _ROLES | {"set", "split", "data", "obj", "instances", "coco", "list", "json"}
IMAGE_ENDINGS = SUFFIXES + UNREADABLE_SUFFIXES
_ENDINGS = re.compile("(?:{})*(?:\\?.*=.*)?$".format("|".join(map(re.escape, (*IMAGE_ENDINGS, ".txt", ".xml")))))
# Label Studio puts a random `1a2b3c4d-` before an upload's name, and `1a2b3c4d__` before that of a download.
TOOL_PREFIX = re.compile(r"^((\d{1,6}-)?(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__))+")  # but not a date


@lru_cache(maxsize=4096)
def split_of(path: str, plainly: bool = False) -> str | None:
    """The split that a path names, searching from its last component to its first.

    A clear name, such as `valid` or `instances_val2017`, wins over a loose one, such as `pets_test` or `test_tube`.
    With `plainly`, only clear names count.
    """
    loose = None
    for part in reversed(path.replace("\\", "/").split("/")):
        spaced = re.sub("(?<=[a-z])(?=[A-Z]|set(?![a-z]))", " ", part)
        words = re.findall("[a-z]+", spaced.lower())
        if named := [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]:
            split = "train" if named[-2:] == ["train", "val"] else named[-1]
            if all(word in _SPLIT_WORDS or word in _FILLERS for word in words):
                return split
            loose = loose or split
    return None if plainly else loose


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_key(path: str) -> tuple[str, ...]:
    """Normalise a path for matching: ignore case, Unicode form, URL escapes, extensions and folders like `images`."""
    text = unicodedata.normalize("NFC", unquote(path)).casefold().replace("\\", "/").replace("?d=", "/")
    *folders, name = text.strip().split("/")
    return (*(folder for folder in folders if folder not in _ROLES), _ENDINGS.sub("", name, count=1))
