"""The default tests, over a grid of sizes and families of rows. A further analysis is one entry of ``ANALYSES``."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

import jaxmv as mv

from ..data import FIVE_CATEGORIES, cluster_pattern
from .families import FAMILIES, Family, Samples
from .studies import ALPHA, Rate, Study, rejections

GRID = [(p, n) for p in (12, 30, 60) for n in (200, 1000)]
DESCRIPTIONS = {
    "sizes": "Three factors correlate at 0.3, and all loadings are 0.7. The level is 5%. "
    "Ordinal fits take the skewed items as they are, and the other rows cut into five categories; "
    "their classical test is lavaan's scaled and shifted one. "
    "In a CCA each half of the variables has one factor, and for the second root those correlate at 0.9.",
    "power": "The same, with a weak fourth factor, or a weak correlation between the halves.",
    "differences": "The same model, with p=12 and n=400. Invariance is of two groups of 160 and 240 rows.",
}
_HOLDS, _FEW_ROWS = (0.02, 0.09), (0.0, 0.12)
_CELLS = 2**21  # In one batch of samples.
_CONFOUNDERS = 10


def population(p: int) -> np.ndarray:
    loadings = 0.7 * cluster_pattern(p, 3)
    return loadings @ (0.3 + 0.7 * np.eye(3)) @ loadings.T + 0.51 * np.eye(p)


def _with_weak_factor(p: int, n: int) -> np.ndarray:
    """It is as strong as gives about an even chance of being found."""
    signs = np.where(np.arange(p) % 2, 1.0, -1.0)
    return population(p) + np.outer(signs, signs) * 1.4 / np.sqrt(n * p)


def two_halves(p: int, related: float = 0.0) -> np.ndarray:
    """Each has one factor, with loadings of 0.7. The factors correlate by ``related``."""
    loadings = 0.7 * cluster_pattern(p, 2)
    return loadings @ np.array([[1, related], [related, 1]]) @ loadings.T + 0.51 * np.eye(p)


def _weakly_related(p: int, n: int) -> np.ndarray:
    """The classical test finds it in about half of the samples."""
    noncentrality, reliability = 2.4 * p / 2 + 3, 0.49 * p / (0.49 * p + 1.02)
    return two_halves(p, (noncentrality / (n + noncentrality)) ** 0.5 / reliability)


def _confounded(p: int, related: float) -> np.ndarray:
    """Two halves, and after them the confounders, which explain half of each variance."""
    slopes = np.random.default_rng(0).choice([-1, 1], (p, _CONFOUNDERS)) / (2 * _CONFOUNDERS) ** 0.5
    return np.block([[two_halves(p, related) / 2 + slopes @ slopes.T, slopes], [slopes.T, np.eye(_CONFOUNDERS)]])


class PValues(NamedTuple):
    default: np.ndarray
    classical: np.ndarray


class Analysis(NamedTuple):
    description: str
    test: Callable[[Samples], PValues]
    families: Collection[str] = tuple(FAMILIES)
    covariance: Callable[[int], np.ndarray] = population  # Of p variables, for which the null holds.
    most_samples: int = 400
    alternative: Callable[[int, int], np.ndarray] | None = None  # Of p and n, for a study of its power.


def _efa(samples: Samples, *, summary: Callable[[np.ndarray], Any] = np.asarray) -> PValues:
    fit = mv.efa(summary(samples.rows), 3, rotation=None, **samples.options)
    return PValues(fit.goodness_of_fit().p_value, fit.goodness_of_fit(correction="bartlett").p_value)


def _cfa(samples: Samples, *, summary: Callable[[np.ndarray], Any] = np.asarray) -> PValues:
    fit = _three_clusters(summary(samples.rows), **samples.options)
    return PValues(fit.goodness_of_fit().p_value, fit.goodness_of_fit(correction=None).p_value)


def _ordinal(samples: Samples, *, fit: Callable[..., Any]) -> PValues:
    """Rows that are not items yet are cut into five categories. Beside the default is lavaan's test."""

    def of_one(index: tuple[int, ...]) -> list[float]:
        x, options = samples.rows[index], dict(samples.options)
        if "weights" in options:
            options["weights"] = options["weights"][index]
        if np.nanmax(x % 1):
            x = np.where(np.isnan(x), np.nan, np.digitize(x, FIVE_CATEGORIES))
        found = fit(x, ordinal=True, **options)
        return [found.goodness_of_fit(correction=correction).p_value for correction in ("auto", "scaled_shifted")]

    batch = samples.rows.shape[:-2]
    return PValues(*np.reshape(np.transpose([of_one(index) for index in np.ndindex(batch)]), (2, *batch)))


def _cca(samples: Samples, *, root: int, n_confounders: int = 0) -> PValues:
    half = (samples.rows.shape[-1] - n_confounders) // 2
    x, y, confounds = np.split(samples.rows, [half, 2 * half], axis=-1)
    fit = mv.cca(x, y, root + 1, confounds=confounds if n_confounders else None, **samples.options)
    return PValues(*(fit.tests(correction).p_value[..., root] for correction in ("auto", None)))


def _three_clusters(x: np.ndarray, **options: Any) -> Any:
    return mv.cfa(x, cluster_pattern(x.shape[-1], 3), **options)


