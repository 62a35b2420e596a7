"""The estimators of ``jaxmv.sklearn`` as contenders."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import jaxmv as mv

from .. import peers
from ..harness.jobs import OURS, Contender, require
from ..ours import tolerance


def _estimator(make: Callable[..., Any], answer: Callable, float32: bool) -> Contender:
    def prepare(*arrays: np.ndarray) -> Callable:
        require("jaxmv.sklearn")
        estimator = make(*arrays)
        return lambda: estimator.fit(*arrays)

    return replace(peers.in_python("estimator", "sklearn", prepare, answer), role=OURS, tolerance=tolerance(float32))


def factor_analysis(m: int, *, float32: bool = False) -> Contender:
    return _estimator(lambda x: mv.sklearn.FactorAnalysis(m, rotation="varimax"), peers.estimator_model, float32)


def cca(*, float32: bool = False) -> Contender:
    def weights(estimator: Any, *blocks: np.ndarray) -> list[np.ndarray]:
        """In the data's units, whatever scaling the estimator applies."""
        pairs = zip(blocks, estimator.transform(*blocks), strict=True)
        return [np.linalg.lstsq(block - block.mean(axis=0, dtype=float), variates)[0] for block, variates in pairs]

    return _estimator(lambda x, y: mv.sklearn.CCA(min(x.shape[1], y.shape[1])), weights, float32)
