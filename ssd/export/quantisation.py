"""Post-training int8 quantisation of an fp32 ONNX graph, with ONNX Runtime's static quantiser."""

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


def _layers_to_quantise(graph: Any) -> set[str]:
    """Return the names of the convolutions and linear layers, except the first ones, which stay in fp32."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    layers = [node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in sizes]
    cumulative = np.cumsum([sizes[node.input[1]] for node in layers])
    return {node.name for node, weights in zip(layers, cumulative) if weights > EARLY_WEIGHTS_IN_FP32 * cumulative[-1]}


def _reachable_nodes(starts: set[str], nodes: Iterable[Any], incoming: str, outgoing: str) -> set[str]:
    """Return the names of the nodes in `starts` and of all nodes that can be reached from them.

    `incoming` and `outgoing` name the node's attributes to follow: "input" and "output" to go downstream through nodes
    in topological order, or the reverse of both to go upstream.
    """
    names: set[str] = set()
    tensors: set[str] = set()
    for node in nodes:
        if node.name in starts or tensors.intersection(getattr(node, incoming)):
            names.add(node.name)
            tensors.update(getattr(node, outgoing))
    return names


def _nodes_to_quantise(graph: Any) -> list[str]:
    """Return the layers to quantise and all nodes between them. That leaves out normalisation, decoding and NMS."""
    layers = _layers_to_quantise(graph)
    downstream = _reachable_nodes(layers, graph.node, "input", "output")
    return sorted(downstream & _reachable_nodes(layers, reversed(graph.node), "output", "input"))


@contextmanager
def _root_logger_untouched() -> Iterator[None]:
    """Keep the quantiser's logging from adding a handler to the root logger.

    It logs to the root logger, and if that has no handler, Python gives it a permanent one.
    """
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def quantised(graph: Any, batches: Iterable[np.ndarray]) -> Any:
    """Return an int8 version of an fp32 ONNX `ModelProto`.

    `batches` are inputs of the graph, on which the range of each activation is calibrated.
    """
    import onnx  # an optional dependency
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