ANALYSES = {
    "efa": Analysis("`efa`", _efa, alternative=_with_weak_factor),
    "cfa": Analysis("`cfa`", _cfa, alternative=_with_weak_factor),
    "efa-moments": Analysis("`efa` of moments", partial(_efa, summary=mv.moments), ["normal"]),
    "cfa-moments": Analysis("`cfa` of moments", partial(_cfa, summary=mv.moments), ["normal"]),
    "ordinal-cfa": Analysis("ordinal `cfa`", partial(_ordinal, fit=_three_clusters), most_samples=100),
    "ordinal-efa": Analysis(
        "ordinal `efa`",
        partial(_ordinal, fit=partial(mv.efa, n_factors=3, rotation=None)),
        ["normal", "skewed"],
        most_samples=100,
    ),
    "cca": Analysis("`cca`, first root", partial(_cca, root=0), covariance=two_halves, alternative=_weakly_related),
    "cca-second": Analysis(
        "`cca`, second root",
        partial(_cca, root=1),
        [rows for rows in FAMILIES if rows != "empty"],
        partial(two_halves, related=0.9),
    ),
    "cca-confounded": Analysis(
        f"`cca` with {_CONFOUNDERS} confounders, second root",
        partial(_cca, root=1, n_confounders=_CONFOUNDERS),
        ["t7"],
        partial(_confounded, related=0.9),
    ),
}


def p_values(
    test: Callable[[Samples], Any], family: Family, covariance: np.ndarray, n: int, random: Any, replications: int
) -> np.ndarray:
    """With the samples as a last axis."""
    count, batch = min(replications, family.most_samples), max(1, _CELLS // (n * len(covariance)))
    if not family.in_batches:
        rows, options = family.draw(random, covariance, count, n)
        return np.stack([test(Samples(x, options)) for x in rows], axis=-1)
    sizes = [min(batch, count - start) for start in range(0, count, batch)]
    return np.concatenate([test(family.draw(random, covariance, size, n)) for size in sizes], axis=-1)


def _rate(label: str, default: np.ndarray, classical: np.ndarray, band: tuple[float, float]) -> Rate:
    beside = np.mean(classical[~np.isnan(classical)] <= ALPHA) if np.isnan(classical).mean() < 0.5 else None
    return rejections(label, default, band)._replace(classical=beside)


def _sizes(analysis: Analysis, family: Family, random: np.random.Generator, replications: int) -> list[Rate]:
    return [
        _rate(
            f"p={p}, n={n:,}",
            *p_values(
                analysis.test, family, analysis.covariance(p), n, random, min(replications, analysis.most_samples)
            ),
            _FEW_ROWS if n < 5 * p else _HOLDS,
        )
        for p, n in GRID
    ]


def _power(analysis: Analysis, random: np.random.Generator, replications: int) -> list[Rate]:
    def rate(p: int, n: int) -> Rate:
        (_, null), (default, classical) = (
            p_values(analysis.test, FAMILIES["normal"], covariance, n, random, replications)
            for covariance in (analysis.covariance(p), analysis.alternative(p, n))
        )
        bar = np.mean(classical <= np.quantile(null, ALPHA))
        return rejections(f"p={p}, n={n:,}", default, (bar - 0.05, 1.0))._replace(classical=bar)

    return [rate(p, n) for p, n in GRID]


_RESTRICTIONS = ("`cfa` against `efa`", "One residual covariance", "Metric", "Scalar", "Strict")


def _nested(samples: Samples) -> list[PValues]:
    (x, options), (n, p) = samples, samples.rows.shape[-2:]
    pattern = cluster_pattern(p, 3)
    plain, steps = mv.cfa(x, pattern, **options), mv.invariance(x, pattern, np.arange(n) < 0.4 * n, **options)
    pairs = [
        (plain, mv.efa(x, 3, rotation=None, **options)),
        (plain, mv.cfa(x, pattern, residual_covariances=[(0, p - 1)], **options)),
        *((narrow, wide) for wide, narrow in pairwise(steps.fits.values())),
    ]
    return [PValues(*(mv.likelihood_ratio_test(*pair, correction=c).p_value for c in ("auto", None))) for pair in pairs]


def _differences(family: Family, random: np.random.Generator, replications: int) -> list[Rate]:
    found = p_values(_nested, family, population(12), 400, random, replications)
    return [_rate(label, *each, _HOLDS) for label, each in zip(_RESTRICTIONS, found, strict=True)]


def studies() -> tuple[list[Study], list[Study], list[Study]]:
    """Of the size, of the power, and of differences."""
    sizes = [
        Study(f"size-{name}-{rows}", f"{analysis.description}; {family.description}", partial(_sizes, analysis, family))
        for name, analysis in ANALYSES.items()
        for rows, family in FAMILIES.items()
        if rows in analysis.families
    ]
    power = [
        Study(f"power-{name}", each.description, partial(_power, each))
        for name, each in ANALYSES.items()
        if each.alternative
    ]
    differences = [
        Study(f"difference-{rows}", family.description, partial(_differences, family))
        for rows, family in FAMILIES.items()
    ]
    return sizes, power, differences
