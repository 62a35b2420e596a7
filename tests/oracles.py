"""What each analysis optimises, in plain NumPy and SciPy. Nothing here calls jaxmv."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, owens_t

FAR = 8.0  # Stands for an infinite threshold.


class Rows(NamedTuple):
    """Those of one group that take part in a fit."""

    x: np.ndarray
    weights: np.ndarray
    counts: np.ndarray

    @property
    def shares(self):
        return self.weights * self.counts / (self.weights @ self.counts)

    @property
    def size(self):
        """Kish's effective number."""
        return 1 / np.sum(self.shares**2 / self.counts) if len(self.x) else 0.0

    @property
    def seen(self):
        return ~np.isnan(self.x)

    def where(self, mask):
        return Rows(*(a[mask] for a in self))

    def n_values(self):
        """For each column, how many different ones it holds."""
        return np.array([len(np.unique(column[~np.isnan(column)])) for column in self.x.T])

    def variances(self):
        shares = self.shares[:, None] * self.seen / (self.shares @ self.seen)
        return np.nansum(shares * (self.x - np.nansum(shares * self.x, axis=0)) ** 2, axis=0)


def standardized(covariance):
    return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))


class Deviance(NamedTuple):
    """Minus twice the mean normal log-density of the cells that each row shows, and its gradients."""

    value: float
    in_mean: np.ndarray
    in_covariance: np.ndarray


def deviance(rows, mean, covariance):
    units, shares = np.sqrt(covariance.diagonal()), rows.shares
    patterns, which = np.unique(rows.seen, axis=0, return_inverse=True)
    both = patterns[:, :, None] & patterns[:, None, :]
    shown = np.where(both, standardized(covariance), np.eye(len(mean)))
    precisions, z = (np.linalg.inv(shown) * both)[which], np.nan_to_num((rows.x - mean) / units)
    pull = np.einsum("ijk,ik->ij", precisions, z)
    values = np.linalg.slogdet(shown)[1][which] + (z * pull).sum(axis=1) + rows.seen @ np.log(2 * np.pi * units**2)
    in_covariance = np.tensordot(shares, precisions, 1) - pull.T * shares @ pull
    return Deviance(shares @ values, -2 * shares @ pull / units, in_covariance / np.outer(units, units))


class Model(NamedTuple):
    """A measurement model, in which each field has an axis of groups. More axes may come before that."""

    loadings: np.ndarray
    factor_covariance: np.ndarray
    residuals: np.ndarray
    intercepts: np.ndarray
    factor_means: np.ndarray
    thresholds: np.ndarray  # (groups, p, 4).
    scales: np.ndarray

    @classmethod
    def zeros(cls, *axes, p, m):
        return cls(*(np.zeros((*axes, *shape)) for shape in [(p, m), (m, m), (p,), (p,), (m,), (p, 4), (p,)]))

    def mean(self):
        return self.intercepts + (self.loadings @ self.factor_means[..., None])[..., 0]

    def covariance(self):
        common = self.loadings @ self.factor_covariance @ self.loadings.mT
        return common + self.residuals[..., None] * np.eye(self.residuals.shape[-1])

    def latent_correlation(self):
        """Off the diagonal, in the delta parameterisation."""
        return self.covariance() * self.scales[..., None] * self.scales[..., None, :]

    def latent_thresholds(self):
        return (self.thresholds - self.mean()[..., None]) * self.scales[..., None]

    def derivative(self, function, directions):
        """By a complex step, which is exact."""
        return function(Model(*(a + 1e-60j * d for a, d in zip(self, directions, strict=True)))).imag * 1e60


def total_deviance(groups, model):
    sizes = [rows.size for rows in groups]
    return np.average([each.value for each in map(deviance, groups, model.mean(), model.covariance())], weights=sizes)


class Slopes(NamedTuple):
    """Of an objective, along some directions."""

    values: np.ndarray
    units: np.ndarray  # The roots of its expected curvatures, by which slopes of any parameters can be compared.


