"""Importing this lets Inductor and Triton compile for an H100, down to machine code. Its launches do nothing."""

import triton
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver


class _Loader:
    def load_binary(self, *arguments):
        module, function, registers, spills, most_threads = 1, 1, 32, 0, 1024
        return module, function, registers, spills, most_threads

    def unload_module(self, module):
        pass

    def get_device_properties(self, device):
        rates = dict.fromkeys(("sm_clock_rate", "mem_clock_rate", "mem_bus_width"), 1)
        return rates | {"max_shared_mem": 227 << 10, "multiprocessor_count": 132, "max_num_regs": 65536, "warpSize": 32}


class _Driver(CudaDriver):
    def __init__(self):
        GPUDriver.__init__(self)
        self.utils = _Loader()
        self.launcher_cls = lambda *kernel: lambda *args, **kwargs: None


def _keep_first_configuration():
    """Autotuning would time launches that do nothing."""
    initialise = CachingAutotuner.__init__

    def with_one_configuration(self, fn, triton_meta, configs, *args, **kwargs):
        initialise(self, fn, triton_meta, configs[:1], *args, **kwargs)

    CachingAutotuner.__init__ = with_one_configuration


triton.runtime.driver.set_active(_Driver())
_keep_first_configuration()
config.compile_threads = 1
config.use_static_cuda_launcher = config.use_static_triton_launcher = False
config.triton.autotune_pointwise = config.dynamic_scale_rblock = False
