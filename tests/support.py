"""R's answers, and helpers that several test files share."""

import json
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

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


def simple_model(p, m, seed=0, low=0.5, high=0.8):
    """Each variable has one large loading and small others, and unit variance."""
    random = np.random.default_rng(seed)
    loadings = random.normal(0, 0.15 / np.sqrt(m), (p, m))
    loadings[np.arange(p), np.arange(p) % m] = random.uniform(low, high, p)
    return mv.FactorModel(loadings, 1 - (loadings**2).sum(axis=1))


def simulate(n, p, m, seed=0, **options):
    return simple_model(p, m, seed, **options).sample(n, seed=seed + 1)


def with_holes(x, share, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)