def likelihood_slopes(groups, model, directions):
    d_means, d_covariances = (model.derivative(f, directions).swapaxes(0, 1) for f in (Model.mean, Model.covariance))
    slopes, curvatures, total = 0, 0, sum(rows.size for rows in groups)
    for rows, mean, covariance, d_mean, d_covariance in zip(
        groups, model.mean(), model.covariance(), d_means, d_covariances, strict=True
    ):
        found, whiten = deviance(rows, mean, covariance), np.linalg.inv(np.linalg.cholesky(covariance))
        slopes += rows.size / total * (d_mean @ found.in_mean + np.tensordot(d_covariance, found.in_covariance))
        squares = np.sum((whiten @ d_covariance @ whiten.T) ** 2, axis=(1, 2)) + 2 * np.sum((d_mean @ whiten.T) ** 2, 1)
        curvatures += rows.size / total * squares
    return Slopes(slopes, np.sqrt(curvatures))


def distance_from_the_maximum(rows, mean, covariance):
    """The largest whitened slope of the likelihood of unrestricted moments."""
    found, root = deviance(rows, mean, covariance), np.linalg.cholesky(covariance)
    return max(np.abs(found.in_mean @ root).max(), np.abs(root.T @ found.in_covariance @ root).max())


def _bivariate_normal(h, k, rho):
    """The distribution function (Owen, 1956), for h and k other than zero."""
    root = np.sqrt(1 - rho**2)
    tails = owens_t(h, (k / h - rho) / root) + owens_t(k, (h / k - rho) / root)
    return (ndtr(h) + ndtr(k) - (h * k < 0)) / 2 - tails


class Polychorics(NamedTuple):
    thresholds: np.ndarray  # (p, 4), with FAR beyond an item's last.
    correlation: np.ndarray
    threshold_variances: np.ndarray  # For one complete row, as are the next.
    correlation_variances: np.ndarray
    are_regular: bool  # No table of two binary items has an empty cell, and no cell is too unlikely for these sums.


def _through_thresholds(h, k, rho, pulls):
    """What each category of the first item does to a correlation's score, by moving its thresholds."""
    h = h[:, 1:-1]
    effects = -np.sum(
        np.diff(ndtr((k - rho * h) / np.sqrt(1 - rho**2))) * np.diff(pulls, axis=1), axis=2, keepdims=True
    )
    return (np.tri(4, 5) - ndtr(h)).mT @ effects


def polychorics(rows):
    """Thresholds from the margins, then each correlation by Fisher's scoring (Olsson, 1979)."""
    members = np.stack(
        [column[:, None] == np.r_[np.unique(column[~np.isnan(column)]), [np.nan] * 5][:5] for column in rows.x.T]
    )
    margins = np.cumsum(rows.shares @ members, axis=1)
    thresholds = np.minimum(ndtri(margins[:, :-1] / margins[:, -1:]), FAR)
    edges = np.pad(thresholds, ((0, 0), (1, 1)), constant_values=(-FAR, FAR)) + 1e-13
    first, second = np.triu_indices(len(edges), 1)
    tables = members[first].mT * rows.shares @ members[second]
    h, k, rho = edges[first, :, None], edges[second, None, :], np.zeros((len(first), 1, 1))
    for _ in range(30):
        density = np.exp((2 * rho * h * k - h**2 - k**2) / (2 - 2 * rho**2)) / (2 * np.pi * np.sqrt(1 - rho**2))
        cells, slopes = (np.diff(np.diff(a, axis=1), axis=2) for a in (_bivariate_normal(h, k, rho), density))
        scores = slopes / np.maximum(cells, 1e-12)
        step = np.sum(tables * scores, axis=(1, 2)) / np.sum(slopes * scores, axis=(1, 2)) / tables.sum(axis=(1, 2))
        rho = np.clip(rho + np.clip(step, -0.3, 0.3)[:, None, None], -0.98, 0.98)
        if np.abs(step).max() < 1e-7:
            break
    correlation, variances = np.eye(len(edges)), np.ones((len(edges), len(edges)))
    correlation[first, second] = correlation[second, first] = rho.ravel()
    pulls = tables * scores / np.maximum(cells, 1e-12)
    through = _through_thresholds(h, k, rho, pulls) + _through_thresholds(k.mT, h.mT, rho, pulls.mT).mT
    information = np.sum(tables * scores**2, axis=(1, 2))
    variances[first, second] = np.sum(tables * (scores - through) ** 2, axis=(1, 2)) / information**2
    of_thresholds = ndtr(thresholds) * ndtr(-thresholds) * 2 * np.pi * np.exp(thresholds**2)
    is_binary = rows.n_values() == 2
    is_corrected = is_binary[first] & is_binary[second] & (tables[:, :2, :2] == 0).any(axis=(1, 2))
    are_regular = np.abs(step).max() < 1e-6 and cells[tables > 0].min() > 1e-9 and not is_corrected.any()
    return Polychorics(thresholds, correlation, of_thresholds, variances, are_regular)


