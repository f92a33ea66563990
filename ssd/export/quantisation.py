"""An fp32 ONNX graph's network in int8, by ONNX Runtime's static quantiser."""

import logging
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

# The first layers' channels differ most in range, so one scale for all of them costs most there.
EARLY_WEIGHTS_IN_FP32 = 0.01  # as a share of all the weights


def _later_layers(graph: Any) -> set[str]:
    """The names of the convolutions and linear layers, without the first ones."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    layers = [node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in sizes]
    so_far = np.cumsum([sizes[node.input[1]] for node in layers])
    return {node.name for node, weights in zip(layers, so_far) if weights > EARLY_WEIGHTS_IN_FP32 * so_far[-1]}


def _reached(starts: set[str], nodes: Iterable[Any], takes: str, gives: str) -> set[str]:
    names: set[str] = set()
    tensors: set[str] = set()
    for node in nodes:
        if node.name in starts or tensors.intersection(getattr(node, takes)):
            names.add(node.name)
            tensors.update(getattr(node, gives))
    return names


def _nodes_to_quantise(graph: Any) -> list[str]:
    """The later layers and all that lies between them, which leaves out normalisation, decoding and NMS."""
    layers = _later_layers(graph)
    downstream = _reached(layers, graph.node, "input", "output")
    return sorted(downstream & _reached(layers, reversed(graph.node), "output", "input"))


@contextmanager
def _root_logger_untouched() -> Iterator[None]:
    """The quantiser logs to the root logger. If that has no handler, Python gives it one for good."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def quantised(graph: Any, batches: Iterable[np.ndarray]) -> Any:
    """`batches` are inputs of the graph, on which the range of each activation is measured."""
    import onnx  # an extra
    from onnxruntime import quantization

    feeds = ({"images": batch} for batch in batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as scratch, _root_logger_untouched():
        source, target = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
        source.write_bytes(graph.SerializeToString())
        quantization.quantize_static(
            source,
            target,
            Reader(),
            nodes_to_quantize=_nodes_to_quantise(graph.graph),
            per_channel=True,
            reduce_range=True,  # with 8-bit weights, the sums saturate on x86 processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={"CalibMovingAverage": True},  # the mean of the batches' ranges: one outlier can't widen it
        )
        return onnx.load(target)
