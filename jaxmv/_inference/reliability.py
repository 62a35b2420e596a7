"""``reliability``: what a scale paper reports of the sum of each factor's items."""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._arrays.arrays import Array, as_float, diagonal, eye, is_traced, namespace, outer, to_numpy
from .._arrays.kernels import kernel
from .._arrays.records import record, static, updated
from .._arrays.workspace import compute
from .._fits.fit import FactorFit
from .._fits.goodness import known_covariances
from .._fits.group_fit import GroupFit, members_of
from .._fits.schmid_leiman import second_order_notes, second_order_problems, second_order_solution
from .._input import checks
from .._input.checks import Names, listing
from .._input.design import group_number, shown
from .._input.frames import make_frame
from .._model.algebra import communalities, implied_deviations, low_rank, varying
from .._model.code_sums import code_covariance
from .._model.model import factor_labels_of
from .._moments.sample import standardized
from .._report.summary import Grid, Report, Summarized, figure, row_labels, without_names
from .._rotation.rotate import by_factor
from .scales import Hierarchy, hierarchy_of, scales_of


class SecondOrder(NamedTuple):
    """How the fit of the factor correlations went, behind a Schmid–Leiman solution."""

    converged: Array
    heywood: Array


@record
class Reliability(Summarized):
    """The result of ``reliability``. For a ``GroupFit`` each field has an axis of groups in front of its own.

    Attributes:
        alpha, alpha_standardized: (..., m): Cronbach's, of the sum of each scale's items in the data's units, and
            standardised. These and ``omega`` are NaN for a scale of under two items.
        omega: (..., m): The share of that sum's implied variance that is common, on the scale of the loadings. For a
            general or higher-order factor, the share that is due to that factor alone.
        average_variance_extracted: (..., m): The mean of the items' squared standardised loadings on their factor.
        htmt: (..., m, m): The heterotrait–monotrait ratio. NaN for a general or higher-order factor.
        total_alpha, total_alpha_standardized, total_omega: Of the sum of all items. That omega is over the sum's
            observed variance, as psych's.
        omega_hierarchical: The general factor's ``omega``; by Schmid–Leiman, over the observed variance, as psych's.
        explained_common_variance: The general factor's share of the items' common variance. Both are NaN without one.
        keys: (..., p, m): 1 for an item of a factor's scale, −1 for a reversed one, and otherwise 0.
        item_rest_correlation, alpha_without_item: (..., p, m), NaN outside a scale. ``items`` lists them.
        latent: Whether the sums are of the latent responses behind ordinal items, and not of their codes.
        groups: The labels of a ``GroupFit``'s groups.
    """

    alpha: Array
    alpha_standardized: Array
    omega: Array
    total_alpha: Array
    total_alpha_standardized: Array
    total_omega: Array
    keys: Array
    omega_hierarchical: Array
    explained_common_variance: Array
    average_variance_extracted: Array
    htmt: Array
    item_rest_correlation: Array
    alpha_without_item: Array
    _is_broad: Array
    _second_order: SecondOrder | None
    names: Names = static(default=None)
    factor_names: tuple[str, ...] = static(default=())
    latent: bool = static(default=False)
    groups: tuple[Any, ...] = static(default=())
    _is_ordinal: bool = static(default=False)
    _library: str | None = static(default=None)

    @property
    def reverse_keyed(self) -> dict[str, list[Any]]:
        """For each factor, the names, or else the numbers, of the items that were reversed."""
        if is_traced(self.keys) or self.keys.ndim != 2:
            raise ValueError(f"`reverse_keyed` needs one concrete fit. Use `keys`{' or `group`' * bool(self.groups)}.")
        keys = to_numpy(self.keys)
        items = self.names or range(len(keys))
        return {
            factor: [items[i] for i in np.flatnonzero(k < 0)]
            for factor, k in zip(self.factor_names, keys.T, strict=True)
        }

    def group(self, label: Any) -> "Reliability":
        """That group's part."""
        place = (*[slice(None)] * (self.keys.ndim - 3), group_number(label, self.groups), ...)
        return updated(jax.tree.map(lambda a: a[place], self), groups=())

    def items(self) -> Any:
        """A data frame with a row for each item of each scale, in each group.

        Its columns say whether the item was ``reversed``, and then give its ``item_rest_correlation`` with the sum of
        the scale's other items, and ``alpha_without_item``.
        """
        if is_traced(self) or not self._is_single():
            raise ValueError("`items` needs one concrete fit. Use `item_rest_correlation` and `alpha_without_item`.")
        keys, correlations, alphas = (
            to_numpy(a).reshape(-1, *self.keys.shape[-2:]).mT
            for a in (self.keys, self.item_rest_correlation, self.alpha_without_item)
        )
        places = groups, factors, items = np.nonzero(keys)
        labels = row_labels(self.names, keys.shape[-1])
        table: dict[str, Any] = {"variable": [str(labels[i]) for i in items.tolist()]}
        if self.groups:
            table["group"] = [self.groups[g] for g in groups]
        table |= {
            "factor": [self.factor_names[j] for j in factors],
            "reversed": keys[places] < 0,
            "item_rest_correlation": correlations[places],
            "alpha_without_item": alphas[places],
        }
        return make_frame(table, self._library, "variable")

    def _is_single(self) -> bool:
        return self.keys.ndim == 2 + bool(self.groups)

    def _general_notes(self) -> list[str]:
        broad = [factor for factor, is_broad in zip(self.factor_names, self._is_broad, strict=True) if is_broad]
        notes = [f"The omega of {listing(broad)} leaves out what the other factors add."] if broad else []
        if np.isnan(self.omega_hierarchical) or len(self.factor_names) == 1:
            return notes + ["For hierarchical omega, name the general factor in `general`."] * (len(broad) > 1)
        line = (
            f"General factor{', by Schmid–Leiman' * (self._second_order is not None)}: hierarchical omega "
            f"{figure(self.omega_hierarchical)}, explained common variance {figure(self.explained_common_variance)}."
        )
        if self._second_order is not None:
            notes += second_order_notes(self._second_order.heywood) + second_order_problems(*self._second_order)
        return [line, *notes]

    def _parts(self) -> list[str | Grid]:
        table = {
            "items": [str(count) for count in (self.keys != 0).sum(axis=0)],
            "alpha": self.alpha,
            "omega": self.omega,
            "AVE": self.average_variance_extracted,
        }
        parts: list[str | Grid] = [Grid(self.factor_names, table)]
        if len(compared := np.flatnonzero(np.isfinite(self.htmt.diagonal()))) > 1:
            labels = [self.factor_names[j] for j in compared]
            parts.append(Grid(labels, by_factor(self.htmt[np.ix_(compared, compared)], labels), "HTMT"))
        parts += [
            f"Reversed in {factor}: {listing(map(str, items))}."
            for factor, items in self.reverse_keyed.items()
            if items
        ]
        whole = f"All items: alpha {figure(self.total_alpha)}, omega {figure(self.total_omega)}."
        return [*parts, whole, *self._general_notes()]

    def _report(self) -> Report:
        parts = [] if self.groups else self._parts()
        for label in self.groups:
            parts += [f"Group {shown(label)}:", *self.group(label)._parts()]
        if self.latent:
            parts.append("The sums of the codes are less reliable. For theirs, leave out `latent`.")
            return Report("Reliability of the sums of the latent responses", parts)
        if self._is_ordinal:
            parts.append("Omega is categorical. Alpha is of the codes' covariances, as the polychorics imply them.")
        return Report("Reliability of the sums of the items as they are coded", parts)


