import shutil
import sys
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import filled_cache, python, read_json, write_shapes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading import loader
from ssd.data.loading.decoders import Decoding
from ssd.data.loading.pixels import LoaderConfig, as_pictures
from ssd.data.loading.plan import NO_AUGMENTATION, Augmentation, BatchSharding, evaluation_plans, training_plans
from ssd.errors import UserError
from ssd.spec import ModelSpec

pytest.importorskip("nvidia.dali")
SPEC = ModelSpec(image_size=128)
both = pytest.mark.parametrize("executor", ["cpu-window", "pillow"])


def job_for(folder, spec=SPEC, batch_size=12):
    return LoaderConfig(read_dataset(LabelSource(str(folder))).split("train"), spec, torch.device("cpu"), batch_size, 1)


def batches(job, executor, augmentation=None, count=1):
    plans = training_plans(job.catalog, augmentation or Augmentation(), 0, BatchSharding(job.batch_size))
    with closing(loader.load(job, plans, Decoding(executor), training=True)) as loaded:
        return [(plan, as_pictures(images, job.spec).astype(int)) for plan, images in islice(loaded, count)]


def worst_difference(a, b):
    """Of the worst image, the mean difference in grey levels."""
    return np.abs(a - b).mean(axis=(1, 2, 3)).max()


@pytest.mark.parametrize("augmentation", [Augmentation(), Augmentation(hue=40), NO_AUGMENTATION])
def test_the_executors_agree_within_half_a_grey_level(shared, augmentation):
    job = job_for(shared / "data/coco-sample", ModelSpec(), 33)
    (_, dali), (_, pillow) = (batches(job, executor, augmentation)[0] for executor in ("cpu-window", "pillow"))
    assert worst_difference(dali, pillow) < 0.5
    assert (np.abs(dali - pillow) > 3).mean() < 1e-3


@both
@pytest.mark.parametrize("cached", [False, True])
def test_boxes_sit_on_their_objects(shapes, executor, cached):
    """The shapes are bright on a dark ground, so a square's box holds only bright pixels and is as large as they."""
    job, checked = job_for(shapes), set()
    if cached:
        job = replace(job, cache=filled_cache(job.catalog, job.catalog.sizes * 5 // 6))
    augmentation = replace(NO_AUGMENTATION, crop=True, min_scale=0.3, flip_probability=0.5, vertical_flip=True)
    for plan, pictures in batches(job, executor, augmentation, 4):
        for row, slot in zip(*np.nonzero(plan.labels == job.catalog.classes.index("square") + 1)):
            bright = np.pad(pictures[row].mean(axis=2) > 120, 8)
            x1, y1, x2, y2 = np.rint(plan.boxes[row, slot] * 128).astype(int) + 8
            assert bright[y1 + 3 : y2 - 3, x1 + 3 : x2 - 3].mean() > 0.99
            assert bright[y1 - 5 : y2 + 5, x1 - 5 : x2 + 5].sum() < 1.25 * (x2 - x1) * (y2 - y1)
            checked |= {(plan.flips[row], plan.windows[row, :2].any()), ("vertical_flips", plan.vertical_flips[row])}
    assert len(checked) == 6


@both
def test_odd_images_come_out_upright_and_in_rgb(executor):
    write_shapes("data", train=20)
    paths = sorted(Path("data/train").iterdir())
    originals = [Image.open(path).convert("RGB") for path in paths]
    undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}
    turned = [(o, "JPEG") for o in undo] + [(6, "PNG"), (8, "WEBP"), (6, "TIFF")]
    for at, (orientation, kind) in enumerate(turned):
        (exif := Image.Exif())[274] = orientation
        originals[at].transpose(undo[orientation]).save(
            paths[at], kind, exif=exif, **{"quality": 98} if kind != "TIFF" else {}
        )
    for at, (mode, kind) in enumerate(
        [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "BMP")], 10
    ):
        originals[at].convert(mode).save(paths[at], kind)
        originals[at] = Image.open(paths[at]).convert("RGB")
    originals[15] = originals[15].convert("L").convert("RGB")
    Image.fromarray(np.array(originals[15])[..., 0].astype(np.uint16) * 257).save(paths[15], "PNG")
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    originals[16].save(paths[16], quality=98, xmp=xmp)
    assert np.array(ImageOps.exif_transpose(Image.open(paths[16]))).tolist() != np.array(Image.open(paths[16])).tolist()

    ((plan, pictures),) = batches(
        job_for("data", batch_size=20), executor, replace(NO_AUGMENTATION, crop=True, min_scale=0.3)
    )
    windows = [(x, y, x + w, y + h) for x, y, w, h in plan.windows]
    expected = [
        originals[image].crop(box).resize((128, 128), Image.BILINEAR) for image, box in zip(plan.images, windows)
    ]
    assert worst_difference(pictures, np.array(expected)) < 2


def test_large_photos_decode_small_and_look_the_same():
    write_shapes("data", train=2)
    for path in Path("data/train").iterdir():
        Image.open(path).resize((2001, 2001)).save(path, quality=95)
    job = job_for("data", batch_size=4)
    assert worst_difference(batches(job, "cpu-window")[0][1], batches(job, "pillow")[0][1]) < 1


@both
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_an_image_that_goes_bad_is_replaced_and_named(executor, damage, caplog):
    job = job_for(write_shapes("data"), batch_size=4)
    before = batches(job, executor, count=6)
    damage(Path(job.catalog.path(5)))
    for (plan, pictures), (old_plan, old_pictures) in zip(batches(job, executor, count=6), before, strict=True):
        assert 5 not in plan.images
        origins = [old_plan.images.tolist().index(image) for image in plan.images]
        assert worst_difference(pictures, old_pictures[origins]) < 0.5
        assert (plan.boxes == old_plan.boxes[origins]).all()
    assert caplog.text.count("train_0005.jpg") == 1


