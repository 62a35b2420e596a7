"""The programs that JAX makes of each function: their size, and what they would ask of a GPU."""

import re

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters.partial_eval import dce_jaxpr

import jaxmv as mv
from benchmarks.data import cluster_pattern
from jaxmv._arrays.records import with_internals
from tests.support import THREE


def halves(x):
    return x[..., :3], x[..., 3:]


def fitted(x):
    return mv.efa(x, 3)


CALLS = {
    "moments": lambda x: mv.moments(x, weights=1 + x[:, 0] ** 2).covariance,
    "pairwise moments": lambda x: mv.moments(x, missing="pairwise").covariance,
    "efa": lambda x: fitted(x).loadings,
    "efa of many variables": lambda x: mv.efa(jnp.tile(x, 16), 3, method="minres", rotation="promax").loadings,
    "efa of wide rows": lambda x: mv.efa(jnp.tile(x, 120), 3, rotation=None).loadings,
    "efa with empty cells": lambda x: mv.efa(x, 3, missing="fiml", rotation=None).discrepancy,
    "efa with a penalty": lambda x: mv.efa(x, 2, penalty=lambda m: (m.loadings.T @ m.loadings).sum()).loadings,
    "cfa": lambda x: mv.cfa(x, THREE).goodness_of_fit().rmsea_interval,
    "modification_indices": lambda x: mv.cfa(x, THREE).modification_indices().index,
    "scores": lambda x: mv.FactorModel(x[:9, :3], x[9] ** 2).scores(x, method="ten_berge", missing="fiml"),
    "log_prob": lambda x: mv.FactorModel(x[:9, :3], x[9] ** 2).log_prob(x),
    "sample": lambda x: mv.FactorModel(x[:9, :3], x[9] ** 2).sample(5),
    "discrepancy": lambda x: mv.discrepancy(mv.FactorModel(x[:9, :3], x[9] ** 2), x),
    "rotate": lambda x: mv.rotate(x[:, :3], "geomin").loadings,
    "rotate by a function": lambda x: mv.rotate(x[:, :3], lambda a: (a.T @ a**3).trace()).loadings,
    "align": lambda x: mv.align(x, x[::-1]).loadings + mv.align(x, x[::-1], how="orthogonal").loadings,
    "congruence": lambda x: mv.congruence(x, x),
    "cca": lambda x: mv.cca(*halves(x), 2).tests().p_value,
    "cca of wide blocks": lambda x: mv.cca(*halves(x.T), 2, shrinkage=0.5).transform(x.T[:, :3]),
    "cca_from_moments": lambda x: mv.cca_from_moments(mv.moments(x), 3).x_weights,
    "cca_loss": lambda x: mv.cca_loss(*halves(x)),
    "manova": lambda x: mv.manova(x, np.arange(60) % 3).wilks,
    "adequacy": lambda x: mv.adequacy(x).kmo,
    "parallel_analysis": lambda x: mv.parallel_analysis(x, n_resamples=3).eigenvalues,
    "reliability": lambda x: mv.reliability(fitted(x)).omega,
    "likelihood_ratio_test": lambda x: mv.likelihood_ratio_test(mv.efa(x, 2), fitted(x)).p_value,
    "standard_errors": lambda x: mv.standard_errors(fitted(x), x).loadings,
    "bootstrap": lambda x: mv.bootstrap(fitted(x), x, n_resamples=3).standard_errors.loadings,
}
TRANSFORMS = {
    "alone": lambda call: (call, (60, 9)),
    "vmap": lambda call: (jax.vmap(call), (4, 60, 9)),
    "grad": lambda call: (jax.grad(lambda x: call(x).sum()), (60, 9)),
    "vmap of grad": lambda call: (jax.vmap(jax.grad(lambda x: call(x).sum())), (4, 60, 9)),
}


def lowered(function, shape, platform="cuda"):
    traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, np.float32))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def rounded_products(program):
    return [line for line in re.findall(r".*stablehlo\.dot_general.*", program) if "HIGHEST" not in line]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("efa", "cca") else pytest.mark.exhaustive) for name in CALLS]
)
def test_a_program_for_cuda_has_no_tf32_product_and_no_callback(name, transform):
    program = lowered(*TRANSFORMS[transform](CALLS[name]))
    assert not rounded_products(program)
    assert "callback" not in program


def test_a_product_at_the_default_precision_is_noticed():
    assert rounded_products(lowered(lambda x: x @ x.T, (3, 3)))


