"""`python -m simulated_gpu MODULE ARGUMENTS` is `python -m MODULE ARGUMENTS` on the simulated GPU."""

import os
import runpy
import sys

import simulated_gpu

if not simulated_gpu.IS_ACTIVE:
    os.execve(sys.executable, sys.orig_argv, os.environ | simulated_gpu.environment())

from simulated_gpu.operators import Simulation

del sys.argv[0]
with Simulation():
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
