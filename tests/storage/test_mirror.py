"""--sync-to and URLs, against moto's S3 server on the loopback interface, with dummy credentials."""

import os
import re
import shutil
import sys
import uuid
from functools import cached_property
from pathlib import Path

import boto3
import fsspec
import pytest
from helpers import assert_same_run, callback_file, free_port, read_json, signal_at
from moto.server import ThreadedMotoServer

from ssd.settings.resolution import resolve
from ssd.storage import mirror
from ssd.storage.remote import filesystem
from ssd.storage.run_folder import RunFolder

SECRET = "dummy-secret-for-tests"
FLAGS = ["--epochs", 2, "--deterministic", "--keep-last", 1]

pytestmark = pytest.mark.any_network


class Storage:
    def __init__(self):
        self.port, self.bucket, self.server = free_port(), uuid.uuid4().hex, None
        self.endpoint, self.url = f"http://127.0.0.1:{self.port}", f"s3://{self.bucket}/run"

    def start(self):
        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()

    def stop(self):
        if self.server:
            self.server.stop()
            self.server._server.server_close()
        self.server = None

    @cached_property
    def client(self):
        return boto3.Session().client("s3", endpoint_url=self.endpoint)

    def files(self):
        keys = [item["Key"] for item in self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])]
        return {
            key[4:]: self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read() for key in keys if key[4] != "."
        }


@pytest.fixture
def storage(monkeypatch):
    storage = Storage()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    environment = {
        "AWS_ENDPOINT_URL": storage.endpoint, "AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.devnull,
    }  # fmt: skip
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": storage.endpoint})
    monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "retries", 1)
    monkeypatch.setattr(mirror, "RETRY_AFTER", 0.1)
    storage.start()
    storage.client.create_bucket(Bucket=storage.bucket)
    yield storage
    storage.stop()


