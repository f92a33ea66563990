"""The simulated GPU's values. Import it only in a process that has `simulated_gpu.environment()`.

Each operator runs twice. First comes torch's CUDA code, whose checks, allocations and synchronisations are real, and
whose kernels do nothing. Then the CPU's kernel computes on the same addresses. A capture records that second part.
"""

import ctypes
import gc
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
# cuDNN and cuBLAS can't start, so the outputs of these are allocated here.
IN_LIBRARIES = {"convolution", "convolution_backward", "mm", "bmm", "addmm", "baddbmm"}
# The host must read values to know the shapes of these.
READ_BY_HOST = {"nonzero", "nms", "equal", "masked_select", "_unique2"}
WITHOUT_KERNEL = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_local_scalar_dense", "set_", "resize_",
    "record_stream", "is_pinned", "_pin_memory", "_unsafe_view", "lift_fresh", "detach_",
}  # fmt: skip
# A CPU lacks these in half precision, or is very slow at them.
IN_FLOAT32 = IN_LIBRARIES | {
    "native_batch_norm", "native_batch_norm_backward", "native_layer_norm", "native_layer_norm_backward",
    "_softmax", "_log_softmax", "_log_softmax_backward_data",
}  # fmt: skip

runtime = ctypes.CDLL(None)
runtime.simulated_peak_bytes.restype = ctypes.c_size_t
_computes_values = True
_recording = None  # the kernels of the graph that is being captured


class Counts(NamedTuple):
    launches: int  # of kernels, copies and graphs
    synchronisations: int  # the host waits until a stream is empty
    event_waits: int  # it waits for one earlier point in a stream

    @classmethod
    def now(cls):
        return cls(runtime.simulated_launches(), runtime.simulated_synchronisations(), runtime.simulated_event_waits())

    def since(self):
        return Counts(*(after - before for after, before in zip(Counts.now(), self)))


def peak_bytes():
    """The most that the driver has given out since `reset_peak`."""
    return runtime.simulated_peak_bytes()


def reset_peak():
    runtime.simulated_reset_peak()
    torch.cuda.reset_peak_memory_stats()


@contextmanager
def card_with(free_bytes):
    """Inside the block, the GPU has this much free memory."""
    gc.collect()
    torch.cuda.empty_cache()
    before, _ = torch.cuda.mem_get_info()
    runtime.simulated_set_free_bytes(ctypes.c_size_t(free_bytes))
    try:
        yield
    finally:
        runtime.simulated_set_free_bytes(ctypes.c_size_t(before))


@contextmanager
def without_values():
    """Nothing is computed, so any batch size takes the same short time. Tensors made in the block read as zero."""
    global _computes_values
    gc.collect()
    torch.cuda.empty_cache()
    _computes_values = False
    runtime.simulated_stay_blank(True)
    try:
        yield
    finally:
        _computes_values = True
        runtime.simulated_stay_blank(False)


def _mapped(change, value):
    """Apply `change` to each tensor. torch's own tree functions would take most of the simulation's time."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return [_mapped(change, item) for item in value]
    return value


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _on_host(tensor):
    """A CPU tensor at the same address. Like a CUDA graph, it does not keep that memory alive."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _uploaded(tensor):
    copy = torch.empty_like(tensor, device="cuda")
    if _computes_values:
        _on_host(copy).copy_(tensor)
    return copy


def _in_float32(name, args):
    args = _mapped(lambda tensor: tensor.float() if tensor.dtype in (torch.half, torch.bfloat16) else tensor, args)
    if name in ("_softmax", "_log_softmax"):
        args[2] = False  # half_to_float
    if name == "_log_softmax_backward_data":
        args[3] = torch.float32  # input_dtype
    return args


def _as_list(results):
    return results if isinstance(results, list | tuple) else [results]


def _run_kernel(operator, name, args, kwargs, outputs):
    results = operator(*(_in_float32(name, args) if name in IN_FLOAT32 else args), **kwargs)
    for output, result in zip(_as_list(outputs), _as_list(results)):
        if not (isinstance(output, Tensor) and isinstance(result, Tensor)):
            continue
        # An operator in place has written its output already. Some outputs are empty on one device only.
        if result.data_ptr() != output.data_ptr() and result.numel() == output.numel():
            output.copy_(result.view(output.shape))


