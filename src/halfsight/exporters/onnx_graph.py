"""An ONNX graph under construction, and the arrays that it computes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

# onnxruntime has few kernels for narrow types, so the graph holds them in wider ones.
_STORAGE_DTYPES = {
    **dict.fromkeys(("int8", "int16", "uint8", "uint16", "int32"), np.int32),
    **dict.fromkeys(("uint32", "int64"), np.int64),
    **dict.fromkeys(("float16", "bfloat16", "float32"), np.float32),
    "float64": np.float64,
    "bool": np.bool_,
}


class Value(NamedTuple):
    """An array that the graph computes."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    """Its type in JAX, which may be narrower than its type in the graph."""
    error: str = ""
    """If not empty, why it cannot be computed. It then has no name."""


Operand = Value | np.ndarray
"""An array that the graph computes, or a constant."""


def get_storage_dtype(dtype: Any) -> np.dtype:
    """Return the type in which the graph holds arrays of `dtype`.

    Raises:
        NotImplementedError: If there is none, as for complex numbers and PRNG keys.
    """
    name = getattr(dtype, "name", None) or np.dtype(dtype).name
    if name not in _STORAGE_DTYPES:
        raise NotImplementedError(f"with the type {name}")
    return np.dtype(_STORAGE_DTYPES[name])


class Graph:
    """Collects nodes and constants."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._names = (f"v{number}" for number in itertools.count())

    def add_node(
        self, op_type: str, *inputs: Any, output_count: int = 1, **attributes: Any
    ) -> str:
        """Add a node, and return the name of its last output.

        An input is a name, a `Value`, an array, or a list or tuple of integers.
        """
        names = [self.get_name(value) for value in inputs]
        outputs = list(itertools.islice(self._names, output_count))
        # onnxruntime 1.19 and 1.20 fuse unnamed nodes into ones with clashing names.
        self._nodes.append(
            helper.make_node(op_type, names, outputs, outputs[0], **attributes)
        )
        return outputs[-1]

    def cast(self, value: Any, dtype: Any) -> Any:
        """Convert `value` to the storage type of `dtype`."""
        dtype = get_storage_dtype(dtype)
        if isinstance(value, np.ndarray):
            return value.astype(dtype)
        if not isinstance(value, Value):
            return self.add_node("Cast", value, to=_get_tensor_type(dtype))
        if get_storage_dtype(value.dtype) == dtype:
            return value
        return Value(self.cast(value.name, dtype), value.shape, dtype)

    def make_value(self, result: Any, shape: Sequence[int], dtype: Any) -> Value:
        """Return `result` as a value, wrapped or rounded to `dtype` if it is narrow."""
        if get_storage_dtype(dtype) != dtype:
            narrowed = self.add_node("Cast", result, to=_get_tensor_type(dtype))
            result = self.cast(narrowed, dtype)
        return Value(self.get_name(result), tuple(shape), dtype)

    def get_name(self, value: Any) -> str:
        """Return the name of a node input. Equal constants are stored once."""
        if isinstance(value, str | Value):
            return value if isinstance(value, str) else value.name
        if isinstance(value, list | tuple):
            value = np.array(value, np.int64)
        array = np.asarray(value, get_storage_dtype(value.dtype))
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, next(self._names))
        return self._constants[key].name

    def build_proto(
        self, inputs: Sequence[Value], outputs: Mapping[str, Operand]
    ) -> onnx.GraphProto:
        """Return the part of the graph on which `outputs` depend."""
        nodes = [
            helper.make_node(
                "Cast",
                [self.get_name(value)],
                [name],
                name,
                to=_get_tensor_type(value.dtype),
            )
            for name, value in outputs.items()
        ]
        live_names = {name for node in nodes for name in node.input}
        for node in reversed(self._nodes):
            if live_names.intersection(node.output):
                live_names.update(node.input)
                nodes.append(node)
        return helper.make_graph(
            nodes[::-1],
            "controller",
            [_make_value_info(value.name, value) for value in inputs],
            [_make_value_info(name, value) for name, value in outputs.items()],
            [value for value in self._constants.values() if value.name in live_names],
        )


def _get_tensor_type(dtype: Any) -> int:
    if np.dtype(dtype).name == "bfloat16":  # onnx 1.16 has no NumPy type for it.
        return onnx.TensorProto.BFLOAT16
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _make_value_info(name: str, value: Operand) -> onnx.ValueInfoProto:
    tensor_type = _get_tensor_type(value.dtype)
    return helper.make_tensor_value_info(name, tensor_type, value.shape)
