"""The other libraries as contenders. Each imports its library only in its worker, before the clock starts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .harness.clock import Timing, measure
from .harness.jobs import FLOOR, Contender, Data, require
from .harness.r import measure_in_r

_R_PEERS = Path(__file__).with_name("peers.R")


def in_r(name: str, entry: str, **options: Any) -> Contender:
    """An entry of ``peers.R``."""
    return Contender(name, lambda data, budget: measure_in_r(_R_PEERS, entry, options, data, budget))


def in_python(name: str, library: str, prepare: Callable[..., Callable], answer: Callable | None = None) -> Contender:
    """``prepare`` takes the data and returns the call to time. ``answer`` takes its result, and the data."""

    def run(data: Data, budget: float) -> tuple[Timing, Any]:
        require(library)
        timing, result = measure(prepare(*data), budget)
        return timing, answer and answer(result, *data)

    return Contender(name, run)


def on_first(members: int, batch: int, contender: Contender) -> Contender:
    """The contender on the first members of a batch, which it fits one by one."""
    members = min(members, batch)
    return replace(
        contender, run=lambda data, budget: contender.run((data[0][:members],), budget), share=members / batch
    )


def _factor_peer(name: str, library: str, make_fit: Callable[[], Callable], read: Callable) -> Contender:
    """It fits rows, or each member of a batch in turn."""

    def members(x: np.ndarray) -> np.ndarray:
        return x if x.ndim == 3 else x[None]

    def prepare(x: np.ndarray) -> Callable:
        fit = make_fit()
        return lambda: [fit(rows) for rows in members(x)]

    def answer(fits: list[Any], x: np.ndarray) -> tuple:
        parts = zip(*map(read, fits, members(x)), strict=True)
        return tuple(np.array(part if x.ndim == 3 else part[0], float) for part in parts)

    return in_python(name, library, prepare, answer)


def estimator_model(estimator: Any, x: np.ndarray) -> tuple:
    """The loadings and uniquenesses, on the correlation scale, of anything like scikit-learn's ``FactorAnalysis``."""
    scale = x.std(axis=0, dtype=float)
    return (estimator.components_ / scale).T, estimator.noise_variance_ / scale**2


def sklearn_factors(m: int, rotation: str | None = "varimax", **options: Any) -> Contender:
    def make_fit() -> Callable:
        from sklearn.decomposition import FactorAnalysis

        return lambda x: FactorAnalysis(m, rotation=rotation, **options).fit(x)

    name = ", ".join(["scikit-learn", *(f"{option}={value}" for option, value in options.items())])
    return _factor_peer(name, "sklearn", make_fit, estimator_model)


def statsmodels_factors(m: int) -> Contender:
    def make_fit() -> Callable:
        from statsmodels.multivariate.factor import Factor

        def fit(x: np.ndarray) -> Any:
            result = Factor(x, m, method="ml").fit()
            result.rotate("varimax")
            return result

        return fit

    return _factor_peer("statsmodels", "statsmodels", make_fit, lambda fit, x: (fit.loadings, fit.uniqueness))


def factanal(m: int, rotation: str | None = "varimax", *, each: bool = False) -> Contender:
    return in_r("R factanal", "factanal_each" if each else "factanal", m=m, rotation=rotation or "none")


def sklearn_score() -> Contender:
    def prepare(x: np.ndarray, loadings: np.ndarray, uniquenesses: np.ndarray) -> Callable:
        from sklearn.decomposition import FactorAnalysis

        model = FactorAnalysis(loadings.shape[1])
        model.components_, model.noise_variance_, model.mean_ = loadings.T, uniquenesses, np.zeros(len(loadings))
        return lambda: model.score(x)

    return in_python("scikit-learn", "sklearn", prepare, lambda score, *data: (np.array(score),))


def sklearn_transform(m: int) -> Contender:
    def prepare(x: np.ndarray) -> Callable:
        from sklearn.decomposition import FactorAnalysis

        return partial(FactorAnalysis(m).fit(x).transform, x)

    return in_python("scikit-learn", "sklearn", prepare)


def scipy_procrustes() -> Contender:
    def prepare(loadings: np.ndarray, target: np.ndarray) -> Callable:
        from scipy.linalg import orthogonal_procrustes

        return lambda: loadings @ orthogonal_procrustes(loadings, target)[0]

    return in_python("SciPy", "scipy", prepare)


