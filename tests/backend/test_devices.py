"""``pytest -m device``: each library on its accelerator, or on the CPU where it has none."""

import jax
import numpy as np
import pytest

import jaxmv as mv
from jaxmv._backend.arrays import to_numpy
from tests.support import *

pytestmark = pytest.mark.device

JOBS = {
    "batch": (np.stack([simulate(300, 12, 3, seed) for seed in range(8)]), lambda x: mv.efa(x, 3).loadings),
    "large": (simulate(600, 80, 3), lambda x: mv.efa(x, 3, rotation="oblimin").scores(x)),
    "cca": (simulate(600, 12, 3), lambda x: mv.cca(x[:, :6], x[:, 6:], 3).correlations),
}


@pytest.fixture(params=["jax", pytest.param("torch", marks=pytest.mark.torch), "cupy"])
def place(request):
    library = pytest.importorskip(request.param)
    if request.param == "torch":  # A gradient keeps the work in PyTorch, as on a GPU, even on the CPU.
        device = library.accelerator.current_accelerator() if library.accelerator.is_available() else "cpu"
        return lambda x: library.tensor(x, dtype=library.float32, device=device, requires_grad=True)
    return float32 if library is jax else lambda x: library.asarray(x, dtype="float32")


@pytest.mark.parametrize("name", JOBS)
def test_results_stay_on_the_device_at_full_float32_precision(name, place):
    """TF32 products would be off by a thousandth."""
    x, job = JOBS[name]
    given = place(x)
    found = job(given)
    assert found.device == given.device and found.dtype == given.dtype
    assert_close(to_numpy(found), job(x), 3e-4)
