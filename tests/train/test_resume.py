"""A run is never lost: exact resumes, signals and faults."""

import os
import resource
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from helpers import (
    LIGHT,
    TINY,
    Process,
    assert_same_run,
    callback_file,
    load,
    python,
    read_json,
    rows,
    signal_at,
    write_shapes,
)

RICH = ["--epochs", 2, "--deterministic", "--optimizer", "adamw", "--scheduler", "cosine", "--ema", 0.9]
RICH += ["--eval-interval", 1]


@pytest.mark.parametrize("loader", ["dali", "torch"])
@pytest.mark.any_network
def test_a_stopped_run_ends_like_an_unbroken_one(ssd, train, loader):
    train(*RICH, "--loader", loader, "--save", "unbroken")
    train(*RICH, "--loader", loader, *signal_at(0, "SIGUSR1"), status=128 + signal.SIGUSR1)
    ssd("--save", "run", "--resume", "--no-cuda", *signal_at(2), status=128 + signal.SIGTERM)  # before an evaluation
    during_evaluation = callback_file("def on_evaluation_start(self, e): os.kill(os.getpid(), signal.SIGINT)")
    ssd("--save", "run", "--resume", "--no-cuda", *during_evaluation, status=128 + signal.SIGINT)
    ssd("--save", "run", "--resume", "--no-cuda")
    assert read_json("run/summary.json")["resumed_at"] == 3
    assert_same_run("run", "unbroken")
    ssd("--save", "run", "--resume", "--no-cuda")  # nothing is left to do
    assert_same_run("run", "unbroken")
    assert read_json("run/summary.json")["mAP"] == read_json("unbroken/summary.json")["mAP"]


