"""A GPU without a GPU: real `cuda` tensors, torch's own allocators and real graph capture, but no timing.

`runtime.cpp` stands in for the CUDA runtime, `operators.py` computes the values, and `compiler.py` lets Triton compile.
It has no DALI operators, no NCCL, and none of cuDNN's and cuBLAS's workspaces. To run any module on it:

    PYTHONPATH=tests python -m simulated_gpu ssd.main --loader torch --backbone resnet18
"""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
from filelock import FileLock

SOURCE = Path(__file__).with_name("runtime.cpp")
HEADERS = {"nvidia-cuda-runtime": "cuda_runtime_api.h", "nvidia-cuda-crt": "crt/host_defines.h"}
IS_ACTIVE = "SIMULATED_GPU" in os.environ


class Unavailable(Exception):
    """It can't be built here."""


def _include_folder(package, header):
    try:
        (path,) = (file.locate() for file in importlib.metadata.files(package) if file.match(f"include/{header}"))
    except (importlib.metadata.PackageNotFoundError, ValueError):
        raise Unavailable(f"the simulated GPU needs torch for CUDA 13, and the headers of {package}") from None
    return str(path).removesuffix(header)


def _library():
    if sys.platform != "linux" or not shutil.which("g++"):
        raise Unavailable("the simulated GPU needs Linux and g++")
    includes = [f"-I{_include_folder(package, header)}" for package, header in HEADERS.items()]
    version = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    library = platformdirs.user_cache_path("ssd-dali", ensure_exists=True) / f"simulated-gpu-{version}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            # torch opens the driver by this name, and then finds the library that is loaded already.
            flags = ["-O1", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
            subprocess.run(["g++", *flags, *includes, SOURCE, "-o", partial], check=True)
            partial.rename(library)
    return library


def environment():
    """The variables with which a new process has the simulated GPU, and no other."""
    return {"LD_PRELOAD": str(_library()), "SIMULATED_GPU": "1", "CUDA_VISIBLE_DEVICES": "0"}
