"""One text on every array library: types, batches, transformations and compilation."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxmv as mv
from jaxmv._arrays.arrays import to_numpy
from tests.support import STRONG, THREE, assert_close, float32, quietly, rows, run_python, samples, simulate, with_holes

HS = rows("holzinger")


def factor_job(x, **options):
    fit = mv.efa(x, 3, **options)
    return (
        fit.loadings,
        fit.factor_correlation,
        fit.scores(x),
        fit.log_prob(x),
        fit.goodness_of_fit().p_value,
        fit.log_det,
    )


def canonical_job(x):
    fit = mv.cca(x[..., :3], x[..., 3:7], 2, confounds=x[..., 7:])
    return fit.x_weights, fit.y_redundancy, fit.tests().p_value, fit.transform(x[..., :3], confounds=x[..., 7:])


def confirmatory_job(x):
    fit = mv.cfa(x, THREE, residual_covariances=[(6, 7)])
    return (
        fit.loadings,
        fit.goodness_of_fit().rmsea_interval,
        fit.scores(x, method="anderson_rubin"),
        mv.reliability(fit).omega,
    )


def small_jobs(x):
    fit = mv.efa(x, 3, method="minres", rotation="promax")
    aligned = fit.align(mv.efa(x, 3, method="principal_factor_once", rotation=None), how="orthogonal")
    return (
        aligned.loadings,
        fit.align(aligned).loadings,
        fit.residuals,
        mv.adequacy(x).kmo,
        mv.cca_loss(x[..., :3], x[..., 3:]),
    )


JOBS = [factor_job, lambda x: factor_job(x, rotation="geomin"), canonical_job, confirmatory_job, small_jobs]


def assert_same(found, expected, like, tolerance):
    for a, b in zip(found, expected, strict=True):
        assert type(a) is type(like) and a.dtype == like.dtype and a.device == like.device
        assert_close(to_numpy(a), b, tolerance)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("x", [HS, np.stack([HS[:200], HS[100:300]])], ids=["single", "batch"])
def test_array_api_strict_agrees_with_numpy(job, x):
    given = array_api_strict.asarray(x, device=array_api_strict.Device("device1"))
    assert_same(job(given), job(x), given, 1e-7)


@pytest.mark.parametrize(
    "x", [with_holes(HS, 0.03), simulate(200, 70, 3), simulate(30, 1100, 3)], ids=["incomplete", "large", "wide"]
)
def test_array_api_strict_takes_every_route(x):
    given = array_api_strict.asarray(x)
    assert_same(factor_job(given), factor_job(x), given, 1e-6)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("gradient", [False, True])
def test_pytorch_agrees_with_numpy(job, gradient, torch):
    for x in (HS, np.stack([HS[:200], HS[100:300]])):
        given = torch.tensor(x, dtype=torch.float32, requires_grad=gradient)
        found = job(given)
        assert_same(found, job(x), given, 1e-4)
        assert found[0].requires_grad == found[-1].requires_grad == gradient


@pytest.mark.quick
@pytest.mark.parametrize("job", [factor_job, canonical_job])
def test_jax_float64_agrees_with_numpy(job, x64):
    @given(samples(301, 9, 3, powers=1))
    def check(x):
        with quietly():
            assert_same(job(jnp.asarray(x)), job(x), jnp.asarray(x), 1e-6)

    check()


@pytest.mark.parametrize("job", JOBS)
@settings(max_examples=4)
@given(x=st.lists(samples(60, 9, 3, communalities=STRONG, powers=1), min_size=4, max_size=4).map(np.stack))
def test_a_batch_equals_a_loop(job, x):
    batch = job(x.reshape(2, 2, 60, 9))
    for index in range(4):
        with quietly():
            alone = job(x[index])
        for a, b in zip(batch, alone, strict=True):
            assert_close(a[divmod(index, 2)], b, 1e-6)


def troubled_batch():
    x = np.stack([HS] * 4)
    x[1, :, 2], x[3, 5, 5] = 7, np.inf
    return x


@pytest.mark.parametrize("transform", [None, jax.vmap], ids=["numpy", "vmap"])
def test_a_bad_member_of_a_batch_is_flagged_and_spoils_no_other(transform):
    def fits(x):
        return mv.efa(x, 3), mv.cca(x[..., :3], x[..., 3:])

    factors, pairs = (
        fits(troubled_batch()) if transform is None else jax.jit(transform(fits))(float32(troubled_batch()))
    )
    assert factors.converged.tolist() == pairs.converged.tolist() == [True, False, True, False]
    assert np.isnan(factors.loadings[1::2]).all() and np.isnan(pairs.correlations[1::2]).all()
    assert_allclose(factors.loadings[2], mv.efa(HS, 3).loadings, atol=1e-4)
    assert all(leaf.shape[0] == 4 for leaf in jax.tree.leaves((factors, pairs)))


def test_dtypes_follow_the_input():
    assert mv.efa(HS.astype(np.float32), 3).loadings.dtype == np.float32
    assert mv.efa(HS.astype(np.float16), 3).loadings.dtype == np.float32
    assert mv.efa(np.round(10 * HS).astype(int), 3).loadings.dtype == np.float64
    assert mv.moments(jnp.asarray(HS, jnp.bfloat16)).covariance.dtype == jnp.float32
    assert isinstance(mv.efa(HS, 3).scores(float32(HS)), jax.Array)


def test_jax_and_pytorch_do_not_mix(torch):
    with pytest.raises(TypeError, match=r"jax.* and torch"):
        mv.cca(float32(HS[:, :3]), torch.tensor(HS[:, 3:]))


@contextmanager
def compilations():
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_numpy_input_compiles_nothing():
    with quietly(), compilations() as seen:
        for job in JOBS:
            job(HS[:123])
        mv.bootstrap(mv.efa(HS, 2), HS, n_resamples=3), mv.standard_errors(mv.efa(HS, 2), HS)
    assert not seen


@pytest.mark.quick
def test_a_second_call_compiles_nothing_whatever_the_names_and_numeric_options(monkeypatch):
    monkeypatch.setattr("jaxmv._arrays.kernels._PROGRAMS_KEPT", 10**6)  # Whatever other tests have compiled.
    x = float32(HS[:, :5])
    covariance, left, right = float32(np.cov(HS[:, :5].T)), x[:, :2], x[:, 2:]

    def calls(names, number, **options):
        moments = mv.Moments.from_covariance(covariance, int(1000 * number), names=list(names))
        fit = mv.efa(moments, 2, rotation=mv.criteria.Geomin(number), **options)
        (
            fit.scores(x),
            fit.communalities,
            mv.cca(left, right, shrinkage=number),
            mv.cca_loss(left, right, shrinkage=number),
        )

    with quietly(), compilations() as first:
        calls("abcde", 0.1)
    with quietly(), compilations() as second:
        calls("vwxyz", 0.2, min_uniqueness=0.01, tol=1e-3, max_iter=50)
    assert first and not second


@pytest.mark.quick
@pytest.mark.skipif(sys.platform != "linux" or jax.default_backend() != "cpu", reason="counts Linux's memory maps")
def test_a_loop_over_many_shapes_gets_back_the_memory_maps_of_compiled_kernels(monkeypatch):
    def maps_after(sizes):
        for n in sizes:
            mv.moments(jax.device_put(HS[:n].astype(np.float32)))
        return Path("/proc/self/maps").read_text().count("\n")

    monkeypatch.setattr("jaxmv._arrays.kernels._PROGRAMS_KEPT", 1)
    before = maps_after([29, 30])
    monkeypatch.setattr("jaxmv._arrays.kernels._PROGRAMS_KEPT", 10**6)
    crowded = maps_after(range(31, 51))
    monkeypatch.setattr("jaxmv._arrays.kernels._PROGRAMS_KEPT", 20)
    assert maps_after([51]) < (before + crowded) / 2


def test_a_fit_is_the_carry_of_a_scan():
    windows = np.stack([HS[i : i + 200] for i in (0, 50, 100)])

    def step(previous, window):
        fit = mv.efa(window, 3, init=previous).align(previous)
        return fit, fit.loadings

    first = mv.efa(float32(HS), 3)
    found = jax.lax.scan(step, first, float32(windows))[1]
    assert_allclose(found, mv.efa(windows, 3).align(np.asarray(first.loadings)).loadings, atol=1e-3)


def test_a_fit_makes_no_host_callback_and_asks_for_full_precision():
    program = str(
        jax.make_jaxpr(jax.grad(lambda x: mv.efa(x, 3).loadings.sum() + mv.cca_loss(x[:, :3], x[:, 3:])))(float32(HS))
    )
    assert "callback" not in program
    assert program.count("precision=(Precision.HIGHEST") == program.count("dot_general") > 0


def test_large_batches_of_decompositions_side_by_side_do_not_deadlock():
    run_python("""
        import jax, numpy as np, jaxmv as mv
        x = jax.numpy.asarray(np.random.default_rng(0).normal(size=(600, 50, 40)))
        loss = jax.jit(jax.vmap(jax.grad(lambda x: mv.cca_loss(x[:, :20], x[:, 20:]))))
        for _ in range(10):
            assert np.isfinite(loss(x)).all()
    """)


def test_calls_from_several_threads_are_safe():
    def job(seed):
        x = simulate(301, 9, 3, seed % 4)
        return mv.efa(float32(x) if seed % 2 else x, 3).loadings

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(job, range(16)))
    for seed, loadings in enumerate(found):
        assert (loadings == job(seed)).all()


def test_concrete_arrays_can_be_closed_over_under_jit():
    x, left, right = float32(HS), float32(HS[:, :3]), float32(HS[:, 3:])
    fit, moments = mv.efa(x, 3), mv.moments(x)

    def calls(c):
        results = mv.cca(left, right, shrinkage=c), mv.efa(x, 3), mv.efa(moments, 3), mv.cfa(x, THREE), mv.adequacy(x)
        return results, mv.discrepancy(fit, x), fit.scores(x), fit.goodness_of_fit(), mv.standard_errors(fit, x)

    assert jax.eval_shape(calls, 0.3)[0][0].correlations.shape == (3,)
