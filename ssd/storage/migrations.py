"""Bringing a checkpoint of an earlier format_version up to today's. Its settings have migrations of their own."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

Content = dict[str, Any]


def _from_version_1(content: Content) -> Content:
    """It had only NVIDIA's extra blocks and anchors, and knew its validation data only by the settings that name it."""
    return content | {
        "spec": content.get("spec", {}) | {"neck": "extras", "anchor_shapes": None},
        "run": content.get("run", {}) | {"validation_settings": ["val_split", "val_sets"]},
    }


def _from_version_2(content: Content) -> Content:
    """It had only NVIDIA's head, and saw every deep image in the full range of its number type."""
    return content | {"spec": content.get("spec", {}) | {"head": "multibox", "pixel_range": "full"}}


def _from_version_3(content: Content) -> Content:
    """It stretched every image, and let only `max_detections` candidates of a class into NMS in every recipe."""
    spec = content.get("spec", {})
    settings = content.get("settings") or content.get("origin", {}).get("training", {}).get("settings", {})
    added = {
        "any_shape": spec.get("head") == "yolox",
        "limits_candidates": settings.get("recipe", "reference") == "reference" and spec.get("head") != "yolox",
        "mirror_invariant": bool(settings.get("flip", True) and settings.get("flip_probability", 1)),
    }
    content = content | {"spec": spec | added}
    if (trained := content.get("trained_images")) is not None:
        from ssd.data.splits.record import (
            record_of_version_3,  # late, since an export's migration needs no more than NumPy
        )

        run = content.get("run", {})
        record = record_of_version_3(trained.numpy(), run.get("held_out", ()), run.get("near_training", ()))
        content |= record.as_checkpoint_keys()
    return content


# From version 1 to 2, and so on.
MIGRATIONS: list[Callable[[Content], Content]] = [_from_version_1, _from_version_2, _from_version_3]
FORMAT_VERSION = len(MIGRATIONS) + 1


def migrate_checkpoint(content: Content) -> Content:
    for migration in MIGRATIONS[content["format_version"] - 1 :]:
        content = migration(content)
    return content | {"format_version": FORMAT_VERSION}


def migrate_export(metadata: Content) -> Content:
    """Give an earlier ONNX export's metadata the keys that it lacks, with the values that held then."""
    added: Content = {"pixel_range": "full"}
    with suppress(AttributeError):
        recipe = metadata.get("training", {}).get("settings", {}).get("recipe", "reference")
        added["limits_candidates"] = recipe == "reference" and metadata.get("head") != "yolox"
    return added | metadata
