import jax
import numpy as np
import onnx
import onnxruntime
import pytest

from halfsight.exporters.onnx_model import IR_VERSION, OPSET
from halfsight.exporters.translator import trace_graph


def _create_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _assert_matches_jax(function, *arrays, rtol=2e-5, atol=2e-6):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        expected = jax.tree.leaves(jax.jit(function)(*arrays))
        inputs = {f"input_{index}": array for index, array in enumerate(arrays)}
        names = [f"output_{index}" for index in range(len(expected))]
        graph = trace_graph(function, inputs, names)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    onnx.checker.check_model(model, full_check=True)
    actual = _create_session(model).run(names, inputs)
    for name, result, reference in zip(names, actual, expected, strict=True):
        tolerances = (rtol, atol) if result.dtype.kind == "f" else (0, 0)
        np.testing.assert_allclose(
            result, np.asarray(reference), *tolerances, err_msg=name, strict=True
        )


@pytest.fixture
def create_session():
    """A function from an ONNX model to a single-threaded onnxruntime session."""
    return _create_session


@pytest.fixture
def assert_matches_jax():
    """A function that runs `function(*arrays)` in JAX and in ONNX, and compares."""
    return _assert_matches_jax


@pytest.fixture
def sample_normal():
    """A function from a shape to seeded float32 samples."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.normal(size=shape).astype(np.float32)