def _library_outputs(operator, name, args, kwargs):
    tensors = list(_tensors(args))
    if not all(tensor.is_cuda and tensor.dtype == tensors[0].dtype for tensor in tensors):
        raise RuntimeError(f"{name} was given tensors of different devices or types")
    without_data = _mapped(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), args)
    shapes = operator(*without_data, **kwargs)
    deciding = tensors[1:] if name == "convolution_backward" else tensors  # the gradient's layout does not count
    channels_last = any(suggest_memory_format(tensor) == torch.channels_last for tensor in deciding)

    def allocated(like):
        layout = torch.channels_last if channels_last and like.dim() == 4 else torch.contiguous_format
        return torch.empty(like.shape, dtype=like.dtype, device="cuda", memory_format=layout)

    return allocated(shapes) if isinstance(shapes, Tensor) else tuple(_mapped(allocated, shapes))


def _cuda_outputs(operator, args, kwargs):
    runtime.simulated_skip_copies(True)  # the CPU's kernel makes them
    try:
        return operator(*args, **kwargs)
    finally:
        runtime.simulated_skip_copies(False)


def _is_read_by_host(name, args):
    return name in READ_BY_HOST or (name == "index" and any(index.dtype == torch.bool for index in _tensors(args[1])))


def _simulate(operator, args, kwargs):
    name = operator._schema.name.partition("::")[2]
    if name == "cudnn_batch_norm":
        reserve = torch.empty(0, dtype=torch.uint8, device="cuda")
        return *_simulate(aten.native_batch_norm.default, args, {}), reserve
    if name == "cudnn_batch_norm_backward":
        inputs, gradient, *statistics, epsilon, _ = args
        args = gradient, inputs, *statistics, True, epsilon, [True] * 3
        return _simulate(aten.native_batch_norm_backward.default, args, {})
    if operator.is_view or name in WITHOUT_KERNEL or operator.namespace == "c10d":
        return operator(*args, **kwargs)
    device = kwargs.get("device")
    if not (device and device.type == "cuda") and not any(t.is_cuda for t in _tensors((*args, *kwargs.values()))):
        return operator(*args, **kwargs)

    def host_arguments():
        options = {key: _mapped(_on_host, value) for key, value in kwargs.items() if key != "generator"}
        return _mapped(_on_host, args), options | ({"device": torch.device("cpu")} if device else {})

    if _is_read_by_host(name, args):
        torch.cuda.current_stream().synchronize()
        host_args, host_kwargs = host_arguments()
        results = _mapped(_uploaded, operator(*host_args, **host_kwargs))
        return tuple(results) if isinstance(results, list) else results
    if name in IN_LIBRARIES:
        outputs = _library_outputs(operator, name, args, kwargs)
    else:
        outputs = _cuda_outputs(operator, args, kwargs)
    # What the host reads is copied in any case, or it would get uninitialised memory.
    if _computes_values or any(tensor.is_cpu for tensor in _tensors([outputs])):
        kernel = partial(_run_kernel, operator, name, *host_arguments(), _mapped(_on_host, outputs))
        if _recording is None:
            kernel()
        else:
            _recording.append(kernel)
    return outputs


class Simulation(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _simulate(operator, args, kwargs or {})


def _record_and_replay_graphs():
    graph_type = torch.cuda.CUDAGraph
    begin, end, launch = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

    def capture_begin(graph, *args, **kwargs):
        global _recording
        begin(graph, *args, **kwargs)
        _recording = graph.kernels = []

    def capture_end(graph):
        global _recording
        _recording = None
        end(graph)

    def replay(graph):
        launch(graph)
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for kernel in graph.kernels:
                kernel()

    graph_type.capture_begin, graph_type.capture_end, graph_type.replay = capture_begin, capture_end, replay


_record_and_replay_graphs()
torch.cuda._device_count_nvml = lambda: -1  # so that torch asks the runtime
# Fused attention has no CPU twin with the same outputs. Its plain form is made of other operators.
torch.backends.cuda.enable_cudnn_sdp(False)
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