def squares_slopes(groups, statistics, model, directions, method):
    """Of half the mean over groups, by their n − 1, of the weighted squared misfits to thresholds and polychorics."""
    sizes = np.array([rows.size - 1 for rows in groups])[:, None, None]
    stacked = Polychorics(*map(np.array, zip(*statistics, strict=True)))
    is_pair = np.triu(np.ones(stacked.correlation.shape), 1)
    slopes, curvatures = 0, 0
    for function, sample, variances, used in [
        (Model.latent_thresholds, stacked.thresholds, stacked.threshold_variances, stacked.thresholds < FAR),
        (Model.latent_correlation, stacked.correlation, stacked.correlation_variances, is_pair),
    ]:
        jacobian = model.derivative(function, directions)
        weights = used * sizes / sizes.sum() / (variances if method == "dwls" else 1)
        slopes += np.tensordot(jacobian, weights * (function(model) - sample), 3)
        curvatures += np.tensordot(jacobian**2, weights, 3)
    return Slopes(slopes, np.sqrt(curvatures))


def pairwise_correlation(rows):
    correlation = np.eye(rows.x.shape[1])
    for j, k in zip(*np.triu_indices(len(correlation), 1), strict=True):
        both = rows.where(rows.seen[:, j] & rows.seen[:, k])
        correlation[j, k] = correlation[k, j] = standardized(np.cov(both.x[:, [j, k]].T, aweights=both.shares))[0, 1]
    return correlation


def partial_covariance(covariance, p):
    """Of the first p columns, given the others."""
    given = standardized(covariance)
    return given[:p, :p] - given[:p, p:] @ np.linalg.solve(given[p:, p:], given[p:, :p])


def canonical_correlations(correlation, p, shrinkage):
    """The correlations of the pairs of variates that are the singular vectors of Mx^(−1/2) Rxy My^(−1/2)."""
    blocks, cross = (correlation[:p, :p], correlation[p:, p:]), correlation[:p, p:]
    x, y = (np.linalg.inv(np.linalg.cholesky((1 - shrinkage) * r + shrinkage * np.eye(len(r)))) for r in blocks)
    left, values, right = np.linalg.svd(x @ cross @ y.T, full_matrices=False)
    variances = [np.sum(a * (r @ a), axis=0) for a, r in zip((x.T @ left, y.T @ right.T), blocks, strict=True)]
    return values / np.sqrt(variances[0] * variances[1])


def lasso_violation(slopes, estimates, strength):
    """How far each estimate is from the condition for a minimum of f + λ|·|, where f has these ``slopes``."""
    at_zero = np.maximum(np.abs(slopes) - strength, 0)
    return np.where(estimates == 0, at_zero, np.abs(slopes + strength * np.sign(estimates)))
