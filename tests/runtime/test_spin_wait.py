from contextlib import ExitStack

import pytest
from helpers import Process, python

from ssd.runtime.hardware import cpu_affinity

pytestmark = pytest.mark.skipif(len(cpu_affinity()) < 2, reason="needs two cores")
TWO_CORES = f"import os; os.sched_setaffinity(0, {sorted(cpu_affinity())[:2]})\n"
CHOOSE = (
    "from ssd.runtime.host import shorten_spin_on_shared_cores\n"
    "shorten_spin_on_shared_cores()\n"
    "print(os.environ.get('GOMP_SPINCOUNT'))"
)


def spin_count(first="", **env):
    return python("-c", TWO_CORES + first + CHOOSE, env={"OMP_NUM_THREADS": "2"} | env).strip()


def test_busy_cores_shorten_the_spin_unless_the_user_chose_it():
    with ExitStack() as stack:
        for core in sorted(cpu_affinity())[:2]:
            program = f"import os; os.sched_setaffinity(0, [{core}]); print('busy', flush=True)\nwhile True: pass"
            stack.enter_context(Process("-c", program)).wait_for("busy")
        assert spin_count() == "3000"
        assert spin_count(GOMP_SPINCOUNT="7") == "7"
        assert spin_count(OMP_WAIT_POLICY="active") == "None"


def test_free_cores_keep_openmps_default():
    idle = "import psutil; psutil.cpu_percent = lambda *_, **__: [5.0] * os.cpu_count()\n"  # other tests are running
    assert spin_count(idle) == "None"
