"""A factor fit's estimates, and how to get them from other rows, moments or parameters."""

import jax
import numpy as np

from .._arrays.arrays import Array, as_float, constant, eye, is_traced, largest, namespace, outer, take, to_numpy
from .._arrays.control import select
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.records import record, static, updated, with_internals
from .._exploratory.extraction import METHODS
from .._fits.fit import FactorFit
from .._fits.fitted import Fitted, of_first_group, with_group_axis
from .._fits.orientation import aligned
from .._fits.pipeline import fit_estimated, fit_moments, turned
from .._fits.routes import fit_rows
from .._fits.tabled import at_parameters, confirmatory_values, held_rows, local_of, reported_table, row_values
from .._influence.sandwich import Local
from .._model.algebra import communalities, implied_deviations, residual_correlations
from .._model.estimator import Estimator, Limits, Solution, Warm
from .._model.model import FactorModel
from .._model.parameter_table import ParameterTable
from .._moments.moments import Moments
from .._moments.observations import Observations
from .._moments.sample import standardized
from .._structured.estimates import factor_model
from .._structured.layout import layout_of as table_layout
from .._structured.matrices import entries, values_of
from .directions import Statistics
from .replicates import Fingerprint, Replicate
from .sufficient import products_and_variances

_DISPLACEMENT = 0.05  # Of a start, on the standardised scale: plain to see on a ridge, yet within one basin.
_LIFT = 0.05  # Of a uniqueness off its floor, as a share of the variance: ten times the default floor.
_SAME_FIT = 1e-3  # In an implied correlation.
_PROBES = 8  # Random combinations of the variables, through which two wide fits are compared.


def _margins(mean: Array, scale: Array, own_mean: Array, own_scale: Array) -> list[Fingerprint]:
    mean, scale, own_mean, own_scale = map(to_numpy, (mean, scale, own_mean, own_scale))
    rounding = np.finfo(np.float32).eps * np.abs(own_mean)
    return [((mean - own_mean) / (own_scale + 1e3 * rounding), 0 * mean), (scale / own_scale, 1 + 0 * scale)]


def _factor_estimates(model: FactorModel) -> dict[str, Array]:
    fields = {name: getattr(model, name) for name in ("loadings", "uniquenesses", "factor_correlation")}
    fields["communalities"] = communalities(model)
    if model.residual_pairs:
        fields |= {
            "residual_covariances": model.residual_covariances,
            "residual_correlations": residual_correlations(model),
        }
    return fields


def _aligned(model: FactorModel, own: Array, target: Array) -> FactorModel:
    xp, bare = namespace(own), updated(model, mean=None, scale=None)
    found, is_turned = aligned(bare, own, "permute")[0], xp.any(target != 0)
    if is_traced(is_turned) or is_turned:
        found = select(is_turned, aligned(bare, xp.where(is_turned, target, own), "orthogonal")[0], found)
    return updated(found, mean=model.mean, scale=model.scale)


@kernel
def _estimates(fit: Fitted, like: tuple[Array, Array] | None, *, table: ParameterTable | None) -> dict[str, Array]:
    """Of an exploratory fit, they are aligned to some loadings and a target, if it is to be ``like`` them."""
    model = fit.model if like is None else _aligned(fit.model, *like)
    return _factor_estimates(model) | ({} if table is None else row_values(fit, table, model)._asdict())


def _row_units(fit: Fitted, table: ParameterTable, deviations: Array) -> Array:
    """Of a table's rows. Where the factors have units of their own, only the standardised rows can be judged."""
    xp, layout = namespace(deviations), table_layout(table)
    nodes = with_group_axis(fit, deviations * fit.scale, 1)
    nodes = xp.concat([nodes, xp.ones_like(nodes[..., :1])], axis=-1)
    head, tail = (take(nodes, np.minimum(end, table.p), -1) for end in (layout.ends.head, layout.ends.tail))
    return xp.reshape(head * tail, (-1,)) * (1.0 if layout.has_unit_factors else np.inf)


