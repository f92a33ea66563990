"""MLflow against a local store, and Weights & Biases offline. Neither contacts anything."""

import json
import shutil
import sqlite3
import struct
import sys
from contextlib import closing
from pathlib import Path

import pytest
from helpers import callback_file, read_json, rows, signal_at

pytestmark = pytest.mark.any_network
QUICK = ["--freeze", "^(feature|additional)", "--keep-last", 0, "--loader", "torch", "--num-workers", 0]


@pytest.fixture(autouse=True)
def nothing_is_contacted(monkeypatch, tmp_path):
    values = {
        "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "MLFLOW_EXPERIMENT_NAME": "bees",
        "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
    }  # fmt: skip
    values |= {f"WANDB_{kind}_DIR": str(tmp_path / "wandb-home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    for name in ("MLFLOW_EXPERIMENT_ID", "WANDB_DIR", "WANDB_RUN_ID"):
        monkeypatch.delenv(name, raising=False)


def tracked_runs():
    import mlflow

    client = mlflow.MlflowClient()
    return client, client.search_runs([client.get_experiment_by_name("bees").experiment_id])


def assert_mlflow_has_the_log(client, run):
    for key in ("loss", "box_loss", "lr"):
        history = client.get_metric_history(run.info.run_id, f"train/{key}")
        assert sorted((point.step, point.value) for point in history) == [(r["iteration"], r[key]) for r in rows()]
    assert run.data.metrics["val/mAP"] == read_json("run/summary.json")["last"]["mAP"]


# The table goes as the run starts, and comes back once the tracker has failed.
OUTAGE = """\
def rename(self, old, new):
    import sqlite3
    (connection := sqlite3.connect('mlflow.db')).execute(f'ALTER TABLE {old} RENAME TO {new}')
    connection.close()
def on_run_start(self, event):
    import logging, threading
    self.failed, self.log = threading.Event(), logging.getLogger('ssd.train.trackers')
    self.log.addFilter(lambda record: self.failed.set() or True)
    self.rename('metrics', 'gone')
def on_evaluation_start(self, event):
    self.failed.wait(60)
    self.log.filters.clear()
    self.rename('gone', 'metrics')"""


def test_mlflow_follows_a_run_through_a_signal_and_an_outage(train, shapes):
    flags = [*QUICK, "--mlflow", "--val-sets", f"night (2)={shapes}"]
    train(*flags, *signal_at(1), status=143)
    client, (run,) = tracked_runs()
    assert (run.info.status, run.info.run_name, run.data.params["batch_size"]) == ("KILLED", "run", "4")

    output = train(*flags, "--resume", "--ebs", 5, *callback_file(OUTAGE))
    assert output.count("MLflow fails") == 1 and "incomplete" not in output
    client, (resumed,) = tracked_runs()
    assert resumed.info.run_id == run.info.run_id == read_json("run/trackers.json")["mlflow"]
    assert resumed.info.status == "FINISHED" and resumed.data.tags["resumed.eval_batch_size"] == "5"
    assert "val/night _2_/mAP" in resumed.data.metrics
    assert_mlflow_has_the_log(client, resumed)

    # The tracked run is deleted, and then the store breaks for good.
    client.delete_run(run.info.run_id)
    with closing(sqlite3.connect("mlflow.db")) as connection:
        connection.execute("CREATE TRIGGER refuse BEFORE INSERT ON metrics BEGIN SELECT RAISE(ABORT, 'full'); END")
    output = train(*QUICK, "--mlflow", "--resume", "--epochs", 2)
    assert "A new one starts" in output and "may be incomplete" in output
    assert read_json("run/summary.json")["finished"] and len(rows()) == 6


def test_a_store_that_cannot_be_opened_refuses_a_new_run_but_not_a_resumed_one(train, ssd, trained, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-store://")
    output = train(*QUICK, "--mlflow", status=2)
    assert "--mlflow can't start" in output and "Set MLFLOW_TRACKING_URI" in output and rows() == []

    shutil.copytree(trained, "old", ignore=shutil.ignore_patterns("best.pt", "epoch_*"))
    Path("old/trackers.json").write_text('{"wandb": "abc"}')
    output = ssd("--resume", "--save", "old", "--no-cuda", "--mlflow")
    assert "The run goes on without it" in output and "gets no more of it without --wandb" in output


@pytest.mark.parametrize("flag", ["mlflow", "wandb"])
def test_a_missing_extra_is_named(train, monkeypatch, flag):
    monkeypatch.setitem(sys.modules, flag, None)
    assert f'pip install "ssd-dali[{flag}]"' in train(*QUICK, f"--{flag}", status=2)


def offline_records(path):
    """The file is a LevelDB log of protocol buffers: blocks of 32 KiB, in which each chunk has a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 2**15 - at % 2**15) < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last chunk
            yield Record.FromString(record)
            record = b""


def test_wandb_follows_a_run_through_a_signal(train):
    import wandb

    try:
        train(*QUICK, "--wandb", *signal_at(1), status=143)
        train(*QUICK, "--wandb", "--resume")
    finally:
        wandb.teardown()
    records = [record for path in sorted(Path("run/wandb").glob("*/*.wandb")) for record in offline_records(path)]
    starts = [record.run for record in records if record.HasField("run")]
    assert [start.run_id for start in starts] == [read_json("run/trackers.json")["wandb"]] * 2
    assert {item.key: item.value_json for item in starts[0].config.update}["batch_size"] == "4"
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    *steps, evaluation = (
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    )
    assert [(s["iteration"], s["train/loss"]) for s in steps] == [(row["iteration"], row["loss"]) for row in rows()]
    assert evaluation["val/mAP"] == read_json("run/summary.json")["last"]["mAP"]
