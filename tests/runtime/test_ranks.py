"""Real torchrun, on the loopback interface. A "node" is a rank with a folder of its own."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from helpers import (
    LIGHT,
    ROOT,
    TINY,
    Process,
    assert_same_run,
    callback_file,
    free_port,
    load,
    python,
    read_json,
    rows,
    torchrun,
    write_shapes,
)

from ssd.errors import UserError
from ssd.model.folding import for_inference
from ssd.model.network import SSD
from ssd.runtime.ranks import Placement, find_placement
from ssd.spec import ModelSpec

SMALL = [*TINY, *LIGHT]
FLAGS = [*SMALL, "--bs", 2, "--epochs", 2, "--deterministic", "--ema", 0.9, "--save", "run"]
SLOW = "def on_step_end(self, e): time.sleep(0.3)"


@contextmanager
def nodes(*flags, restarts=0, second=()):
    """torchrun is needed only to restart them. Otherwise they get its environment, which spares two processes."""
    port, started = free_port(), []
    with ExitStack() as stack:
        for node, own in enumerate([(), second]):
            launcher = torchrun(1, 2, node, port, restarts) if restarts else []
            place = {"RANK": str(node), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            env = {"OMP_NUM_THREADS": "1"} | ({} if restarts else place)
            process = Process(*launcher, "-m", "ssd.main", *flags, *own, cwd=f"node{node}", env=env)
            started.append(stack.enter_context(process))
        yield started


@pytest.fixture
def two_copies(shapes):
    for node in (0, 1):
        shutil.copytree(shapes, f"node{node}/data")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, shapes):
    """Two ranks, each of which also saves its own weights."""
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "spy.py").write_text(
        "import os, sys, torch\n"
        "from torch.optim.optimizer import register_optimizer_step_post_hook as after_step\n"
        "from ssd.main import main\n"
        "after_step(lambda o, *_: torch.save(o.param_groups[1]['params'], f'rank{os.environ[\"RANK\"]}.pt'))\n"
        "torch.set_num_threads = lambda n: None\n"
        "sys.exit(main())\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        python(*torchrun(), "spy.py", *FLAGS, "--data", shapes)
    return folder / "run"


def test_two_ranks_end_with_equal_weights(unbroken):
    first, second = (load(unbroken.parent / f"rank{rank}.pt") for rank in (0, 1))
    assert all(a.equal(b) for a, b in zip(first, second, strict=True))
    assert read_json(unbroken / "summary.json")["world_size"] == 2


def test_two_ranks_train_like_one_with_both_batches(train, unbroken):
    """BatchNorm sees the same pairs of images either way, so the logged loss must be the ranks' mean."""
    train(*FLAGS, "--accumulate", 2)
    assert [row["loss"] for row in rows()][:2] == pytest.approx([row["loss"] for row in rows(unbroken)][:2], rel=1e-4)
    assert [row["lr"] for row in rows()] == [row["lr"] for row in rows(unbroken)]


def test_sigterm_then_another_number_of_ranks(train, shapes):
    flags = [*FLAGS, "--data", shapes, "--loader", "torch", *callback_file(SLOW)]
    with Process(*torchrun(), "-m", "ssd.main", *flags) as run:
        run.wait_for("step 0:")
        run.popen.send_signal(signal.SIGTERM)
        output = run.finish(None)
    assert re.search(r"To continue:\n.*torch.distributed.run.*--resume", output) and "SIGKILL" not in output
    stopped = load()
    assert stopped["progress"]["position"] == 4 * stopped["iteration"] > 0
    assert "had 2 ranks and a global batch of 4; now it has 1 and 2" in train(*FLAGS, "--resume")
    assert load()["iteration"] == stopped["iteration"] + (24 - stopped["progress"]["position"]) // 2


def test_two_nodes_restart_after_a_kill_and_end_like_an_unbroken_run(two_copies, unbroken):
    flags = [*FLAGS, "--data", "data", "--resume", "--checkpoint-interval", 1, *callback_file(SLOW)]
    with nodes(*flags, restarts=3) as (first, second):
        first.wait_for("step 2:")
        second.children()[0].kill()
        assert "Another rank died" in first.finish()
        second.finish()
    assert read_json("node0/run/summary.json")["resumed_at"] > 0
    assert not Path("node1/run").exists()
    assert_same_run("node0/run", unbroken)


def test_two_nodes_score_every_image_once(two_copies, ssd, trained):
    shutil.copy(trained / "last.pt", "node0")
    flags = ["--mode", "evaluation", "--checkpoint", "last.pt", "--data", "data", "--save", "run", "--ebs", 1]
    flags += ["--no-cuda"]
    with nodes(*flags) as launchers:
        for launcher in launchers:
            launcher.finish()
    os.chdir("node0")
    ssd(*flags, "--save", "alone")
    shared, alone = read_json("run/detections.json"), read_json("alone/detections.json")
    assert [item["image_id"] for item in shared] == [item["image_id"] for item in alone]
    assert len({item["image_id"] for item in shared}) == 5
    assert read_json("run/summary.json")["mAP"] == pytest.approx(read_json("alone/summary.json")["mAP"], abs=1e-6)


