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
_EXIF_IGNORED = "images labelled without their EXIF rotation, their boxes rotated"
MIN_SIDE = 0.01  # pixels
CLIP_TOLERANCE = 1.0  # a box that crosses the image's edge by at most this many pixels is clipped silently


@dataclass
class BoxTable:
    """All boxes of a data set as parallel arrays, with one row for each box."""

    entries: np.ndarray  # (boxes,): the index of the box's image in `Labels.entries`
    labels: np.ndarray  # (boxes,): the class, from 0; -1 is unknown
    corners: np.ndarray  # (boxes, 4): x1, y1, x2, y2, in the labels' units until `repair` converts them
    areas: np.ndarray  # (boxes,): 0 is unknown
    kinds: np.ndarray  # (boxes,): PLAIN, DIFFICULT or CROWD

    @classmethod
    def of(cls, labels: Labels) -> "BoxTable":
        """Build the table from the boxes that a format's reader recorded."""
        boxes = labels.boxes
        entries, positions = boxes["entry"].astype(int), boxes["label"].astype(int)
        return cls(entries, positions, boxes["corners"], boxes["area"], boxes["kind"].astype(np.uint8))

    def rows(self, chosen: np.ndarray) -> "BoxTable":
        """Return the rows that a bool mask or an index array selects."""
        return BoxTable(*(column[chosen] for column in vars(self).values()))


