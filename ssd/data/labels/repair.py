"""Convert labelled boxes to pixels of the upright image. Bad boxes are repaired or left out, or the set is refused."""

from dataclasses import dataclass

import numpy as np

from ssd.boxes import area
from ssd.data.labels.formats.base import SPLITS, Labels
from ssd.data.labels.problems import TOLERATED_LOSSES
from ssd.data.media.images import Header
from ssd.errors import UserError

_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
# For each orientation: the axes that are mirrored, after any swap.
_MIRRORED = {2: [0], 3: [0, 1], 4: [1], 6: [0], 7: [0, 1], 8: [1]}
_TURNED = "images labelled without their EXIF rotation, their boxes turned"
MIN_SIDE = 0.01  # pixels
ROUNDING = 1.0  # a box that crosses the image's edge by at most this many pixels is clipped silently


@dataclass
class BoxTable:
    entries: np.ndarray
    labels: np.ndarray  # from 0; -1 is unknown
    corners: np.ndarray
    areas: np.ndarray
    kinds: np.ndarray

    @classmethod
    def of(cls, labels: Labels) -> "BoxTable":
        boxes = labels.boxes
        entries, positions = boxes["entry"].astype(int), boxes["label"].astype(int)
        return cls(entries, positions, boxes["corners"], boxes["area"], boxes["kind"].astype(np.uint8))

    def rows(self, chosen: np.ndarray) -> "BoxTable":
        return BoxTable(*(column[chosen] for column in vars(self).values()))


def _same_shape(a: tuple[float, float], b: tuple[float, float]) -> bool:
    """Whether two sizes have the same aspect ratio, allowing for a pixel of rounding in each."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= max(*a, *b) + 0.005 * a[0] * b[1]


def _frames(labels: Labels, headers: list[Header], table: BoxTable) -> tuple[np.ndarray, np.ndarray]:
    """For each entry: the image size that its coordinates refer to, and the EXIF rotation still to apply to them."""
    frames, turns = np.ones((len(headers), 2)), np.ones(len(headers), int)
    if labels.fractions:
        return frames, turns
    reach = np.zeros((len(headers), 2))
    np.fmax.at(reach, table.entries, table.corners[:, 2:])
    for at, (entry, header) in enumerate(zip(labels.entries, headers)):
        if entry.fault or not entry.splits:
            continue
        real, declared, sideways = (header.width, header.height), entry.size, header.orientation in _SIDEWAYS
        if not (0 < declared[0] < np.inf and 0 < declared[1] < np.inf):
            fits_only_stored = sideways and (reach[at] > np.add(real, 2)).any() and (reach[at] <= real[::-1]).all()
            declared = real[::-1] if fits_only_stored else real
        frames[at] = declared
        if declared == real:
            continue
        place = f"{entry.name} ({declared[0]:g} x {declared[1]:g} in the labels, {real[0]} x {real[1]} on disk)"
        if (reach[at] > np.multiply(declared, 1.1)).any() and (reach[at] <= np.add(real, 2)).all():
            frames[at] = real
            labels.problems.add("repaired", "images whose boxes fit only their real size, taken as they are", place)
        elif _same_shape(declared, real):
            labels.problems.add("repaired", "images resized after labelling, their boxes scaled", place)
        elif sideways and _same_shape(declared[::-1], real):
            turns[at] = header.orientation
            labels.problems.add("repaired", _TURNED, place)
        else:
            entry.fault = (
                f"it is {real[0]} x {real[1]} but was labelled as {declared[0]:g} x {declared[1]:g}, so it may have "
                "been turned, cropped or stretched"
            )
    _turn_like_the_others(labels, headers, reach, frames, turns)
    return frames, turns


def _turn_like_the_others(
    labels: Labels, headers: list[Header], reach: np.ndarray, frames: np.ndarray, turns: np.ndarray
) -> None:
    """The size of an upside-down, mirrored or square photo can't show whether EXIF was applied. The others' can."""
    some_ignored, some_applied, doubtful = bool((turns > 1).any()), False, []
    for at, (entry, header) in enumerate(zip(labels.entries, headers)):
        if entry.fault or not entry.splits or header.orientation == 1 or turns[at] > 1:
            continue
        stored = header.height, header.width
        shows_upright = min(entry.size) > 0 or (reach[at] > np.add(stored, 2)).any()
        if header.orientation in _SIDEWAYS and shows_upright and not _same_shape(frames[at], stored):
            some_applied = True
        elif reach[at].any():
            doubtful.append(at)
    names = [labels.entries[at].name for at in doubtful]
    if some_ignored and not some_applied:
        labels.problems.add("repaired", _TURNED, names)
        for at in doubtful:
            turns[at] = headers[at].orientation
            if turns[at] in _SIDEWAYS and not min(labels.entries[at].size) > 0:
                frames[at] = headers[at].height, headers[at].width
    elif some_ignored or not some_applied:
        labels.problems.add("noted", "images whose boxes may lack their EXIF rotation, taken as upright", names)


def _refuse_wrong_units(labels: Labels, table: BoxTable, sizes: np.ndarray) -> None:
    sources, numbers = np.unique([entry.source for entry in labels.entries], return_inverse=True)
    # Each COCO file is checked separately. A VOC file has too few boxes for that, so all are checked together.
    groups = numbers[table.entries] if labels.in_one_file else np.zeros(len(table.entries), int)
    for group in np.unique(groups):
        boxes = table.rows((groups == group) & (area(table.corners) > 0))
        if not len(boxes.entries):
            continue
        source, corners = sources[numbers[boxes.entries[0]]], boxes.corners
        if (np.abs(corners).max(axis=1) <= 2).mean() > 0.5:
            raise UserError(
                f"{source}: the boxes look like fractions of the image, as {corners[0].round(3).tolist()} on "
                f"{labels.entries[boxes.entries[0]].name}. Write them in pixels."
            )
        as_corners = corners[:, 2:] - corners[:, :2]
        overshoot = (corners[:, 2:] > sizes[boxes.entries] + 0.1 * as_corners).any(axis=1)
        could_be_corners = (as_corners > corners[:, :2]).all() and (as_corners <= sizes[boxes.entries] + 2).all()
        area_as_corners = np.isclose(boxes.areas, (as_corners - corners[:, :2]).prod(axis=1))
        telling = overshoot | (area_as_corners & ~np.isclose(boxes.areas, area(corners)))
        if labels.as_xywh and could_be_corners and telling.sum() > max(0.1 * len(corners), 1):
            raise UserError(
                f"{source}: the boxes look like [x1, y1, x2, y2], by their areas or overshoot, as on "
                f"{labels.entries[boxes.entries[telling][0]].name}. COCO's are [x, y, width, height]; convert them."
            )


def _to_upright_pixels(table: BoxTable, frames: np.ndarray, turns: np.ndarray, sizes: np.ndarray) -> None:
    sideways = np.isin(turns, _SIDEWAYS)
    scale = sizes / np.where(sideways[:, None], frames[:, ::-1], frames)
    swapped = np.where(sideways[table.entries, None], table.corners[:, [1, 0, 3, 2]], table.corners)
    table.corners = swapped * np.tile(scale, 2)[table.entries]
    table.areas = table.areas * scale.prod(axis=1)[table.entries]
    for orientation, axes in _MIRRORED.items():
        rows = np.flatnonzero(turns[table.entries] == orientation)[:, None]
        for axis in axes:
            table.corners[rows, [axis, axis + 2]] = (
                sizes[table.entries[rows], axis] - table.corners[rows, [axis + 2, axis]]
            )


def _limit_losses(labels: Labels, table: BoxTable, faults: dict[str, np.ndarray]) -> None:
    """Count each split's unusable boxes, and refuse the data if any split has too many."""
    for split in SPLITS:
        in_split = np.array([split in entry.splits for entry in labels.entries], bool)[table.entries]
        examples = []
        for what, rows in faults.items():
            for entry in table.entries[rows & in_split][:1].tolist():
                examples.append(f"{what}, as on {labels.entries[entry].name} in {labels.entries[entry].source}")
        labels.lost_boxes[split] = lost = sum(int((rows & in_split).sum()) for rows in faults.values())
        labels.problems.refuse_if_many(lost, int(in_split.sum()), f"boxes of the {split} split are unusable", examples)