@pytest.mark.parametrize(
    ("second", "says"),
    [
        (["--data", "other"], "nodes see different data"),
        (["--warmup", 3], "different settings: --warmup"),
        (["--data", "nowhere"], "nowhere does not exist"),
    ],
)
def test_a_mistake_on_one_node_ends_both_with_the_cause(two_copies, second, says):
    write_shapes("node1/other", train=11)
    with nodes(*FLAGS, "--data", "data", second=second) as launchers:
        assert all(says in launcher.finish(None) for launcher in launchers)


def test_a_fault_in_mid_run_reaches_the_other_node(two_copies):
    with nodes(*FLAGS, "--data", "data", "--epochs", 30) as (first, second):
        first.wait_for("step 0:")
        shutil.rmtree("node1/data/train")
        assert re.search("Rank 1 on .* failed: 4 images can no longer be read", first.finish(None))
        second.finish(None)


def test_tasks_started_by_srun_are_ranks_of_one_benchmark_that_counts_each_image_once(shapes):
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_NNODES": "1", "MASTER_PORT": str(free_port())}
    tasks = [job | {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)} for task in (0, 1)]
    arguments = ["-m", "ssd.main", *SMALL, "--data", shapes, "--mode", "benchmark-training"]
    arguments += ["--benchmark-warmup", 1, "--benchmark-iterations", 3]
    with Process(*arguments, env=tasks[0]) as first, Process(*arguments, env=tasks[1]) as second:
        (fps,) = re.findall(r"Training performance = ([\d.]+) FPS", first.finish() + second.finish())
    (folder,) = Path("runs").iterdir()
    summary = read_json(folder / "summary.json")
    assert summary["world_size"] == 2 and float(fps) == pytest.approx(3 * 4 * 2 / summary["seconds"], rel=1e-3)


def test_a_network_with_sync_batch_norm_can_be_copied_for_evaluation():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        network, images = SSD(ModelSpec("resnet18", 128)).eval(), torch.randn(1, 3, 128, 128)
        expected = network(images)
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(network, torch.distributed.new_group())
        torch.testing.assert_close(for_inference(network)(images), expected, atol=1e-3, rtol=1e-3)
    finally:
        torch.distributed.destroy_process_group()


def test_slurms_environment(monkeypatch):
    for name, value in {"SLURM_NTASKS": "16", "SLURM_NNODES": "2", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert find_placement() == Placement()  # the batch script's own shell
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    with pytest.raises(UserError, match="MASTER_ADDR"):
        find_placement()


@pytest.mark.slow
def test_the_batch_script_requeues_and_resumes(shapes):
    """SLURM's commands are stand-ins; the script, torchrun and the signal are real."""
    Path("bin").mkdir()
    stand_ins = {
        "srun": 'while [[ $1 == --* ]]; do shift; done; echo $$ > step.pid; SLURM_NODEID=0 exec "$@"',
        "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "scontrol $*"; fi',
        "scancel": 'kill -TERM "$(cat step.pid)"',
    }
    for name, line in stand_ins.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{line}\n")
        Path("bin", name).chmod(0o755)
    env = {
        "PATH": os.pathsep.join([str(Path("bin").resolve()), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_JOB_NODELIST": "n1", "RANKS_PER_NODE": "1",
        "MASTER_PORT": str(free_port()),
    }  # fmt: skip
    command = ["bash", ROOT / "scripts/slurm.sbatch", *SMALL, "--data", shapes, "--epochs", 2, *callback_file(SLOW)]
    shell = ["-c", "import os, sys; os.execvp('bash', sys.argv[1:])", *command]
    with Process(*shell, env=env) as job:
        job.wait_for("step 0:")
        job.popen.send_signal(signal.SIGUSR1)
        assert "scontrol requeue 7" in job.finish()
    output = python(*shell, env=env)
    assert "Resuming" in output and "requeue" not in output
    assert [row["iteration"] for row in rows("runs/slurm-7")] == list(range(6))


@pytest.mark.parametrize("script", sorted((ROOT / "scripts").glob("*.s[bh]*")), ids=lambda path: path.name)
def test_scripts_parse(script):
    assert subprocess.run(["bash", "-n", script]).returncode == 0


@pytest.mark.parametrize(
    ("more", "size"),
    [
        ({"SLURM_PTY_PORT": "4000"}, 1),
        ({"SLURM_STEP_ID": "4294967290"}, 1),
        ({"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": "own"}, 4),  # a new srun from such a shell
        ({}, 4),
    ],
)
def test_one_process_in_an_interactive_shell_waits_for_no_others(monkeypatch, more, size):
    job = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_NNODES": "1", "SLURM_STEP_ID": "0"}
    job |= {"SLURM_PROCID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in (job | more).items():
        monkeypatch.setenv(name, str(os.getpid()) if value == "own" else value)
    assert find_placement().size == size


@pytest.mark.parametrize(("gpus", "batch", "warmup"), [(1, 256, 300), (4, 256, 1200), (8, 128, 1200)])
def test_the_coco_script_has_nvidias_settings(gpus, batch, warmup):
    Path("torchrun").write_text('#!/bin/sh\necho "$@"\n')
    Path("torchrun").chmod(0o755)
    env = os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    line = subprocess.check_output(["bash", ROOT / "scripts/coco.sh", str(gpus), "coco", "run"], env=env, text=True)
    assert f"--batch-size {batch} --warmup {warmup} " in line and ("2.7e-3" in line) == (gpus > 1)
