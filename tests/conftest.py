import os
from pathlib import Path

import hypothesis
import jax
import pytest

# On a GPU: leave room for other workers, and round as a CPU does, the same every time.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
quick = ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
flags = " ".join(["--xla_gpu_deterministic_ops=true", *quick])
os.environ.setdefault("XLA_FLAGS", flags)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_num_cpu_devices", 2)
# Compiling takes most of the suite's time, and its programs are tiny.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_enable_compilation_cache", False)
# Broadcasting across agents by accident is an error, not a worse curve.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

hypothesis.settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def test_data():
    directory = os.environ.get("HALFSIGHT_TEST_DATA")
    if not directory:
        pytest.skip("HALFSIGHT_TEST_DATA does not name the directory of recorded data")
    return Path(directory)
