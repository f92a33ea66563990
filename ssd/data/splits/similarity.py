"""Measuring how alike two images are: a perceptual hash (pHash) proposes pairs, and their pixels confirm them.

Every comparison allows for the eight symmetries of an image: its mirrorings and its rotations by 90 degrees.
"""

import numpy as np
from PIL import Image

from ssd.data.media.images import ImageFault, read_encoding, read_extent, read_upright

SIDE = 32  # a thumbnail's width and height
FREQUENCIES = 12  # a hash is the lowest FREQUENCIES x FREQUENCIES terms of the thumbnail's DCT (cosine transform)
SYMMETRIES = 8
_ORDERS = np.arange(FREQUENCIES)
_DCT_BASIS = np.cos(np.pi / SIDE * np.outer(_ORDERS, np.arange(SIDE) + 0.5)).astype(np.float32)
# Photos share their lowest frequencies, so the others count more.
_WEIGHTS = np.hypot(*np.meshgrid(_ORDERS, _ORDERS)).astype(np.float32)
# Mirroring an image flips the sign of its odd frequencies along that axis. There is a row for each of the 4 mirrorings.
_SIGNS = np.array([np.outer(y**_ORDERS, x**_ORDERS).ravel() for y in (1, -1) for x in (1, -1)], np.float32)
_NOISE_NORM = 1000  # the norm of a hash that holds only noise

SKETCH_LENGTH = 12
SKETCH_UNIT = 2**14  # a sketch is multiplied by this to be stored as int16
SAME_SKETCH = 0.03  # the distance up to which two sketches show one picture; unrelated ones are 1.4 apart
# Checkpoints store sketches, so this must never change. RandomState's numbers are the same in every NumPy.
_PROJECTIONS = np.random.RandomState(1).choice([-1, 1], (FREQUENCIES**2, SKETCH_LENGTH)) / np.sqrt(SKETCH_LENGTH)

TILE = 8  # in a thumbnail's pixels
MIN_DETAIL = 0.6  # a tile with a lower standard deviation, in grey levels, is blank
TILE_CORRELATION = 0.35  # two tiles agree above this correlation
AGREEING_SHARE = 0.6  # of the tiles that are not blank

COMPARED_SIDE = 320  # copies are compared at no more than this many pixels a side
# In grey levels. Resizing and compression stay below these; an object that has moved does not.
MAX_LOCAL_DIFFERENCE = 28
MAX_MEAN_DIFFERENCE = 4.0
CHANNEL_WEIGHTS = np.array([1, 0.5, 0.5], np.float32)  # of Y, Cb and Cr: compression is harsher on colour
DEEP_TOLERANCE = 0.002  # the relative difference allowed in the value range of images with over 8 bits
MAX_DIFFERENCE_IN_ONE_ENCODING = 0.5  # saving a JPEG again at its own quality changes less than a sensor's noise


def thumbnail_of(picture: Image.Image) -> np.ndarray:
    """Shrink a picture to a grey thumbnail, uint8 (SIDE, SIDE)."""
    return np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def read_thumbnail(image: tuple[str, int]) -> np.ndarray:
    """Decode the thumbnail of an image, given as its path and its shorter side. It is blank if that fails."""
    path, shorter_side = image
    try:
        return thumbnail_of(read_upright(path, 4 * SIDE / shorter_side))
    except ImageFault:  # the loaders report it
        return np.zeros((SIDE, SIDE), np.uint8)