def local_files(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def test_a_run_continues_on_a_new_machine(ssd, train, storage, shapes):
    train(*FLAGS, "--save", "unbroken")
    output = train(*FLAGS, "--sync-to", storage.url, "--resume", *signal_at(3), status=143)
    storage.client.put_object(Bucket=storage.bucket, Key="run/trackers.json", Body=b"{}")
    shutil.rmtree("run")
    assert "already holds a run" in train(*FLAGS, "--sync-to", storage.url, status=2)
    output += train(*FLAGS, "--sync-to", storage.url, "--resume")
    assert read_json("run/summary.json")["resumed_at"] == 4
    assert_same_run("run", "unbroken")
    assert storage.files() == local_files()

    signed = storage.client.generate_presigned_url("get_object", {"Bucket": storage.bucket, "Key": "run/best.pt"})
    for name, url in (("plain", f"{storage.url}/best.pt"), ("signed", signed)):
        output += ssd("--mode", "evaluation", "--checkpoint", url, "--data", shapes, "--save", name)
    written = b"".join(path.read_bytes() for path in Path().glob("*/*.*")) + output.encode()
    assert not any(secret in written for secret in (SECRET.encode(), b"dummy-key", b"Signature"))
    assert "no such file" in ssd("--mode", "export", "--checkpoint", f"{storage.url}/nothing.pt", status=2)


def test_an_outage_costs_a_warning(train, storage, monkeypatch):
    storage.stop()
    monkeypatch.setattr("builtins.end_outage", storage.start, raising=False)
    recover = callback_file("def on_epoch_start(self, e):\n    if e.epoch == 1: end_outage()")
    output = train(*FLAGS, "--sync-to", storage.url, *recover)
    assert "will be tried again" in output and "works again" in output
    assert storage.files() == local_files()


def test_a_failed_final_copy_is_reported_and_made_up_for(train, storage):
    storage.stop()
    assert "final copy" in train(*FLAGS, "--sync-to", storage.url, status=2)
    assert "can't be read" in train(*FLAGS, "--sync-to", storage.url, "--resume", "--save", "elsewhere", status=2)
    storage.start()
    train(*FLAGS, "--sync-to", storage.url, "--resume")
    assert storage.files() == local_files()


def test_a_stale_local_run_does_not_overwrite_a_newer_copy_even_after_an_outage(train, storage, monkeypatch):
    train(*FLAGS, "--sync-to", storage.url, *signal_at(0), status=143)
    train(*FLAGS, "--sync-to", storage.url, "--resume", "--save", "other", *signal_at(4), status=143)
    newer = storage.files()
    storage.stop()
    monkeypatch.setattr("builtins.end_outage", storage.start, raising=False)
    recover_and_stop = callback_file("def on_step_end(self, e): end_outage(); os.kill(os.getpid(), signal.SIGTERM)")
    assert "is ahead" in train(*FLAGS, "--sync-to", storage.url, "--resume", *recover_and_stop, status=2)
    assert storage.files() == newer
    train(*FLAGS, "--sync-to", storage.url, "--resume")
    assert read_json("run/summary.json")["resumed_at"] == 5
    train(*FLAGS, "--seed", 2, "--save", "third", *signal_at(0), status=143)
    assert "another run" in train("--save", "third", "--sync-to", storage.url, "--resume", status=2)


def test_a_url_with_a_password_is_refused_without_showing_it(ssd, storage):
    output = ssd("--sync-to", f"s3://key:{SECRET}/x@{storage.bucket}/run", status=2)
    assert "environment" in output and "dummy" not in output


def test_going_back_keeps_the_later_files_of_the_copy_too(train, tmp_path):
    url = (tmp_path / "copy").as_uri()
    train(*FLAGS, "--keep-last", 2, "--sync-to", url)
    before = local_files("copy")
    train("--checkpoint", "run/epoch_0.pt", "--epochs", 2, "--lr", 0, "--sync-to", url)
    kept = local_files(next(Path("copy").glob("replaced-*")))
    assert kept == {name: before[name] for name in ("best.pt", "epoch_1.pt", "last.pt", "metrics.jsonl")}
    assert Path("copy/last.pt").read_bytes() == Path("run/last.pt").read_bytes() != before["last.pt"]


@pytest.mark.parametrize("more", [[], ["--resume"]])
def test_a_place_that_holds_someone_elses_files_is_refused(train, storage, more):
    storage.client.put_object(Bucket=storage.bucket, Key="run/config.yaml", Body=b"mine: 1")
    assert "no run wrote" in train("--sync-to", storage.url, *more, status=2)
    assert storage.files() == {"config.yaml": b"mine: 1"}


def test_only_the_runs_own_files_are_sent_pruned_or_replaced(storage):
    folder = RunFolder(resolve({"save": "run", "json_summary": "run/log.json"}))
    own = ["log.json", "tensorboard/events.1.ssd"]
    for name in [*own, ".git/config", "notes.txt", "epoch_7.pt", "tensorboard/events.2", "../outside/events.3.ssd"]:
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text(name)
    Path("run/tensorboard/link.ssd").symlink_to(Path("outside/events.3.ssd").resolve())

    def save_and_copy(*names):
        for name in names:
            folder.write(folder.path / name, f"{name} of {names}")
        Path("run/report.html").write_text("edited")
        copy = mirror.Mirror(folder, storage.url)
        copy.follow(keep_last=1)
        copy.finish()

    save_and_copy("epoch_1.pt", "summary.json", "last.pt", "report.html")
    assert storage.files().keys() == {*own, "epoch_1.pt", "summary.json", "last.pt"}
    for name in ("epoch_0.pt", "epoch_1.pt", "epoch_9.pt", "summary.json"):
        storage.client.put_object(Bucket=storage.bucket, Key=f"run/{name}", Body=b"mine")
    folder.remove(folder.path / "epoch_1.pt")
    save_and_copy("epoch_2.pt", "epoch_3.pt", "summary.json", "last.pt")
    there = {re.sub("-.*/", "/", name): content for name, content in storage.files().items()}
    mine = {name for name in there if there[name] == b"mine"}
    assert mine == {"epoch_0.pt", "epoch_1.pt", "epoch_9.pt", "replaced/summary.json"}
    assert there.keys() - mine == {*own, "epoch_3.pt", "summary.json", "last.pt"}


def test_oss_gets_its_credentials_from_the_environment(monkeypatch):
    """ossfs is an extra, so a back end with its arguments stands in for it."""
    monkeypatch.setenv("OSS_ACCESS_KEY_ID", "dummy-key")
    monkeypatch.setenv("OSS_ACCESS_KEY_SECRET", SECRET)
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "oss", type("Oss", (fsspec.AbstractFileSystem,), {}))
    options = filesystem("oss://bucket/run", "--sync-to")[0].storage_options
    assert (options["key"], options["secret"]) == ("dummy-key", SECRET)