def _ratio(top: Array, bottom: Array, exists: Array) -> Array:
    """NaN where it does not exist, with a derivative that stays finite."""
    xp = namespace(bottom)
    return xp.where(exists, top / xp.where(exists, bottom, 1.0), xp.nan)


def _sum_variances(covariance: Array, keys: Array) -> Array:
    return namespace(keys).sum(keys * (covariance @ keys), axis=-2)


def _alpha_from(n_items: Array, item_variances: Array, sum_variance: Array, exists: Array) -> Array:
    return _ratio(n_items * (sum_variance - item_variances), (n_items - 1) * sum_variance, exists & (n_items > 1))


def _alpha(covariance: Array, keys: Array) -> Array:
    xp, members = namespace(keys), keys * keys
    n_items, variances = xp.sum(members, axis=-2), xp.sum(diagonal(covariance)[..., None] * members, axis=-2)
    return _alpha_from(n_items, variances, _sum_variances(covariance, keys), n_items > 1)


def _item_statistics(covariance: Array, keys: Array) -> tuple[Array, Array]:
    """Each item's correlation with the rest of its scale, and the alpha of that rest."""
    xp, members, variances = namespace(keys), keys * keys, diagonal(covariance)[..., None]
    n_others, with_sum = xp.sum(members, axis=-2, keepdims=True) - 1, keys * (covariance @ keys)
    rest = xp.sum(with_sum, axis=-2, keepdims=True) - 2 * with_sum + variances
    exists = (members > 0) & (n_others > 0)
    correlation = _ratio(with_sum - variances, xp.sqrt(xp.where(exists, variances * rest, 1.0)), exists)
    others = xp.sum(variances * members, axis=-2, keepdims=True) - variances
    return correlation, _alpha_from(n_others, others, rest, exists)