@both
def test_many_bad_images_stop_the_run(executor):
    job = job_for(write_shapes("data"), batch_size=2)
    loaded = loader.load(
        job, training_plans(job.catalog, Augmentation(), 0, BatchSharding(2)), Decoding(executor), training=True
    )
    next(loaded)
    shutil.rmtree("data")
    with pytest.raises(UserError, match="images can no longer be read"):
        list(islice(loaded, 20))


@both
def test_evaluation_ends_with_a_short_batch(shapes, executor):
    job = job_for(shapes, batch_size=5)
    loaded = loader.load(job, evaluation_plans(job.catalog, BatchSharding(5)), Decoding(executor), training=False)
    assert [len(batch.images) for batch in loaded] == [5, 5, 2]


def test_without_dali_auto_trains_with_the_other_loader(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "dali_pipelines.executor", None)
    assert "--loader torch" in train("--loader", "dali", status=2)
    assert "torch loader is used" in train()
    summary = read_json("run/summary.json")
    assert (summary["loader"], summary["decoder"]) == ("torch", "pillow") and "dali" in summary["decoder_reason"]


IN_PIECES = Augmentation(mosaic=0.5, zoom_out=0.7, input_size=(192, 128))


def job_in_pieces(folder, **changes):
    return replace(job_for(folder, ModelSpec(image_size=(192, 128))), in_pieces=True, **changes)


@pytest.mark.parametrize("channels_last", [True, False])
def test_the_executors_agree_on_mosaic_and_zoom_out(shared, channels_last):
    job = job_in_pieces(shared / "data/coco-sample", channels_last=channels_last)
    (plan, dali), (_, pillow) = (batches(job, executor, IN_PIECES)[0] for executor in ("cpu-window", "pillow"))
    assert dali.shape == (12, 128, 192, 3) and set(np.bincount(plan.samples)) == {1, 4}
    assert worst_difference(dali, pillow) < 1


@both
@pytest.mark.parametrize("cached", [False, True])
def test_boxes_sit_on_their_objects_in_every_piece(shapes, executor, cached):
    job, checked = job_in_pieces(shapes), 0
    job.catalog.pillow_only[3] = True  # so that DALI's batches have samples from Pillow among them
    if cached:
        job = replace(job, cache=filled_cache(job.catalog, job.catalog.sizes * 5 // 6))
    plain_colours = replace(IN_PIECES, brightness=0, contrast=0, saturation=0, hue=0)
    for plan, pictures in batches(job, executor, plain_colours, 3):
        for sample, slot in zip(*np.nonzero(plan.labels == job.catalog.classes.index("square") + 1)):
            x1, y1, x2, y2 = np.rint(plan.boxes[sample, slot] * [192, 128, 192, 128]).astype(int)
            assert (pictures[sample, y1 + 2 : y2 - 2, x1 + 2 : x2 - 2].mean(axis=2) > 120).mean() > 0.99
            checked += 1
    assert checked > 20


@both
def test_a_mosaic_with_an_image_that_goes_bad_is_replaced(executor, caplog):
    job = job_in_pieces(write_shapes("data"))
    Path(job.catalog.path(5)).write_bytes(b"")
    [(plan, pictures)] = batches(job, executor, IN_PIECES)
    assert len(plan) == len(pictures) == 12 and 5 not in plan.images and "train_0005.jpg" in caplog.text


@pytest.mark.parametrize("channels_last", [True, False])
def test_the_gpus_colours_blanks_and_normalisation_agree_with_the_cpus(shared, monkeypatch, channels_last):
    """DALI's operators for those three run on the CPU here."""
    from dali_pipelines import executor

    job = job_in_pieces(shared / "data/coco-sample", channels_last=channels_last)
    plan = next(training_plans(job.catalog, replace(IN_PIECES, hue=40), 0, BatchSharding(12)))
    (expected,) = executor.run_alone(job, [plan], "cpu-window")
    finishing = executor._finishing(replace(job, device=torch.device("cuda"), dtype=torch.float16))
    monkeypatch.setattr(executor, "_finishing", lambda job: finishing)
    (got,) = executor.run_alone(job, [plan], "cpu-window")
    assert got.dtype == torch.float16 and got.is_contiguous() != channels_last
    assert any(map(len, plan.blanks(job.spec.size)))
    assert np.abs(as_pictures(got, job.spec).astype(int) - as_pictures(expected, job.spec)).max() <= 1


@given(st.integers(0, 1000))
def test_the_pieces_and_the_blanks_cover_each_pixel_once(shapes, seed):
    plan = next(training_plans(job_for(shapes).catalog, IN_PIECES, seed, BatchSharding(4)))
    for sample, blanks in enumerate(plan.blanks((192, 128))):
        covers = np.zeros((128, 192), int)
        for x, y, width, height in [*plan.places[plan.samples == sample, 1:], *blanks]:
            covers[y : y + height, x : x + width] += 1
        assert (covers == 1).all()


def test_a_program_without_a_main_guard_trains_with_pillow_where_processes_are_spawned(shapes):
    Path("run.py").write_text(f"""
import multiprocessing, ssd
multiprocessing.set_start_method("spawn")
run = dict(backbone="test_resnet", image_size=128, pretrained=False, epochs=1, cuda=False)
print("loader:", ssd.train(data={str(shapes)!r}, loader="torch", **run)["loader"])
""")
    assert python("run.py").count("loader: torch") == 1
