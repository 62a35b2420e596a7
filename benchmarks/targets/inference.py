"""Confirmatory fits, standard errors and resampling."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import jaxmv as mv

from .. import data, objectives, peers, problems
from ..harness.jobs import Data, Job
from ..harness.verdicts import Faster
from ..ours import NUMPY, fields, orthogonal_model, ours

_BFI = partial(data.real, "bfi_complete")


def _geomin_errors() -> Job:
    def with_errors(x: Any) -> tuple:
        fit = mv.efa(x, 5, rotation="geomin")
        return fit, mv.standard_errors(fit)

    contenders = [
        *ours(with_errors, lambda result: fields("covariance")(result[0])),
        peers.in_r("R lavaan", "lavaan_geomin", m=5, epsilon=objectives.GEOMIN_EPSILON),
    ]
    title = "ML + geomin with standard errors, bfi's complete rows, m=5"
    targets = [*problems.faster(40), Faster(1, first_call=True)]
    return Job("geomin-errors", title, _BFI, contenders, objectives.covariance_discrepancy, targets)


def _items_and_gender() -> Data:
    (x,) = data.real("bfi_keyed_complete")
    return x[:, :20].copy(), x[:, 20].copy()


def _invariance() -> Job:
    pattern = data.cluster_pattern(20, 4)

    def printed(x: Any, gender: Any) -> tuple:
        steps = mv.invariance(x, pattern, gender)
        return steps, repr(steps)

    def ratios(result: tuple) -> tuple:
        return (np.array([fit.goodness_of_fit().chi_square for fit in result[0].fits.values()]),)

    contenders = [
        *ours(printed, ratios, [NUMPY]),
        peers.in_r("R lavaan", "lavaan_invariance", model=peers.lavaan_syntax(pattern)),
    ]
    title = "the table of invariance by gender, 20 of bfi's items, m=4"
    return Job("invariance", title, _items_and_gender, contenders, lambda answer, *_: np.ravel(answer[0]), [Faster(20)])


def _parallel_analysis() -> Job:
    contenders = [
        *ours(partial(mv.parallel_analysis, n_resamples=100)),
        peers.in_r("R psych", "psych_parallel", n_resamples=100),
    ]
    title = "parallel analysis, 500×25, 100 draws"
    return Job("parallel", title, partial(data.factor_rows, 500, 25, 5), contenders, targets=[Faster(10)])


def _bootstrap(n_resamples: int, of_peer: int) -> Job:
    def resample(x: Any) -> tuple:
        fit = mv.efa(x, 5, rotation="oblimin")
        return fit, mv.bootstrap(fit, x, n_resamples=n_resamples)

    psych = peers.in_r("R psych", "psych_fa", m=5, method="ml", rotation="oblimin", n_resamples=of_peer)
    # Each side also fits the full sample once, which must not be scaled up with the resamples.
    psych = replace(psych, share=(of_peer + 1) / (n_resamples + 1))
    contenders = [*ours(resample, lambda result: orthogonal_model(result[0])), psych]
    title = f"{n_resamples:,} bootstraps of ML + oblimin, bfi's complete rows, m=5"
    return Job("bootstrap", title, _BFI, contenders, objectives.factor_discrepancy, problems.faster(80))


def _permutations(n_resamples: int) -> Job:
    contenders = [
        *ours(lambda x, y: mv.permutation_test(mv.cca(x, y), x, y, n_resamples=n_resamples)),
        peers.cca_zoo_permutations(10, n_resamples),
    ]
    title = f"{n_resamples} permutations of a CCA, 500×(10+10)"
    return Job("permutations", title, partial(data.two_blocks, 500, 10, 10), contenders, targets=[Faster(10)])


def jobs(quick: bool) -> list[Job]:
    over_lavaan = problems.faster(30, than="R lavaan")
    return [
        problems.cfa(
            "cfa-small",
            "CFA with fit indices, Holzinger, 301×9, m=3",
            partial(data.real, "holzinger"),
            data.cluster_pattern(9, 3),
            targets=over_lavaan,
        ),
        problems.cfa(
            "cfa-large",
            "CFA with fit indices, 1,000×50, m=5",
            partial(data.factor_rows, 1000, 50, 5),
            data.cluster_pattern(50, 5),
            targets=over_lavaan,
        ),
        _geomin_errors(),
        _invariance(),
        _parallel_analysis(),
        _bootstrap(100, 9) if quick else _bootstrap(1000, 49),
        _permutations(99 if quick else 999),
    ]