def _htmt(correlation: Array, keys: Array) -> Array:
    """The mean correlation between two scales' items, over the geometric mean of the means within each."""
    xp, others, members = namespace(keys), 1 - eye(keys.shape[-2], keys), keys * keys
    n_pairs = members.mT @ others @ members
    means = keys.mT @ (correlation * others) @ keys / xp.where(n_pairs > 0, n_pairs, 1.0)
    within = diagonal(means)
    exists = (within > 0)[..., :, None] & (within > 0)[..., None, :]
    return _ratio(xp.abs(means), xp.sqrt(xp.where(exists, outer(within, within), 1.0)), exists)


@kernel
def _reliability(fit: FactorFit, *, hierarchy: Hierarchy, reverse: bool, of_codes: bool) -> Reliability:
    assert fit.internals.moments is not None
    xp, m, coding = namespace(fit.loadings), fit.n_factors, fit.internals.coding if of_codes else None
    implied, deviations, scale = low_rank(fit).dense(), implied_deviations(fit), fit.scale
    covariance = fit.internals.moments.covariance
    if fit.internals.full_information:  # Where the rows give no covariance, the model's stands in.
        covariance = xp.where(known_covariances(fit), covariance, implied * outer(scale, scale))
    correlation, sample_deviations = standardized(covariance)
    scales = scales_of(fit, correlation, hierarchy)
    keys = xp.concat([scales.keys + xp.zeros_like(fit.loadings), scales.total_keys], axis=-1)
    keys = keys if reverse else keys * keys
    if (varies := varying(fit)) is not None:
        keys = keys * as_float(varies, keys)[..., None]
    members, is_broad = keys[..., :m] ** 2, scales.broad + xp.zeros_like(fit.loadings[..., 0, :]) > 0
    n_items = xp.sum(members, axis=-2)
    if coding is not None:
        covariance = code_covariance(coding, covariance, sample_deviations, is_whole=True)
        scale = xp.where(xp.isnan(coding.codes[..., 0]), scale, 1.0)

    def variances(part: Array, *, is_whole: bool = False) -> Array:
        """What a part of Σ gives to the sum of each scale, and to that of all items."""
        part = part if coding is None else code_covariance(coding, part, deviations, is_whole=is_whole)
        return _sum_variances(part, keys)

    structure = fit.loadings @ fit.factor_correlation
    whole, common = variances(implied, is_whole=True), variances(structure @ fit.loadings.mT)
    observed = _sum_variances(covariance / outer(scale, scale), keys[..., m:])[..., 0]
    true_variance = common[..., :m]
    for j in (None,) if hierarchy.is_bifactor_rotation else hierarchy.broad:
        column = scales.general if j is None else eye(m, keys)[j, :]
        loadings = xp.sum(structure * column[..., None, :], axis=-1)
        true_variance = xp.where(column > 0, variances(outer(loadings, loadings))[..., :m], true_variance)
    omega = _ratio(true_variance, whole[..., :m], n_items > 1)

    second_order, squares = None, xp.where(is_broad[..., None, :], structure, fit.loadings) ** 2
    if hierarchy.by_schmid_leiman:
        solution = second_order_solution(fit, fit.converged)
        general, second_order = solution.general_loadings, SecondOrder(solution.converged, solution.heywood)
        hierarchical = variances(outer(general, general))[..., m] / observed
        explained = xp.sum(general * general, axis=-1) / xp.sum(solution.loadings**2, axis=(-2, -1))
    else:
        is_general, exists = scales.general > 0, xp.any(scales.general > 0, axis=-1)
        hierarchical = xp.where(exists, xp.sum(xp.where(is_general, omega, 0.0), axis=-1), xp.nan)
        counted = members * scales.general[..., None, :]
        shared = xp.sum(counted * communalities(fit)[..., None], axis=(-2, -1))
        explained = _ratio(xp.sum(counted * squares, axis=(-2, -1)), shared, exists)

    raw, unit = _alpha(covariance, keys), _alpha(standardized(covariance)[0], keys)
    item_rest, alpha_without = _item_statistics(covariance, keys[..., :m])
    extracted = xp.sum(members * squares / deviations[..., None] ** 2, axis=-2)
    return Reliability(
        alpha=raw[..., :m],
        alpha_standardized=unit[..., :m],
        omega=omega,
        total_alpha=raw[..., m],
        total_alpha_standardized=unit[..., m],
        total_omega=1 - (whole - common)[..., m] / observed,
        keys=keys[..., :m] + 0.0,
        omega_hierarchical=hierarchical,
        explained_common_variance=explained,
        average_variance_extracted=_ratio(extracted, n_items, n_items > 0),
        htmt=_htmt(correlation, xp.where(is_broad[..., None, :], 0.0, scales.keys)),
        item_rest_correlation=item_rest,
        alpha_without_item=alpha_without,
        _is_broad=is_broad,
        _second_order=second_order,
    )


