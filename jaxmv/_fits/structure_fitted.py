"""The fields of a fit of a user's structure, what it identifies, and its rows when they are passed again."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from .._arrays.arrays import Array, epsilon, is_traced, to_numpy
from .._arrays.records import by_member, record, static, updated, with_internals
from .._arrays.workspace import Workspace
from .._input.checks import Names
from .._input.design import Columns, read_design
from .._model.estimator import Stopping
from .._moments.moments import Moments
from .._moments.observations import Observations
from .._moments.pairwise import observed_margins
from .._moments.reading import read_rows
from .._structured.estimates import to_divisor_n
from .._structured.user_information import Identification, identify
from .._structured.user_model import OWN_METHOD, Covariance, Form, Structure, Tree, variances_of
from .fitted import FitStatistics
from .own_rows import agree, check_batch, has_moments, member_of, not_own_rows, rounding_of, set_design_apart
from .repetition import check_n_columns, treatment_of_empty_cells
from .routes import Sampling
from .structure_sample import jax_workspace, with_batch
from .structure_statistics import Scaled

T = TypeVar("T")
F = TypeVar("F", bound="StructureFitted")

MAX_RANK = 5000  # Parameters. The rank and the errors decompose a square matrix of that order.


@record
class StructureInternals:
    """What the package keeps about how a fit was made. It is not part of the public interface."""

    covariance: Covariance
    deviations: Array  # The sample's.
    statistics: FitStatistics
    moments: Moments | None  # None for wide rows.
    scaled: Scaled
    errors: Array  # Where empty cells or clusters leave the moments unable to give them. Otherwise NaN.
    stopping: Stopping = static()
    form: Form = static()
    missing: str = static()
    named: Columns = static()
    fiml: bool = static()
    clustered: bool = static()

    @property
    def kind(self) -> str:
        """Of the moments that were fitted. The likelihood of incomplete rows has the theory of a sample."""
        return "sample" if self.moments is None or self.fiml else self.moments.kind


@record
class StructureFitted:
    """The fields of a ``StructureFit``, which describes them."""

    params: Any
    mean: Array
    converged: Array
    n_iter: Array
    n_obs: Array
    structure: Structure | None  # All that holds the user's functions. The estimates can be read without it.
    internals: StructureInternals
    names: Names = static()


def structure_of(fit: StructureFitted, purpose: str) -> Structure:
    if fit.structure is None:
        raise ValueError(
            f"`{purpose}` needs `build`, which a saved or pickled fit does not hold. "
            "Pass it to `load` as `build=`, or call `fit_structure` again with `fit.params` as the start."
        )
    return fit.structure


def with_functions(fit: F, build: Any, method: Any, params: Any) -> F:
    """A fit from a file, with what its user gives back: the functions, and the classes of the ``params``."""
    form = fit.internals.form
    if params is not None:
        if (tree := Tree.of(params)).shapes != form.tree.shapes:
            raise ValueError(f"`params` has arrays of shapes {tree.shapes}, but the fit's are {form.tree.shapes}.")
        fit = updated(fit, params=jax.tree.unflatten(tree.structure, jax.tree.leaves(fit.params)))
        fit = with_internals(fit, form=(form := form._replace(tree=tree)))
    if build is None:
        return fit
    if (method is None) == (form.method == OWN_METHOD):
        raise TypeError("Give `load` a function as `method` if, and only if, the fit was made with one.")
    with jax_workspace(fit.n_obs, fit) as work:
        structure = Structure.trace(build, method or form.method, form.tree, work.dtype)
        is_same = structure.form.p == form.p
        if is_same and not fit.n_obs.ndim and to_numpy(fit.converged):
            built = to_numpy(variances_of(structure(work.array(form.tree.ravel(fit.params))).covariance))
            is_same = np.allclose(built, to_numpy(variances_of(fit.internals.covariance)), rtol=1e-3, atol=0)
        if not is_same:
            raise ValueError("`build` does not give the saved fit's Σ at its estimates, so it is another function.")
    return updated(fit, structure=with_batch(structure, tuple(fit.n_obs.shape)))


def n_estimated(fit: StructureFitted) -> int:
    """With empty cells, unrestricted means are estimated beside the parameters."""
    form = fit.internals.form
    return form.tree.size + form.p * (fit.internals.fiml and not form.has_means)


class AtFit(NamedTuple):
    """In a JAX workspace."""

    theta: Array
    structure: Structure
    identification: Identification

    @classmethod
    def of(cls, fit: StructureFitted, work: Workspace, purpose: str) -> "AtFit":
        own, structure = fit.internals, structure_of(fit, purpose).in_dtype(work.dtype)
        if n_estimated(fit) > MAX_RANK:
            raise ValueError(f"`{purpose}` is limited to {MAX_RANK:,} parameters, not {n_estimated(fit):,}.")
        theta, seen = work.array(own.form.tree.ravel(fit.params)), None
        if n_estimated(fit) > own.form.tree.size:
            theta = work.xp.concat([theta, work.array(fit.mean)], axis=-1)
        if own.fiml and own.moments is not None and own.moments.internals.shared is not None:
            seen = own.moments.internals.shared > 0
            seen = work.array(seen) if is_traced(seen) or not to_numpy(seen).all() else None
        structure = with_batch(structure, theta.shape[:-1])
        return cls(theta, structure, identify(theta, structure, work.array(own.deviations), seen))


def identification_of(fit: StructureFitted, purpose: str) -> Identification:
    """In the fit's library, without its square matrix."""
    with jax_workspace(fit.n_obs, fit) as work:
        return work.give(AtFit.of(fit, work, purpose).identification._replace(null=None))


