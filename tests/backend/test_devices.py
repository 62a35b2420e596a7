"""``pytest -m device``: each library on its accelerator, or on the CPU where it has none."""

import jax
import numpy as np
import pytest

import jaxmv as mv
from jaxmv._arrays.arrays import to_numpy
from tests.support import assert_close, float32, simulate, with_holes

pytestmark = pytest.mark.device

JOBS = {
    "batch": (np.stack([simulate(300, 12, 3, seed) for seed in range(8)]), lambda x: mv.efa(x, 3).loadings),
    "too many factors": (
        np.stack([simulate(300, 12, 2 + seed % 2, seed) for seed in range(8)]),
        lambda x: mv.efa(x, 3).discrepancy,
    ),
    "large": (simulate(600, 80, 3), lambda x: mv.efa(x, 3, rotation="oblimin").scores(x)),
    "incomplete": (
        with_holes(simulate(300, 9, 3), 0.05),
        lambda x: mv.cfa(x, {j: [j, j + 3, j + 6] for j in range(3)}).loadings,
    ),
    "wide": (simulate(40, 1100, 3), lambda x: mv.efa(x, 3, method="minres", rotation="geomin").loadings),
    "cca": (simulate(600, 12, 3), lambda x: mv.cca(x[:, :6], x[:, 6:], 3).correlations),
}


@pytest.fixture(params=["jax", pytest.param("torch", marks=pytest.mark.torch), "cupy"])
def place(request, as_on_an_accelerator):
    library = pytest.importorskip(request.param)
    if request.param == "torch":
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


def test_a_callers_vmap_joins_the_batch_of_a_device(as_on_an_accelerator):
    x = np.stack([simulate(200, 7, 1 + seed % 2, seed) for seed in range(6)]).reshape(2, 3, 200, 7)
    floors = np.array([0.005, 0.5])

    def fit(x, floor=0.005):
        return mv.efa(x, 2, rotation=None, min_uniqueness=floor).discrepancy

    assert_close(jax.vmap(fit)(float32(x)), fit(x), 3e-4)
    assert_close(jax.vmap(fit)(float32(x), float32(floors)), list(map(fit, x, floors)), 3e-4)
