import os
from pathlib import Path

# Test workers share the cores, and BLAS threads that wait on each other make small products a hundred times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def room_to_compile():
    """The suite compiles more programs than Linux has memory maps for: see ``_arrays/kernels.py``."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """JAX and PyTorch arrays take an accelerator's row of the table, wherever they lie."""
    from jaxmv._arrays.placement import PLACEMENTS

    for library in ("jax", "torch"):
        monkeypatch.setitem(PLACEMENTS, (library, "cpu"), PLACEMENTS[library, "accelerator"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "torch" in item.fixturenames:
            item.add_marker(pytest.mark.torch)
