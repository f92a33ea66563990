import io
import os
import shutil
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock
from samples import CLASSES, coco, photos, put, read, rewrite, voc, yolo

from benchmarks.label_exports import packed
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.errors import UserError


@pytest.fixture(autouse=True)
def cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))


def unpacked_files():
    return [path for path in Path("cache").rglob("*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.parametrize(("write", "kind"), [(coco, "zip"), (voc, "tar"), (yolo, "gztar")])
def test_an_archive_reads_like_its_folder(write, kind):
    items, archive = write(), packed(Path("data"), kind)
    shutil.rmtree("data")
    assert read(archive) == (items, "")


def root_of(archive):
    return Path(read_dataset(LabelSource(str(archive))).split("val").root)


def unpackings():
    return [path for path in Path("cache/ssd-dali/archives").iterdir() if path.is_dir()]


def test_it_is_unpacked_once_and_again_when_its_content_changes():
    yolo()
    archive = packed(Path("data"), "tar")
    (marker := root_of(archive) / "marker").touch()
    os.utime(archive, (1e9, 1e9))
    assert root_of(archive) == marker.parent and marker.exists()
    archive.write_bytes(archive.read_bytes().replace(b'"bee"', b'"fly"'))
    os.utime(archive, (1e9, 1e9))
    assert read(archive)[0] == photos(["fly", *CLASSES[1:]]) and len(unpackings()) == 1


def test_an_unpacking_stays_while_another_run_reads_it():
    yolo()
    first = root_of(packed(Path("data"), "zip"))
    with FileLock(first.parents[1] / f".{first.parent.name}.other.use"):
        yolo(photos(["wasp"]), ["wasp"])
        assert root_of(packed(Path("data"), "zip")) != first and first.exists()
    root_of("data.zip")
    assert not first.exists()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("0 .5 .5 .1 .1")])
def test_a_damaged_unpacking_is_made_anew(damage):
    items, archive = yolo(), packed(Path("data"), "zip")
    damage(root_of(archive) / "labels/train/p03.txt")
    assert read(archive) == (items, "")


@pytest.mark.parametrize("paths", ["path: {0}\ntrain: images/train", "train: {0}/images/train"])
def test_no_path_in_a_yaml_leads_out_of_its_archive(paths):
    items = yolo()
    yolo(photos()[2:], root="other")
    rewrite("data.yaml", lambda text: text.replace("train: images/train", paths.format(Path("other").absolute())))
    assert read(packed(Path("data"), "zip"))[0] == items


def test_a_tar_may_start_like_a_zip():
    items = yolo()
    with tarfile.open("set.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add("data", "PKLot")
    assert read("set.tar")[0] == items


def test_names_in_a_legacy_encoding_are_given_as_the_cause_each_time():
    coco([replace(item, stem=f"蜜蜂{item.stem}") for item in photos()])
    for path in list(Path("data").rglob("*.jpg")):
        path.rename(path.with_name(path.name.replace("蜜蜂", "QQQQ")))
    archive = packed(Path("data"), "zip")
    archive.write_bytes(archive.read_bytes().replace(b"QQQQp", "蜜蜂p".encode("gbk")))
    for _ in range(2):
        with pytest.raises(UserError, match="12 names are in a legacy encoding"):
            read(archive)


def test_the_images_may_be_an_archive():
    items = voc()
    shutil.move("data/JPEGImages", "photos")
    assert read(images=str(packed(Path("photos"), "zip")))[0] == items


def add_to_tar(archive, name, **facts):
    member = tarfile.TarInfo(name)
    for fact, value in facts.items():
        setattr(member, fact, value)
    archive.addfile(member, io.BytesIO())


@pytest.mark.parametrize("name", ["../../../../escaped", "a\\..\\..\\escaped", "{}/escaped"])
def test_nothing_lands_outside_the_cache(name):
    name = name.format(Path.cwd())
    with zipfile.ZipFile("set.zip", "w") as zipped, tarfile.open("set.tar", "w") as tarred:
        zipped.writestr(name, "")
        add_to_tar(tarred, name)
    for archive in ("set.zip", "set.tar"):
        with pytest.raises(UserError, match="outside its folder"):
            read(archive)
    assert not list(Path().rglob("escaped"))


def test_links_within_an_archive_are_kept():
    items = yolo()
    Path("data/.store").mkdir()
    os.link("data/images/train/p00.jpg", "data/.store/0")  # packed first, so that the image is the hard link
    Path("data/labels/val").rename("data/.store/val")
    Path("data/labels/val").symlink_to("../.store/val")
    assert read(packed(Path("data"), "tar")) == (items, "")


def test_links_to_other_places_are_not_unpacked(caplog):
    items = yolo()
    Path("elsewhere").mkdir()
    with tarfile.open("set.tar", "w") as archive:
        add_to_tar(archive, "data/link", type=tarfile.SYMTYPE, linkname=str(Path("elsewhere").absolute()))
        add_to_tar(archive, "data/link/escaped")
        archive.add("data")
    assert read("set.tar")[0] == items and "data/link" in caplog.text
    assert not list(Path("elsewhere").iterdir())


def test_an_archive_past_the_limit_is_refused_before_it_is_unpacked():
    member = tarfile.TarInfo("huge.jpg")
    member.size = 2**31
    put("set.tar", member.tobuf() + bytes(1024))
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("huge.jpg", "")
        archive.getinfo("huge.jpg").file_size = 2**31
    for name in ("set.tar", "set.zip"):
        with pytest.raises(UserError, match="over 1,024 MiB"):
            read(name)
    assert not unpacked_files()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_that_was_cut_short_is_refused_and_leaves_nothing(kind):
    yolo()
    archive = packed(Path("data"), kind)
    os.truncate(archive, archive.stat().st_size // 1024 * 512)
    with pytest.raises(UserError, match=rf"{archive.name} can't be unpacked"):
        read(archive)
    assert not unpacked_files()


def test_a_folder_that_holds_only_an_archive_names_it():
    put("data/export.zip", "")
    with pytest.raises(UserError, match=r"export\.zip itself as --data"):
        read()
