"""Upgrades of checkpoints and export metadata from earlier formats. ssd/settings/migrations.py upgrades settings."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

Content = dict[str, Any]


def _from_version_1(content: Content) -> Content:
    """Add the neck, the anchors and the settings that identify the validation data.

    Version 1 had only NVIDIA's extra blocks and anchors, and knew its validation data only by the settings that name
    it.
    """
    return content | {
        "spec": content.get("spec", {}) | {"neck": "extras", "anchor_shapes": None},
        "run": content.get("run", {}) | {"validation_settings": ["val_split", "val_sets"]},
    }


def _from_version_2(content: Content) -> Content:
    """Add the head and the pixel range.

    Version 2 had only NVIDIA's head, and scaled every image of more than 8 bits by the full range of its dtype.
    """
    return content | {"spec": content.get("spec", {}) | {"head": "multibox", "pixel_range": "full"}}


def _from_version_3(content: Content) -> Content:
    """Add the spec's fields for input shapes, NMS and mirroring, and convert the record of the split.

    Version 3 stretched every image, and in every recipe let only `max_detections` candidates of a class into NMS.
    """
    spec = content.get("spec", {})
    settings = content.get("settings") or content.get("origin", {}).get("training", {}).get("settings", {})
    added = {
        "any_shape": spec.get("head") == "yolox",
        "limits_candidates": settings.get("recipe", "reference") == "reference" and spec.get("head") != "yolox",
        "mirror_invariant": bool(settings.get("flip", True) and settings.get("flip_probability", 1)),
    }
    content = content | {"spec": spec | added}
    trained = content.get("trained_images")
    if trained is not None:
        # Imported here, because migrating an export's metadata does not need it.
        from ssd.data.splits.record import record_of_version_3

        run = content.get("run", {})
        record = record_of_version_3(trained.numpy(), run.get("held_out", ()), run.get("near_training", ()))
        content |= record.as_checkpoint_keys()
    return content


# The first entry upgrades version 1 to 2, the second 2 to 3, and so on.
MIGRATIONS: list[Callable[[Content], Content]] = [_from_version_1, _from_version_2, _from_version_3]
FORMAT_VERSION = len(MIGRATIONS) + 1


def migrate_checkpoint(content: Content) -> Content:
    """Return a checkpoint's content upgraded from its own `format_version` to the current one."""
    for migration in MIGRATIONS[content["format_version"] - 1 :]:
        content = migration(content)
    return content | {"format_version": FORMAT_VERSION}


def migrate_export(metadata: Content) -> Content:
    """Return an older ONNX export's metadata with its missing keys set to the values that its release implied."""
    added: Content = {"pixel_range": "full"}
    with suppress(AttributeError):
        recipe = metadata.get("training", {}).get("settings", {}).get("recipe", "reference")
        added["limits_candidates"] = recipe == "reference" and metadata.get("head") != "yolox"
    return added | metadata