def test_the_platform_of_a_program_decides_how_a_batch_is_solved():
    """A CPU takes members in turn, and LAPACK's batches in pieces, whichever backend is the default."""
    for call, shape in ((lambda x: fitted(x).discrepancy, (600, 60, 9)), (CALLS["cca_loss"], (600, 60, 12))):
        whole = re.compile(r"custom_call @\w*(potrf|syevd|gesdd|gesvd).*tensor<600x9x9x")
        assert whole.search(lowered(call, shape)) and not whole.search(lowered(call, shape, "cpu"))


def n_equations(jaxpr):
    return sum(1 + sum(map(n_equations, jax.extend.core.jaxprs_in_params(e.params))) for e in jaxpr.eqns)


BUDGETS = {
    "efa": (lambda x: mv.efa(x, 5), (500, 25), 1370),
    "its gradient": (jax.grad(lambda x: (mv.efa(x, 5).loadings ** 4).sum()), (500, 25), 2270),
    "efa of 100 variables": (lambda x: mv.efa(x, 10), (2000, 100), 1530),
    "cfa": (lambda x: mv.cfa(x, cluster_pattern(28, 4)), (500, 28), 835),
    "cca": (lambda x: mv.cca(x[:, :10], x[:, 10:]), (500, 20), 535),
    "geomin": (lambda x: mv.rotate(x, "geomin"), (25, 5), 640),
    "gradient with empty cells": (jax.grad(lambda x: mv.efa(x, 3, missing="fiml").loadings.sum()), (300, 9), 7500),
}


def n_needed(function, shape):
    """The equations that are left for XLA, once those that nothing uses are gone."""
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, np.float32)).jaxpr
    return n_equations(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def without_test(result):
    if isinstance(result, mv.CanonicalFit):
        return with_internals(result, scaled=None)
    return with_internals(result, spread=None) if isinstance(result, mv.FactorFit) else result


@pytest.mark.parametrize("name", BUDGETS)
def test_a_program_keeps_within_its_budget_of_equations(name):
    """The time to trace follows this count, which noise does not move. Each budget is at most a twentieth above it."""
    function, shape, budget = BUDGETS[name]
    assert n_needed(lambda x: without_test(function(x)), shape) <= budget


@pytest.mark.parametrize("fit", [fitted, lambda x: mv.cfa(x, THREE)], ids=["efa", "cfa"])
def test_a_program_that_reads_no_test_pays_nothing_for_it(fit):
    of_rows, of_moments = (n_needed(lambda x, f=f: fit(f(x)).loadings, (60, 9)) for f in (jnp.asarray, mv.moments))
    assert of_rows <= of_moments < n_needed(fit, (60, 9))


def compiled(function, shape):
    return jax.jit(function).lower(jax.ShapeDtypeStruct(shape, np.float32)).compile().as_text()


def n_kernels(program):
    """Fused loops that differ in more than their names. XLA compiles each once, and none for a library's product."""
    computations = {text.split()[0]: text for text in program.split("\n\n") if text.strip()}
    loops = [computations[name] for name in re.findall(r"kind=kLoop, calls=(%[\w.-]+)", program)]
    return len({re.sub(r"%[\w.-]+|param[\w.]+:|, metadata=.*", "", text) for text in loops})


@pytest.mark.exhaustive
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU's kernels take memory maps.")
@pytest.mark.parametrize(("shape", "m", "budget"), [((500, 25), 5, 101), ((500, 41), 4, 112)])
def test_a_fit_keeps_within_its_budget_of_kernels(shape, m, budget):
    """Each takes about three of the 65,530 memory maps that Linux allows a process, while the program lives."""
    assert 0 < n_kernels(compiled(lambda x: without_test(mv.efa(x, m)), shape)) <= budget


MOST_FUSIONS = {"efa": 100, "its gradient": 150, "efa of 100 variables": 140, "cfa": 110, "cca": 60, "geomin": 90}


@pytest.mark.exhaustive
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Other compilers fuse in other ways.")
@pytest.mark.parametrize("name", MOST_FUSIONS)
def test_a_program_for_the_estimates_keeps_within_its_budget_of_fusions(name):
    """The time to compile follows this count."""
    function, shape, _ = BUDGETS[name]

    def estimates(x):
        result = function(x)
        return result.x_weights if name == "cca" else getattr(result, "loadings", result)

    assert 0 < compiled(estimates, shape).count(" fusion(") <= MOST_FUSIONS[name]
