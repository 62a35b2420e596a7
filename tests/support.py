"""R's answers, and helpers that several test files share."""

import json
import os
import subprocess
import sys
import textwrap
import tracemalloc
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxmv as mv

REFERENCE = Path(__file__).parent / "reference"
DATASETS = json.loads((REFERENCE / "datasets.json").read_text())
METHODS = ["ml", "minres", "principal_factor", "principal_factor_once", "principal_component"]
THREE = {"visual": [0, 1, 2], "textual": [3, 4, 5], "speed": [6, 7, 8]}


@cache
def load_cases(name):
    return json.loads((REFERENCE / f"{name}.json").read_text())


def cases(name, keep=lambda case: True):
    """Parametrise a test by the cases of one reference file."""
    chosen = [case for case in load_cases(name) if keep(case)]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def path(dataset):
    return REFERENCE / DATASETS[dataset]["file"]


def names(dataset):
    return path(dataset).read_text().split("\n", 1)[0].split(",")


@cache
def rows(dataset):
    """Read-only, so that a function that changed its input would fail."""
    values = np.genfromtxt(path(dataset), delimiter=",", skip_header=1)
    values.flags.writeable = False
    return values


def data(dataset, convert=np.asarray):
    """Rows, or the moments of a data set that is published as a matrix."""
    if DATASETS[dataset]["kind"] == "rows":
        return convert(rows(dataset))
    return mv.Moments.from_covariance(convert(rows(dataset)), DATASETS[dataset]["n_obs"])


def assert_close(got, expected, tolerance):
    """The reference's rule: |got − expected| ≤ tolerance · max(1, |expected|). Null stands for NaN."""
    got, expected = np.asarray(got, dtype=float), np.asarray(expected, dtype=float)
    assert got.shape == expected.shape
    scale = np.fmax(1, np.abs(expected))
    np.testing.assert_allclose(got / scale, expected / scale, rtol=0, atol=tolerance)


