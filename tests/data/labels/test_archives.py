import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
from samples import coco, export, photos, put, read, voc, yolo

from benchmarks.label_exports import packed
from ssd.data.labels.reading import Source, read_dataset
from ssd.errors import UserError


@pytest.fixture(autouse=True)
def cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))


def unpacked_files():
    return [path for path in Path("cache").rglob("*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("write", [coco, voc, yolo, lambda: export("cvat")])
def test_an_archive_reads_like_its_folder(write, kind):
    items, archive = write(), packed(Path("data"), kind)
    shutil.rmtree("data")
    assert read(archive) == (items, "")


def test_it_is_unpacked_once_and_again_when_it_changes():
    yolo()
    archive = packed(Path("data"), "zip")
    marker = Path(read_dataset(Source(str(archive))).split("val").root, "marker")
    marker.touch()
    assert Path(read_dataset(Source(str(archive))).split("val").root, "marker").exists()
    items = yolo(photos(["wasp"]), ["wasp"])
    assert read(packed(Path("data"), "zip"))[0] == items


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


def test_links_are_not_unpacked(caplog):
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