@record
class FactorRefitter:
    fit: FactorFit
    estimator: Estimator
    fit_eps: float = static()  # The rounding unit of the fit, as the caller holds it.
    missing: str = static()
    from_more_columns: bool = static()  # Whether its moments may be a part of larger ones.

    @property
    def moments(self) -> Moments | None:
        return self.fit.internals.moments

    @property
    def centre(self) -> Array:
        """The covariance at which normal theory is evaluated: for ML the fitted one, as the expected information."""
        assert self.moments is not None
        return self.fit.covariance if self.estimator.is_likelihood else self.moments.covariance

    @property
    def converged(self) -> Array:
        return of_first_group(self.fit, self.fit.converged)

    @property
    def by_likelihood(self) -> bool:
        """Whether the estimates maximise the likelihood of the rows, so that their scores give their influence."""
        return self.estimator.is_likelihood and (
            self.fit.internals.kind == "sample" or self.fit.internals.full_information
        )

    @property
    def table(self) -> ParameterTable | None:
        """A wide fit has too many parameters to list."""
        return None if self.moments is None else reported_table(self.fit, self.estimator)

    def estimates(self) -> dict[str, Array]:
        return _estimates(self.fit, None, table=self.table)

    def local(self) -> Local:
        return local_of(self.fit, self.estimator)

    def of_parameters(self, local: Local, parameters: Array) -> dict[str, Array]:
        """The estimates, for other values of the free ``parameters`` of its ``local``."""
        fit, layout = self.fit, local.layout
        mean = with_group_axis(fit, fit.mean, 1)[(None,) * (parameters.ndim - 1)]
        model = factor_model(layout, values_of(layout, parameters), mean, local.n_obs, self.estimator.standardize)
        if fit.internals.n_groups == 1:
            model = jax.tree.map(lambda a: a[(*[slice(None)] * (parameters.ndim - 1), 0, ...)], model)
        if not local.rotates:
            return _factor_estimates(model) | confirmatory_values(local.table, parameters)._asdict()
        rotated = self.estimator.orient(Solution(model, None, None, None, None), stop_gradient(fit.loadings))
        return self._replicate(updated(at_parameters(fit, parameters), **vars(turned(model, rotated)))).estimates

    def _warm(self) -> Warm:
        return Warm(self.fit.model, self.fit.heywood, trusted=True, parameters=self.fit.internals.parameters)

    def _replicate(self, refit: Fitted) -> Replicate:
        like = (self.fit.loadings, self.fit.internals.alignment.target) if self.estimator.rotates else None
        bare = with_internals(refit, moments=None, statistics=None, alignment=None)
        converged = (
            refit.converged if refit.internals.n_groups == 1 else namespace(refit.n_obs).all(refit.converged, axis=-1)
        )
        return Replicate(_estimates(bare, like, table=self.table), converged)

    def _fit_covariance(self, covariance: Array, estimator: Estimator, warm: Warm) -> Fitted:
        xp, shape = namespace(covariance), stop_gradient(covariance).shape
        mean, n_obs = xp.broadcast_to(self.fit.mean, shape[:-1]), xp.broadcast_to(self.fit.n_obs, shape[:-2])
        return fit_moments(mean, covariance, n_obs, estimator, warm)

    def _fit_rows(self, rows: Observations) -> Fitted:
        if self.moments is not None and self.moments.kind == "em" and not self.fit.internals.full_information:
            return fit_estimated(rows.estimate(self.missing)[0], self.estimator, self._warm())
        return fit_rows(rows, self.estimator, self.missing, self._warm())

    def of_covariance(self, covariance: Array) -> Replicate:
        return self._replicate(self._fit_covariance(covariance, self.estimator, self._warm()))

    def of_rows(self, rows: Observations) -> Replicate:
        return self._replicate(self._fit_rows(rows))

    def from_displaced_starts(self, covariances: Array, random: np.random.Generator) -> Replicate:
        """A fit of each of ``covariances``, to full precision, from a start of its own.

        A solver can crawl along a ridge for ever, so one that reproduces this fit's Σ counts as having converged.
        """
        xp, own, count = namespace(covariances), self.fit.model, covariances.shape[0]
        (p, m), deviations = own.loadings.shape, implied_deviations(own)

        def noise(*shape: int) -> Array:
            return constant(_DISPLACEMENT * random.standard_normal((count, *shape)), covariances)

        start = jax.tree.map(lambda a: xp.broadcast_to(a, (count, *a.shape)), self._warm())
        turn = eye(m, covariances) + noise(m, m) / m**0.5
        model = updated(
            start.model,
            loadings=own.loadings @ turn + noise(p, m) * deviations[:, None] / m**0.5,
            uniquenesses=own.uniquenesses * xp.exp(4 * noise(p)),
            factor_correlation=standardized(turn @ own.factor_correlation @ turn.mT)[0],
        )
        exact = updated(self.estimator, limits=Limits(self.estimator.limits.floor))
        found = self._replicate(self._fit_covariance(covariances, exact, updated(start, model=model)))
        loadings, correlation = found.estimates["loadings"], found.estimates["factor_correlation"]
        gap = loadings @ correlation @ loadings.mT - own.loadings @ own.factor_correlation @ own.loadings.mT
        off_diagonal = gap / outer(deviations, deviations) * (1 - eye(p, gap))
        return found._replace(converged=found.converged | (largest(off_diagonal, (-2, -1)) < _SAME_FIT))

    def units(self) -> dict[str, Array]:
        """Of the estimates that are not always standardised."""
        deviations = implied_deviations(self.fit.model)
        units = {"loadings": deviations[..., None], "uniquenesses": deviations**2, "communalities": deviations**2}
        if pairs := self.fit.residual_pairs:
            units["residual_covariances"] = entries(outer(deviations, deviations), *np.array(pairs).T)
        if (table := self.table) is not None:
            units["parameters"] = _row_units(self.fit, table, deviations)
        return units

    def fingerprints_in(self, rows: Observations) -> list[Fingerprint]:
        """The margins and the common covariance of a refit, which no rotation changes."""
        refit = self._fit_rows(rows)
        seen, own = jax.tree.map(to_numpy, (refit.model, self.fit.model))
        if not (
            self.fit.internals.extracted and refit.internals.extracted
        ):  # A solver that was cut short goes on from there.
            return [] if self.fit.internals.full_information else _margins(seen.mean, seen.scale, own.mean, own.scale)
        p = len(own.mean)
        probes = np.random.default_rng(0).standard_normal((p, _PROBES)) / p**0.5

        def summary(model: FactorModel) -> tuple[np.ndarray, np.ndarray]:
            deviations = implied_deviations(model)
            loadings = model.loadings / deviations[:, None]
            return model.scale * deviations, loadings @ model.factor_correlation @ (loadings.T @ probes)

        (scale, common), (own_scale, own_common) = summary(seen), summary(own)
        return [*_margins(seen.mean, scale, own.mean, own_scale), (common, own_common)]

    def statistics(self) -> Statistics | None:
        """On the host: all that the estimates depend on near the centre, if that is known."""
        fit, method = self.fit, self.estimator.method
        if method in ("ml", "principal_factor_once"):  # They read more of S.
            return None
        return products_and_variances(self.centre, fit.loadings / fit.scale[:, None])

    def inflation(self) -> float:
        return 1.0

    def invalid(self) -> dict[str, Array]:
        """Masks of the estimates that are on a bound, where the delta method says nothing."""
        on_floor = self.fit.heywood & METHODS[self.estimator.method].bounded
        masks = {"uniquenesses": on_floor, "communalities": on_floor}
        if (table := self.table) is not None:
            masks |= dict.fromkeys(
                ("parameters", "standardized"), held_rows(updated(self.fit, heywood=on_floor), table)
            )
        return masks

    def off_the_floor(self) -> "FactorRefitter":
        """The exact fit of a population like this fit, in which no uniqueness is on its floor."""
        fit = self.fit
        lift = _LIFT * as_float(fit.heywood, fit.uniquenesses) * implied_deviations(fit.model) ** 2
        fit = updated(fit, uniquenesses=fit.uniquenesses + lift, heywood=fit.heywood & ~fit.heywood)
        if (parameters := fit.internals.parameters) is not None:
            layout = table_layout(self.estimator.pattern)
            variables = np.minimum(layout.ends.head[layout.first_row], layout.table.p - 1)
            lifts = entries(with_group_axis(fit, lift * fit.scale**2, 1), layout.first_group, variables)
            lifted = parameters.held & constant(layout.of_parameters(layout.is_uniqueness), lifts)
            values = parameters.values + lifts * as_float(lifted, lifts)
            fit = with_internals(fit, parameters=parameters._replace(values=values, held=parameters.held & ~lifted))
        moments = updated(fit.internals.moments, covariance=fit.covariance)
        return updated(self, fit=with_internals(fit, moments=moments, kept=None))