@contextmanager
def quietly():
    """For fits whose Heywood cases are not the subject of the test."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mv.FitWarning)
        yield


def unit_model(loadings):
    """Uncorrelated factors, and variables of unit variance."""
    return mv.FactorModel(loadings, 1 - (loadings**2).sum(axis=1))


def simple_model(p, m, seed=0, low=0.5, high=0.8):
    """Each variable has one large loading and small others, and unit variance."""
    random = np.random.default_rng(seed)
    loadings = random.normal(0, 0.15 / np.sqrt(m), (p, m))
    loadings[np.arange(p), np.arange(p) % m] = random.uniform(low, high, p)
    return unit_model(loadings)


def simulate(n, p, m, seed=0, **options):
    return simple_model(p, m, seed, **options).sample(n, seed=seed + 1)


def with_holes(x, share, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def hard_problem(seed):
    """A small sample's correlation matrix, its size and a number of factors, made hard in one of five ways."""
    random = np.random.default_rng(seed)
    p, way = int(random.integers(7, 25)), seed % 5
    most = max(m for m in range(p) if (p - m) ** 2 > p + m)
    true = int(random.integers(2, min(5, most, p // 3) + 1))
    loadings = random.normal(0, 0.2, (p, true)) * (random.random((p, true)) < 0.3)
    loadings[np.arange(p), np.arange(p) % true] = random.uniform(*((0.15, 0.45) if way == 0 else (0.4, 0.85)), p)
    common = loadings @ (np.eye(true) + random.uniform(0, 0.5) * (1 - np.eye(true))) @ loadings.T
    shares = np.minimum(common.diagonal(), 0.9)
    if way == 1:
        shares[random.choice(p, 2, replace=False)] = 0.99
    ratio = np.sqrt(shares / common.diagonal())
    n = p + int(random.integers(5, 30)) if way == 2 else int(random.choice([60, 100, 200, 400]))
    x = random.multivariate_normal(np.zeros(p), common * np.outer(ratio, ratio) + np.diag(1 - shares), n)
    if way == 3:
        x[:, 1] = x[:, 0] + random.normal(0, 10 ** random.uniform(-1.7, -0.6), n)
    return np.corrcoef(x.T), n, min(most, true + int(random.integers(1, 4)) * (way == 4))


def large_hard_problem(seed):
    """As ``hard_problem``, of 30 to 400 variables: too few factors for even seeds, two near-duplicate pairs for odd."""
    random = np.random.RandomState(seed)  # Its stream never changes, and R's answers are kept by seed.
    p, true = [30, 45, 61, 90, 149, 160, 240, 400][seed // 2 % 8], random.randint(3, 9)
    cluster = np.arange(p) % true if random.rand() < 0.5 else np.r_[[*range(true)] * 3, random.randint(0, true, p)][:p]
    levels = random.uniform(0.4, 0.8, true) if random.rand() < 0.5 else np.full(true, random.uniform(0.45, 0.75))
    loadings = (levels[cluster] + random.uniform(-0.1, 0.1, p))[:, None] * (cluster[:, None] == np.arange(true))
    between = random.choice([0, 0, 0.15, 0.3])
    common = loadings @ (between + (1 - between) * np.eye(true)) @ loadings.T
    n = p + random.choice([100, 400, 2000])
    x = random.standard_normal((n, p)) @ np.linalg.cholesky(common + np.diag(1 - common.diagonal())).T
    if seed % 2 == 0:
        return np.corrcoef(x.T), n, random.randint(1, true)
    for first, second in random.choice(p, (2, 2), replace=False):
        x[:, second] = x[:, first] + 10 ** random.uniform(-1.5, -0.4) * random.standard_normal(n)
    return np.corrcoef(x.T), n, true + random.randint(-2, 2)


seeds = st.integers(0, 2**31)


def hundredths(low, high):
    """Round numbers shrink well and print well, and they tie often."""
    return st.integers(round(100 * low), round(100 * high)).map(lambda k: k / 100)


def arrays_of(draw, elements, *shape):
    size = int(np.prod(shape))
    return np.reshape(draw(st.lists(elements, min_size=size, max_size=size)), shape)


STRONG = hundredths(0.3, 0.7)
"""Communalities of the usual sizes. The others are those of weak variables, and of near Heywood cases."""
ANY_STRENGTH = st.one_of(STRONG, STRONG, hundredths(0.05, 0.3), hundredths(0.9, 0.99))


def units(p, powers=8):
    return st.lists(hundredths(-powers, powers), min_size=p, max_size=p).map(lambda a: 10.0 ** np.array(a))


@st.composite
def factor_correlations(draw, m):
    """Any matrix whose partial correlations are at most 0.7 in size."""
    partial, root = arrays_of(draw, hundredths(-0.7, 0.7), m, m), np.zeros((m, m))
    for i in range(m):
        for j in range(i + 1):
            root[i, j] = np.sqrt(1 - root[i] @ root[i]) * (partial[i, j] if j < i else 1)
    return root @ root.T


@st.composite
def factor_models(draw, p=None, m=None, *, communalities=ANY_STRENGTH, cross=0.3, oblique=True, powers=8):
    """Variable j belongs to factor j mod m, with either sign, so that each factor has at least three.

    Its other loadings are at most ``cross`` times that one, and its unit lies within 10^±``powers``.
    """
    m = m or draw(st.integers(1, 4))
    p = p or draw(st.integers(3 * m + 1, 3 * m + 8))
    correlation = draw(factor_correlations(m)) if oblique else np.eye(m)
    loadings = arrays_of(draw, st.just(0) | hundredths(-cross, cross), p, m).astype(float)
    loadings[np.arange(p), np.arange(p) % m] = arrays_of(draw, st.sampled_from([1, -1]), p)
    common, scale = arrays_of(draw, communalities, p), draw(units(p, powers))
    loadings *= np.sqrt(common / np.sum(loadings @ correlation * loadings, axis=1))[:, None]
    mean = scale * draw(st.sampled_from([0, 3, 1000]))
    return mv.FactorModel(loadings, 1 - common, correlation, mean, scale)


def identified_models():
    """Of uncorrelated factors, in units that are near enough for covariances to be compared as they are."""
    return factor_models(oblique=False, powers=0.7)


@st.composite
def samples(draw, n, p, m, **options):
    return draw(factor_models(p, m, **options)).sample(n, seed=draw(seeds))


def orthogonal(m, seed):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(m, m)))[0]


def implied(model):
    """L Φ L' + Ψ, by the definition."""
    loadings = np.asarray(model.loadings)
    return loadings @ np.asarray(model.factor_correlation) @ loadings.T + np.diag(model.uniquenesses)


def table(dataset):
    """With names."""
    if DATASETS[dataset]["kind"] == "rows":
        return mv.Table(rows(dataset), tuple(names(dataset)))
    return mv.Moments.from_covariance(rows(dataset), DATASETS[dataset]["n_obs"], names=names(dataset))


def member(tree, index):
    return jax.tree.map(lambda a: a[index], tree)


def float32(values):
    return jax.numpy.asarray(values, "float32")


def finite_differences(function, step=1e-3):
    """The first and second derivatives at zero, from seven points: the error is of sixth order in the step."""
    values = np.stack([np.asarray(function(k * step), dtype=float) for k in range(-3, 4)], axis=-1)
    return values @ [-1, 9, -45, 0, 45, -9, 1] / (60 * step), values @ [2, -27, 270, -490, 270, -27, 2] / (
        180 * step**2
    )


def peak_memory(function):
    """Bytes that Python and NumPy allocate during a call."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def run_python(script, **environment):
    """Run a script in a fresh process, from the project's root."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=REFERENCE.parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