def _column_names(p: int) -> np.ndarray:
    """Those that ``peers.R`` gives."""
    return np.array([f"x{i + 1}" for i in range(p)])


def lavaan_syntax(pattern: np.ndarray) -> str:
    names = _column_names(len(pattern))
    return "\n".join(f"f{j + 1} =~ {' + '.join(names[free])}" for j, free in enumerate(pattern.T))


def cfa_peers(pattern: np.ndarray) -> list[Contender]:
    """lavaan and semopy, each with its fit indices."""
    names, syntax = _column_names(len(pattern)), lavaan_syntax(pattern)

    def prepare(x: np.ndarray) -> Callable:
        import pandas as pd
        import semopy

        frame = pd.DataFrame(x, columns=names.tolist())

        def fit() -> Any:
            model = semopy.Model(syntax)
            model.fit(frame)
            semopy.calc_stats(model)
            return model

        return fit

    def answer(model: Any, x: np.ndarray) -> tuple:
        order = [model.vars["observed"].index(name) for name in names]
        return (model.calc_sigma()[0][np.ix_(order, order)],)

    return [in_r("R lavaan", "lavaan_cfa", model=syntax), in_python("semopy", "semopy", prepare, answer)]


def cca_peers() -> list[Contender]:
    """Those that find all pairs exactly. scikit-learn's iterates for each pair, and is far slower."""

    def statsmodels(x: np.ndarray, y: np.ndarray) -> Callable:
        from statsmodels.multivariate.cancorr import CanCorr

        return lambda: CanCorr(y, x)

    def cca_zoo(x: np.ndarray, y: np.ndarray) -> Callable:
        from cca_zoo.linear import CCA

        return lambda: CCA(min(x.shape[1], y.shape[1])).fit([x, y])

    return [
        in_r("R cancor", "cancor"),
        in_python("statsmodels", "statsmodels", statsmodels, lambda fit, *data: (fit.x_cancoef, fit.y_cancoef)),
        in_python("cca-zoo", "cca_zoo", cca_zoo, lambda fit, *data: tuple(fit.weights_)),
    ]


def cca_zoo_search(grid: tuple[float, ...], n_folds: int) -> Contender:
    def prepare(x: np.ndarray, y: np.ndarray) -> Callable:
        from cca_zoo.linear import RidgeCCA
        from cca_zoo.model_selection import GridSearchCV

        return lambda: GridSearchCV(RidgeCCA(), {"shrinkage__0": grid, "shrinkage__1": grid}, cv=n_folds).fit([x, y])

    return in_python("cca-zoo", "cca_zoo", prepare)


def cca_zoo_permutations(k: int, n_resamples: int) -> Contender:
    def prepare(x: np.ndarray, y: np.ndarray) -> Callable:
        from cca_zoo.linear import CCA
        from cca_zoo.model_selection import permutation_test_significance

        return lambda: permutation_test_significance(CCA(k), [x, y], n_permutations=n_resamples, random_state=0)

    return in_python("cca-zoo", "cca_zoo", prepare)


def cca_zoo_loss_step() -> Contender:
    def prepare(*blocks: np.ndarray) -> Callable:
        require("torch")
        import torch
        from cca_zoo.deep.objectives import CCALoss

        loss, tensors = CCALoss(), [torch.from_numpy(block).requires_grad_() for block in blocks]
        return lambda: torch.autograd.grad(loss(tensors), tensors)

    return in_python("cca-zoo", "cca_zoo", prepare)


def bare_products(call: Callable[..., Any]) -> Contender:
    """``call`` of the data does the matrix products that the job cannot avoid."""
    return replace(in_python("bare BLAS", "numpy", lambda *data: lambda: call(*data)), role=FLOOR)


def gram_products() -> Contender:
    """The cross-products of all blocks; of a wide one, the single pass that each iteration needs at the least."""

    def products(*blocks: np.ndarray) -> list[np.ndarray]:
        if blocks[0].shape[-1] > blocks[0].shape[-2]:
            return [(a @ a[..., :10, :].mT).mT @ a for a in blocks]
        return [a.mT @ b for i, a in enumerate(blocks) for b in blocks[i:]]

    return bare_products(products)