@np.errstate(invalid="ignore", over="ignore")
def repair(labels: Labels, headers: list[Header], table: BoxTable) -> BoxTable:
    """The usable boxes of the usable entries, in the entries' order. May mark further entries as faulty."""
    problems, sizes = labels.problems, np.array([header[:2] for header in headers], float).reshape(-1, 2)
    unended = [entry.match.path for entry, header in zip(labels.entries, headers) if entry.match and header.lacks_end]
    problems.add("repaired", "JPEGs that lack their last bytes, used as they are", unended)
    frames, turns = _frames(labels, headers, table)
    table = table.rows(np.array([bool(e.splits) and not e.fault for e in labels.entries], bool)[table.entries])

    def places(rows: np.ndarray) -> list[str]:
        return [labels.entries[entry].name for entry in table.entries[rows]]

    if not labels.fractions:
        _refuse_wrong_units(labels, table, frames)
    low, high = (
        np.minimum(table.corners[:, :2], table.corners[:, 2:]),
        np.maximum(table.corners[:, :2], table.corners[:, 2:]),
    )
    problems.add("repaired", "boxes with swapped corners", places((low < table.corners[:, :2]).any(axis=1)))
    table.corners = np.hstack([low, high])
    _to_upright_pixels(table, frames, turns, sizes)

    clipped = table.corners.clip(0, np.tile(sizes, 2)[table.entries])
    faults = {
        "boxes without four finite numbers": ~np.isfinite(table.corners).all(axis=1),
        "boxes without a listed class": table.labels < 0,
        "boxes without width or height": (table.corners[:, 2:] - table.corners[:, :2] < MIN_SIDE).any(axis=1),
        "boxes outside their image": (clipped[:, 2:] - clipped[:, :2] < MIN_SIDE).any(axis=1),
    }
    lost = np.zeros(len(clipped), bool)
    for what, rows in faults.items():
        rows &= ~lost  # each box counts for its first fault only
        problems.add("left out", what, places(rows))
        lost |= rows
    _limit_losses(labels, table, faults)
    overshoot = ~lost & (np.abs(clipped - table.corners).max(axis=1, initial=0) > ROUNDING)
    far_out = places(~lost & (area(clipped) < 0.8 * area(table.corners)))
    if len(far_out) > max(len(lost) / 2, TOLERATED_LOSSES):
        raise UserError(
            f"{len(far_out):,} of {len(lost):,} boxes lie well over their image's edge, as on {far_out[0]}. "
            f"Their numbers may be in another order or unit than the {labels.format} format's; check the export."
        )
    problems.add("repaired", "boxes cut to their image", places(overshoot))

    table.corners = clipped
    table.areas = np.where(np.isfinite(table.areas) & (table.areas > 0), table.areas, area(clipped))
    return table.rows(np.flatnonzero(~lost)[np.argsort(table.entries[~lost], kind="stable")])