def reliability(
    fit: FactorFit | GroupFit, general: str | int | None = None, *, reverse: bool = True, latent: bool = False
) -> Reliability:
    """Alpha, omega and validity indices of each factor's items: those of its pattern, or those that load most on it.

    For a sum with keys k, ω = k'LΦL'k / k'Σk. A general factor's scale has all the items that it reaches. With its
    total loadings g, its ω, which is hierarchical omega, is (k'g)² / k'Σk, and it explains g'g / tr(LΦL') of the
    common variance. For ordinal items the sums are of the codes, and omega is Green and Yang's.

    Args:
        fit: The result of ``efa`` or ``cfa``, with or without groups.
        general: The name or the number of the general factor. By default it is the one that spans the others in a
            bifactor or higher-order pattern, or in a bifactor rotation or target. For any other oblique ``efa`` it is
            that of ``fit.schmid_leiman()``.
        reverse: Whether an item whose loading is negative is reverse-keyed first. For the total, and in a model with
            a general factor, the sign is that of the scale's first principal component, as in psych's ``check.keys``.
        latent: For ordinal items, describe the sums of the latent responses ("ordinal alpha"). Those are more
            reliable than any sum that can be observed.

    Returns:
        A ``Reliability``. Its ``items()`` is the item table.

    Examples:
        >>> found = mv.reliability(mv.efa(mv.datasets.holzinger(), 3, rotation="oblimin"))
        >>> print(f"{found.total_omega:.2f} {found.omega_hierarchical:.2f}")
        0.85 0.45

    References:
        McDonald (1999), Test Theory. Green and Yang (2009), Psychometrika 74, 155–167. Fornell and Larcker (1981),
        Journal of Marketing Research 18, 39–50. Henseler, Ringle and Sarstedt (2015), Journal of the Academy of
        Marketing Science 43, 115–135. Rodriguez, Reise and Haviland (2016), Psychological Methods 21, 137–150.
    """
    members = members_of(fit)
    if not isinstance(members, FactorFit):
        raise TypeError(f"`fit` must be the result of `efa` or `cfa`, not {type(fit).__name__}.")
    if members.internals.moments is None:
        raise ValueError("A wide fit holds no covariance matrix, so it has no alpha. Fit `moments(x)` to get it.")
    if not members.n_factors:
        raise ValueError("`fit` has no factors, and so no scales. Fit at least one.")
    coding, recipe = members.internals.coding, members.internals.recipe
    is_ordinal = coding is not None and any(coding.sizes)
    latent = checks.flag("latent", latent) and is_ordinal
    result = compute(
        _reliability,
        without_names(members),
        hierarchy=hierarchy_of(members, general),
        reverse=checks.flag("reverse", reverse),
        of_codes=is_ordinal and not latent,
    )
    return updated(
        result,
        names=members.names,
        factor_names=factor_labels_of(members),
        latent=latent,
        groups=fit.groups if isinstance(fit, GroupFit) else (),
        _is_ordinal=is_ordinal,
        _library=recipe.library,
    )
