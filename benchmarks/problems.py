"""Kinds of job that several commands share. Each ties a call of jaxmv to its peers and to its objective."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import jaxmv as mv

from . import data, objectives, peers
from .harness.jobs import Contender, Data, Job
from .harness.verdicts import Faster
from .ours import ARRAYS, JAX64, NUMPY, Interface, fields, orthogonal_model, ours

Rows = Callable[[], Data]


def faster(numpy: float, jax: float | None = None, **options: Any) -> list[Faster]:
    """Targets in the peers' own precision: from NumPy, and from JAX in float64, for which one ratio serves too."""
    return [Faster(numpy, on=NUMPY.name, **options), Faster(jax or numpy, on=JAX64.name, **options)]


def ml(
    name: str,
    title: str,
    rows: Rows,
    m: int,
    others: Sequence[Contender],
    interfaces: Iterable[Interface] = ARRAYS,
    *,
    rotation: str | None = "varimax",
    float32: bool = False,
    **job: Any,
) -> Job:
    fits = ours(lambda x: mv.efa(x, m, rotation=rotation), orthogonal_model, interfaces, float32=float32)
    return Job(name, title, rows, [*fits, *others], objectives.factor_discrepancy, **job)


def cca(
    name: str,
    title: str,
    rows: Rows,
    others: Sequence[Contender],
    interfaces: Iterable[Interface] = ARRAYS,
    *,
    float32: bool = False,
    **job: Any,
) -> Job:
    fits = ours(mv.cca, fields("x_weights", "y_weights"), interfaces, float32=float32)
    return Job(name, title, rows, [*fits, *others], objectives.canonical_error, **job)


def cfa(
    name: str, title: str, rows: Rows, pattern: np.ndarray, interfaces: Iterable[Interface] = ARRAYS, **job: Any
) -> Job:
    def with_indices(x: Any) -> tuple:
        fit = mv.cfa(x, pattern)
        return fit, fit.goodness_of_fit()

    fits = ours(with_indices, lambda result: fields("covariance")(result[0]), interfaces)
    return Job(name, title, rows, fits + peers.cfa_peers(pattern), objectives.covariance_discrepancy, **job)


def rotation(
    name: str,
    criterion: str,
    p: int,
    m: int,
    n_starts: int,
    interfaces: Iterable[Interface] = ARRAYS,
    **job: Any,
) -> Job:
    rotations = ours(
        lambda loadings: mv.rotate(loadings, criterion, n_starts=n_starts),
        fields("loadings", "factor_correlation"),
        interfaces,
    )
    peer = peers.in_r("R GPArotation", "gparotation", criterion=criterion, n_starts=n_starts)
    title, objective = f"{criterion}, {p:,}×{m}, {n_starts} starts", getattr(objectives, criterion)
    return Job(name, title, lambda: data.unrotated(p, m), [*rotations, peer], objective, **job)


def full_information(
    name: str, title: str, rows: Rows, interfaces: Iterable[Interface] = ARRAYS, *, alone: bool = False, **job: Any
) -> Job:
    """Five factors. Neither side rotates or computes standard errors, which would be most of lavaan's time."""
    fits = ours(lambda x: mv.efa(x, 5, rotation=None, missing="fiml"), fields("mean", "covariance"), interfaces)
    others = [] if alone else [peers.in_r("R lavaan", "lavaan_full_information", m=5)]
    return Job(name, title, rows, fits + others, objectives.observed_deviance, **job)


def polychoric(
    name: str, title: str, rows: Rows, others: Sequence[Contender], interfaces: Iterable[Interface] = ARRAYS, **job: Any
) -> Job:
    matrices = ours(mv.polychoric, fields("correlation"), interfaces)
    return Job(name, title, rows, [*matrices, *others], objectives.polychoric_deviance, **job)