def _dct(thumbnails: np.ndarray) -> np.ndarray:
    """Return the lowest DCT terms of thumbnails, float32 (images, FREQUENCIES, FREQUENCIES)."""
    parts = np.array_split(thumbnails, len(thumbnails) // 4096 + 1)
    return np.concatenate([_DCT_BASIS @ part.astype(np.float32) @ _DCT_BASIS.T for part in parts])


def perceptual_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """Return the pHash of each thumbnail before binarisation, float32 (images, FREQUENCIES, FREQUENCIES).

    Each has a norm of about 1, so a dot product is a cosine similarity. The norm is smaller for a flat image.
    """
    terms = _dct(thumbnails) * _WEIGHTS
    return terms / np.hypot(np.linalg.norm(terms, axis=(1, 2), keepdims=True), _NOISE_NORM)


def in_all_symmetries(terms: np.ndarray) -> np.ndarray:
    """Expand DCT terms (images, FREQUENCIES, FREQUENCIES) to each symmetry's: (images, 8, FREQUENCIES**2)."""
    both = np.stack([terms, terms.swapaxes(1, 2)], axis=1).reshape(len(terms), 2, 1, FREQUENCIES**2)
    return (both * _SIGNS).reshape(len(terms), SYMMETRIES, FREQUENCIES**2)


def similarities(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the cosine similarity (pairs, 8) of paired hashes, for each symmetry of `other`.

    Both inputs are (pairs, FREQUENCIES, FREQUENCIES).
    """
    products = np.stack([one * other, one * other.swapaxes(1, 2)], axis=1)
    return (products.reshape(len(one), 2, FREQUENCIES**2) @ _SIGNS.T).reshape(len(one), SYMMETRIES)


def apply_symmetry(pixels: np.ndarray, symmetry: int) -> np.ndarray:
    """Apply one of the eight symmetries to an array (height, width, ...), in the order of `similarities`."""
    pixels = pixels.swapaxes(0, 1) if symmetry & 4 else pixels
    return pixels[:: -1 if symmetry & 2 else 1, :: -1 if symmetry & 1 else 1]


def _tile_details(thumbnails: np.ndarray) -> np.ndarray:
    """Cut thumbnails into tiles, (images, tiles, TILE**2), and subtract each tile's best-fitting plane."""
    across = SIDE // TILE
    tiles = thumbnails.reshape(-1, across, TILE, across, TILE).swapaxes(2, 3).reshape(-1, across**2, TILE**2)
    planes, _ = np.linalg.qr(np.column_stack([np.ones(TILE**2), *np.indices((TILE, TILE)).reshape(2, -1)]))
    return tiles.astype(np.float32) @ (np.eye(TILE**2) - planes @ planes.T).astype(np.float32)


def share_details(one: np.ndarray, other: np.ndarray, symmetries: np.ndarray) -> np.ndarray:
    """Return a mask (pairs,) of the thumbnail pairs that agree in most tiles, and not just in one bold feature.

    For example, a scratch in the same place makes the hashes of two steel plates alike, but their grain still differs.
    `one` and `other` are (pairs, SIDE, SIDE), and `symmetries` (pairs,) is applied to `other`.
    """
    other = other.copy()
    for symmetry in range(1, SYMMETRIES):
        chosen = symmetries == symmetry
        other[chosen] = np.moveaxis(apply_symmetry(np.moveaxis(other[chosen], 0, 2), symmetry), 2, 0)
    a, b = _tile_details(one), _tile_details(other)
    length_a, length_b = np.linalg.norm(a, axis=2), np.linalg.norm(b, axis=2)
    contrast = np.maximum(length_a, length_b)
    has_detail = contrast > MIN_DETAIL * TILE
    agrees = (a * b).sum(axis=2) > TILE_CORRELATION * length_a * length_b
    # The tiles with the least contrast hold the grain, so they are also counted by themselves.
    rank = np.where(has_detail, contrast, np.inf).argsort(axis=1).argsort(axis=1)
    is_faint = rank < has_detail.sum(axis=1, keepdims=True) // 3
    agrees_overall = (agrees & has_detail).sum(axis=1) >= AGREEING_SHARE * has_detail.sum(axis=1)
    return agrees_overall & ((agrees & is_faint).sum(axis=1) >= AGREEING_SHARE * is_faint.sum(axis=1))


def sketches_of(thumbnails: np.ndarray) -> np.ndarray:
    """Return each image's sketch in each symmetry, (images, 8, SKETCH_LENGTH). It is zero for a blank image.

    A sketch is a random projection of the thumbnail without its brightness and contrast. It keeps distances, so a
    model's file can recognise an image by it, but is far too short to show the image.
    """
    terms = _dct(thumbnails)
    terms[:, 0, 0] = 0
    lengths = np.linalg.norm(terms, axis=(1, 2), keepdims=True)
    parts = np.array_split(terms * (lengths > 1) / np.maximum(lengths, 1), len(terms) // 4096 + 1)
    return np.concatenate([in_all_symmetries(part) @ _PROJECTIONS.astype(np.float32) for part in parts])


def are_copies(one: str, other: str, shorter_sides: tuple[int, int], symmetry: int) -> bool:
    """Decode two image files, and return whether they show the same picture once `symmetry` is applied to `other`.

    `shorter_sides` holds each image's shorter side in pixels, which lets large JPEGs be decoded at a reduced scale.
    """
    try:
        # An image with over 8 bits is scaled to its own value range, which would hide an offset between the two, such
        # as one thermal image being warmer.
        extents = [read_extent(path, np.zeros((0, 4))) for path in (one, other)]
        if extents[0] and extents[1] and not np.allclose(extents[0][:2], extents[1][:2], rtol=DEEP_TOLERANCE):
            return False
        if symmetry == 0 and (encoding := read_encoding(one)) == read_encoding(other):
            # With the same encoding only the content can differ, so be strict: frames of a still scene are not copies.
            a, b = (np.asarray(read_upright(path), np.int16) for path in (one, other))
            allowed = MAX_DIFFERENCE_IN_ONE_ENCODING if encoding.is_lossy else 0
            if a.shape != b.shape or np.abs(a - b).mean() > allowed:
                return False
        pictures = [read_upright(path, 3 * COMPARED_SIDE / side) for path, side in zip((one, other), shorter_sides)]
    except ImageFault:
        return False
    pictures[1] = Image.fromarray(apply_symmetry(np.asarray(pictures[1]), symmetry))
    # A third of the smaller one's size hides what resampling and compression have done to sharp edges.
    width, height = (min(max(min(sides) // 3, 1), COMPARED_SIDE) for sides in zip(*(p.size for p in pictures)))
    shrunk = [picture.resize((width, height), Image.Resampling.BILINEAR).convert("YCbCr") for picture in pictures]
    differences = np.abs(np.subtract(*map(np.asarray, shrunk), dtype=np.int16)) * CHANNEL_WEIGHTS
    worst_channel = differences.max(axis=2)
    return bool(worst_channel.max() <= MAX_LOCAL_DIFFERENCE and worst_channel.mean() <= MAX_MEAN_DIFFERENCE)