@pytest.mark.any_network
def test_the_grad_scaler_is_resumed(train):
    flags = ["--precision", "fp16", "--freeze", "^feature", "--head-init", "xavier", "--bs", 1, "--data", "data"]
    write_shapes("data", train=3, val=1)
    train(*flags, "--save", "unbroken")
    train(*flags, *signal_at(1), status=143)
    train(*flags, "--resume")
    assert load()["scaler"]["scale"] < 2**15
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_kills_at_random_moments():
    assert "4 kills" in python("-m", "benchmarks.kill_and_resume", "--kills", 4, "--save", "out")
    result = read_json("out/result.json")
    assert result["identical"] and len(result["kinds"]) == 4 and not result["set_aside"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_and_prints_the_command_that_continues(ssd, shapes, number):
    slow = callback_file("def on_step_end(self, e): time.sleep(0.3)")
    with Process("-m", "ssd.main", *TINY, *LIGHT, "--data", shapes, "--loader", "torch", "--epochs", 2, *slow) as run:
        run.wait_for("step 0:")
        os.killpg(run.popen.pid, number)  # as a terminal and SLURM do, to the workers too
        output = run.finish(128 + number)
    assert "Traceback" not in output
    command = shlex.split(output.partition("To continue:\n")[2].splitlines()[0])
    assert "ssd evaluate --checkpoint runs/" in output
    assert command[1:3] == ["-m", "ssd.main"] and "Resuming" in ssd(*command[3:])
    (folder,) = Path("runs").iterdir()
    assert [row["iteration"] for row in rows(folder)] == list(range(6))


@pytest.mark.any_network
def test_checkpoint_resumes_from_an_epoch(train):
    train(*RICH, "--save", "unbroken")
    shutil.copytree("unbroken", "run")
    assert "step 3" in train("--checkpoint", "run/epoch_0.pt", "--epochs", 2)
    assert_same_run("run", "unbroken")


def test_other_data_or_another_network_is_refused_and_nothing_is_overwritten(train, trained):
    shutil.copytree(trained, "run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "already holds a run" in train(status=2)
    assert "labels differ" in train("--resume", "--data", write_shapes("more", train=13), status=2)
    assert "classes differ" in train("--resume", "--data", write_shapes("other", classes="xyz"), status=2)
    assert "another network" in train("--resume", "--backbone", "resnet34", status=2)
    assert "another network" in train("--resume", "--image-size", 160, status=2)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


@pytest.mark.any_network
def test_a_run_resumes_on_moved_data_of_which_an_image_went_bad(train, shapes):
    train(*signal_at(0), status=143)
    shutil.copytree(shapes, "moved")
    Path("moved/train/train_0003.jpg").write_text("gone")
    assert "12 were usable and now 11" in train("--resume", "--data", "moved")


@pytest.mark.any_network
def test_a_damaged_last_checkpoint_is_named_and_passed_over(train):
    train(*RICH, "--save", "unbroken")
    train(*RICH, *signal_at(4), status=143)
    os.truncate("run/last.pt", 10**6)
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"iteration": 5, "ep')
    assert "last.pt is damaged" in train(*RICH, "--resume")
    assert_same_run("run", "unbroken")
    for path in Path("run").glob("*.pt"):
        os.truncate(path, 10)
    assert "No checkpoint in run can be read" in train(*RICH, "--resume", status=2)


@pytest.mark.any_network
def test_a_full_disk_leaves_the_last_checkpoint_whole(train):
    train()
    before, limits = Path("run/last.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        output = train("--resume", "--epochs", 3, status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "the run goes on" in output and "Error: run/epoch_2.pt could not be saved" in output
    assert Path("run/last.pt").read_bytes() == before and not list(Path("run").glob("*.partial"))


@pytest.mark.any_network
def test_a_best_checkpoint_that_could_not_be_saved_is_saved_later(train):
    blocked = callback_file(
        "def on_run_start(self, e): os.mkdir('run/best.pt')\n"
        "def on_checkpoint(self, e): pass\n"
        "def on_epoch_start(self, e):\n"
        "    if e.epoch == 1: os.rmdir('run/best.pt')"
    )
    still = ["--lr", 0, "--freeze-bn", "all", "--eval-interval", 1, "--epochs", 2]
    assert "best.pt could not be saved" in train(*still, *blocked)
    assert load("run/best.pt")["epoch"] == 1


@pytest.mark.any_network
def test_a_loss_that_stays_non_finite_stops_the_run_and_keeps_good_weights(train):
    poison = callback_file(
        "def on_step_start(self, e):\n    if e.iteration == 4: e.network.conf[0].bias.data.fill_(torch.nan)"
    )
    assert "not been finite for 10 steps" in train("--epochs", 9, "--checkpoint-interval", 1, *poison, status=2)
    assert load()["iteration"] == 4 and rows()[-1]["loss"] is None
    assert all(tensor.isfinite().all() for tensor in load()["model"].values())


def test_one_overflow_costs_one_step(train):
    overflow = callback_file(
        "def on_step_start(self, e):\n"
        "    self.hook = e.network.feature_extractor.register_forward_hook(lambda m, i, o: o / (e.iteration != 1))\n"
        "def on_step_end(self, e): self.hook.remove()"
    )
    train(*overflow)
    assert [row["loss"] is None for row in rows()] == [False, True, False]
    assert all(tensor.isfinite().all() for tensor in load()["model"].values())


@pytest.mark.parametrize("loader", ["dali", "torch"])
@pytest.mark.any_network
def test_evaluations_leave_no_threads_files_or_tensors_behind(train, loader):
    watch = callback_file(
        "def on_evaluation_end(self, e):\n"
        "    import gc, psutil\n"
        "    if e.epoch in (1, 6):\n"
        "        gc.collect(); me = psutil.Process()\n"
        "        tensors = sum(type(o) is torch.Tensor for o in gc.get_objects())\n"
        "        print('held', me.num_threads(), me.num_fds(), tensors, len(me.children()))"
    )
    flags = ["--epochs", 7, "--bs", 12, "--eval-interval", 1, "--freeze", "^(feature|add)", "--keep-last", 0]
    output = train(*flags, "--loader", loader, *watch)
    early, late = ([int(n) for n in line.split()[1:]] for line in output.splitlines() if line.startswith("held"))
    assert all(after <= before + 4 for before, after in zip(early, late)), (early, late)