def paths_of(tree: Tree, mask: Array) -> tuple[str, ...]:
    return tuple(path for path, chosen in zip(tree.labels(), to_numpy(mask), strict=False) if chosen)


def not_identified(fit: StructureFitted) -> tuple[str, ...]:
    if fit.n_obs.ndim or is_traced(fit):
        raise TypeError("`not_identified` takes one concrete fit. In a batch or under a trace, such errors are NaN.")
    return paths_of(fit.internals.form.tree, identification_of(fit, "not_identified").undetermined)


def of_each_fit(function: Callable[[F, Any], T], fit: F, rows: Observations | None) -> T:
    """``function`` of each member of a batch and of its ``rows``, which may lack the batch axes."""
    if not (batch := tuple(fit.n_obs.shape)):
        return function(fit, rows)
    return by_member(lambda index, one: function(one, rows and member_of(rows, index)), batch, fit)


def read_own_rows(fit: StructureFitted, rows: tuple[Any, ...], sampling: Sampling) -> Observations:
    own = fit.internals
    data, _, clusters = set_design_apart(rows, sampling, own.named, grouped=False, clustered=own.clustered)
    table = read_rows(data, "data", fit.names)
    check_n_columns(table.shape[-1], own.form.p)
    read = Observations.read({"data": table}, sampling.weights, sampling.counts, uncompiled=True)
    check_batch(read, tuple(fit.n_obs.shape))
    return dataclasses.replace(read, design=read_design(table, None, clusters))


def missing_of(fit: StructureFitted) -> str:
    own = fit.internals
    return "fiml" if own.fiml else treatment_of_empty_cells(own.moments, own.missing)


def as_used(fit: StructureFitted, rows: Observations) -> Observations:
    """The ``rows`` as one fit used them, after making sure that they are its own."""
    own, used = fit.internals, rows.resolve(missing_of(fit))[0]
    if not used.visible or is_traced(fit) or not to_numpy(fit.converged):
        return used
    if own.moments is not None and not own.fiml:
        same = has_moments(rows, own.moments, missing_of(fit), epsilon(fit.n_obs), of_more_columns=False)
    else:
        (weights, n_obs), tolerance = used.weights_and_size(), max(epsilon(fit.n_obs), rounding_of(rows)) ** 0.5
        deviations = observed_margins(to_numpy(used.values), to_numpy(weights))[2]
        deviations = deviations / (1.0 if own.fiml else np.sqrt(to_divisor_n(to_numpy(n_obs))))
        ratios = np.append(deviations / to_numpy(own.deviations), to_numpy(n_obs) / to_numpy(fit.n_obs))
        same = agree(ratios, np.ones(1), max(tolerance, 1e-4))
    if not same:
        raise not_own_rows([used], fit.n_obs)
    return used