def _same_aspect(a: tuple[float, float], b: tuple[float, float]) -> bool:
    """Return whether two sizes have the same aspect ratio, allowing for a pixel of rounding in each."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= max(*a, *b) + 0.005 * a[0] * b[1]


def _label_frames(labels: Labels, headers: list[Header], table: BoxTable) -> tuple[np.ndarray, np.ndarray]:
    """Work out the coordinate frame in which each entry's boxes were labelled.

    An entry whose declared size can't be reconciled with its image is marked as faulty.

    Returns:
        frames: (entries, 2), the width and height that the coordinates refer to; 1 for fractions.
        orientations: (entries,), the EXIF orientation that has yet to be applied to the boxes; 1 for none.
    """
    frames = np.ones((len(headers), 2))
    orientations = np.ones(len(headers), int)
    if labels.fractions:
        return frames, orientations
    extent = np.zeros((len(headers), 2))  # the largest x2 and y2 among each entry's boxes
    np.fmax.at(extent, table.entries, table.corners[:, 2:])
    for at, (entry, header) in enumerate(zip(labels.entries, headers)):
        if entry.fault or not entry.splits:
            continue
        real = header.width, header.height
        declared = entry.size
        sideways = header.orientation in _SIDEWAYS
        if not (0 < declared[0] < np.inf and 0 < declared[1] < np.inf):
            fits_only_stored = sideways and (extent[at] > np.add(real, 2)).any() and (extent[at] <= real[::-1]).all()
            declared = real[::-1] if fits_only_stored else real
        frames[at] = declared
        if declared == real:
            continue
        place = f"{entry.name} ({declared[0]:g} x {declared[1]:g} in the labels, {real[0]} x {real[1]} on disk)"
        if (extent[at] > np.multiply(declared, 1.1)).any() and (extent[at] <= np.add(real, 2)).all():
            frames[at] = real
            labels.problems.add("repaired", "images whose boxes fit only their real size, taken as they are", place)
        elif _same_aspect(declared, real):
            labels.problems.add("repaired", "images resized after labelling, their boxes scaled", place)
        elif sideways and _same_aspect(declared[::-1], real):
            orientations[at] = header.orientation
            labels.problems.add("repaired", _EXIF_IGNORED, place)
        else:
            entry.fault = (
                f"it is {real[0]} x {real[1]} but was labelled as {declared[0]:g} x {declared[1]:g}, so it may have "
                "been turned, cropped or stretched"
            )
    _infer_ambiguous_orientations(labels, headers, extent, frames, orientations)
    return frames, orientations


def _infer_ambiguous_orientations(
    labels: Labels, headers: list[Header], extent: np.ndarray, frames: np.ndarray, orientations: np.ndarray
) -> None:
    """Decide whether EXIF was ignored in labelling the images whose size can't show it. Works in place.

    An upside-down, mirrored or square photo has the same size either way, so it follows the data set's other photos.
    """
    some_ignored = bool((orientations > 1).any())
    some_applied = False
    doubtful = []
    for at, (entry, header) in enumerate(zip(labels.entries, headers)):
        if entry.fault or not entry.splits or header.orientation == 1 or orientations[at] > 1:
            continue
        stored = header.height, header.width
        shows_upright = min(entry.size) > 0 or (extent[at] > np.add(stored, 2)).any()
        if header.orientation in _SIDEWAYS and shows_upright and not _same_aspect(frames[at], stored):
            some_applied = True
        elif extent[at].any():
            doubtful.append(at)
    names = [labels.entries[at].name for at in doubtful]
    if some_ignored and not some_applied:
        labels.problems.add("repaired", _EXIF_IGNORED, names)
        for at in doubtful:
            orientations[at] = headers[at].orientation
            if orientations[at] in _SIDEWAYS and not min(labels.entries[at].size) > 0:
                frames[at] = headers[at].height, headers[at].width
    elif some_ignored or not some_applied:
        labels.problems.add("noted", "images whose boxes may lack their EXIF rotation, assumed upright", names)


def _refuse_wrong_units(labels: Labels, table: BoxTable, sizes: np.ndarray) -> None:
    """Raise a UserError if pixel boxes look like fractions, or if xywh boxes look like x1, y1, x2, y2.

    `sizes` (entries, 2) holds the width and height that each entry's coordinates refer to.
    """
    sources, numbers = np.unique([entry.source for entry in labels.entries], return_inverse=True)
    # Each COCO file is checked separately. A VOC file has too few boxes for that, so all are checked together.
    groups = numbers[table.entries] if labels.in_one_file else np.zeros(len(table.entries), int)
    for group in np.unique(groups):
        boxes = table.rows((groups == group) & (area(table.corners) > 0))
        if not len(boxes.entries):
            continue
        source = sources[numbers[boxes.entries[0]]]
        corners = boxes.corners
        if (np.abs(corners).max(axis=1) <= 2).mean() > 0.5:
            raise UserError(
                f"{source}: the boxes look like fractions of the image, as {corners[0].round(3).tolist()} on "
                f"{labels.entries[boxes.entries[0]].name}. Write them in pixels."
            )
        # If the file held corners, then what was read as width and height is really x2 and y2.
        as_corners = corners[:, 2:] - corners[:, :2]
        overshoot = (corners[:, 2:] > sizes[boxes.entries] + 0.1 * as_corners).any(axis=1)
        could_be_corners = (as_corners > corners[:, :2]).all() and (as_corners <= sizes[boxes.entries] + 2).all()
        area_as_corners = np.isclose(boxes.areas, (as_corners - corners[:, :2]).prod(axis=1))
        suspicious = overshoot | (area_as_corners & ~np.isclose(boxes.areas, area(corners)))
        if labels.written_as_xywh and could_be_corners and suspicious.sum() > max(0.1 * len(corners), 1):
            raise UserError(
                f"{source}: the boxes look like [x1, y1, x2, y2], by their areas or overshoot, as on "
                f"{labels.entries[boxes.entries[suspicious][0]].name}. COCO's are [x, y, width, height]; convert them."
            )


def _to_upright_pixels(table: BoxTable, frames: np.ndarray, orientations: np.ndarray, sizes: np.ndarray) -> None:
    """Rotate and scale the boxes in place, from their labelled `frames` to the upright images' `sizes`."""
    sideways = np.isin(orientations, _SIDEWAYS)
    scale = sizes / np.where(sideways[:, None], frames[:, ::-1], frames)
    swapped = np.where(sideways[table.entries, None], table.corners[:, [1, 0, 3, 2]], table.corners)
    table.corners = swapped * np.tile(scale, 2)[table.entries]
    table.areas = table.areas * scale.prod(axis=1)[table.entries]
    for orientation, axes in _MIRRORED.items():
        rows = np.flatnonzero(orientations[table.entries] == orientation)[:, None]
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
    """Return the usable boxes of the usable entries, sorted by entry.

    The boxes are x1, y1, x2, y2 in pixels of the upright image, and are clipped to it. `headers` has one header for
    each entry. Repairs and losses are recorded in `labels.problems`, and further entries may be marked as faulty.
    """
    problems = labels.problems
    sizes = np.array([header[:2] for header in headers], float).reshape(-1, 2)
    truncated = [entry.match.path for entry, header in zip(labels.entries, headers) if entry.match and header.lacks_end]
    problems.add("repaired", "JPEGs that lack their last bytes, used as they are", truncated)
    frames, orientations = _label_frames(labels, headers, table)
    is_usable = np.array([bool(entry.splits) and not entry.fault for entry in labels.entries], bool)
    table = table.rows(is_usable[table.entries])

    def places(rows: np.ndarray) -> list[str]:
        return [labels.entries[entry].name for entry in table.entries[rows]]

    if not labels.fractions:
        _refuse_wrong_units(labels, table, frames)
    low = np.minimum(table.corners[:, :2], table.corners[:, 2:])
    high = np.maximum(table.corners[:, :2], table.corners[:, 2:])
    problems.add("repaired", "boxes with swapped corners", places((low < table.corners[:, :2]).any(axis=1)))
    table.corners = np.hstack([low, high])
    _to_upright_pixels(table, frames, orientations, sizes)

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
    overshoot = ~lost & (np.abs(clipped - table.corners).max(axis=1, initial=0) > CLIP_TOLERANCE)
    far_out = places(~lost & (area(clipped) < 0.8 * area(table.corners)))
    if len(far_out) > max(len(lost) / 2, TOLERATED_LOSSES):
        raise UserError(
            f"{len(far_out):,} of {len(lost):,} boxes lie well over their image's edge, as on {far_out[0]}. "
            f"Their numbers may be in another order or unit than the {labels.format} format's; check the export."
        )
    problems.add("repaired", "boxes clipped to their image", places(overshoot))

    table.corners = clipped
    table.areas = np.where(np.isfinite(table.areas) & (table.areas > 0), table.areas, area(clipped))
    by_entry = np.argsort(table.entries[~lost], kind="stable")
    return table.rows(np.flatnonzero(~lost)[by_entry])
