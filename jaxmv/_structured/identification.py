"""Whether a table's parameters are identified: whether any can move, at generic values, without moving Σ."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from .._arrays.arrays import outer
from .._arrays.linalg import cholesky, inverse
from .._input.checks import Names, label, listing
from .._model.parameter_table import SCALE, THRESHOLD, ParameterTable
from .._solvers.directions import restricted
from .layout import Layout, layout_of
from .likelihood import traces
from .matrices import MAX_PARAMETERS, Matrices, by_pair_of_parameters, by_parameter, check_whole_matrix, values_of
from .pooled import Elimination, partition_of, unit_of
from .wls_structure import Implied

MAX_VARIABLES = 5_000  # With a loading and a uniqueness for each, they have the most parameters that fit.
MAX_BY_PAIRS = 2_000  # Variables, for clusters and weighted least squares. They hold many numbers for each pair.
MAX_IN_GROUP = 7_000  # Times 1/√groups. A fit holds ten matrices between each group's parameters, which take 4 GB.
_FLAT = 1e-11  # An eigenvalue of the standardised information that is zero but for rounding.
_INVOLVED = 1e-4  # A parameter's part in a flat direction of unit length that is more than rounding.


def generic_values(layout: Layout) -> np.ndarray:
    """Of order one. Fixed loadings keep their ratios within each factor, which can decide the matter."""
    table, ends, random = layout.table, layout.ends, np.random.default_rng(0)
    parameters = random.uniform(0.3, 0.9, table.n_free)
    parameters[layout.of_parameters(layout.is_pair)] /= max(table.m - 1, 1.5)
    fixed = layout.fixed.copy()
    for rows in (np.flatnonzero(ends.is_path & (ends.tail == tail)) for tail in np.unique(ends.tail)):
        fixed[:, rows] /= np.abs(fixed[:, rows]).max(initial=0) or 1.0
    fixed[:, :-2] = np.where(
        ends.is_covariance, np.sign(fixed[:, :-2]) * (0.3 + 0.7 * layout.is_variance), fixed[:, :-2]
    )
    return np.where(layout.is_free, values_of(layout, parameters), fixed)


def _flat_directions(information: np.ndarray) -> np.ndarray:
    """As columns. With a batch of matrices, those of each are filled up with zeros."""
    if np.isfinite(cholesky(information - _FLAT * np.eye(information.shape[-1]))).all():
        return information[..., :0]
    values, vectors = np.linalg.eigh(information)
    return vectors * (values < 2 * _FLAT)[..., None, :]


def _flat_parameters(layout: Layout, terms: np.ndarray) -> np.ndarray:
    """A mask of those that have a part in a direction without information, of which each group has its ``terms``."""
    unit = unit_of(layout, terms, least=1e-20)
    terms *= outer(unit, unit)
    if (partition := partition_of(layout)) is None:
        return np.linalg.norm(_flat_directions(by_pair_of_parameters(layout, terms)), axis=-1) > _INVOLVED
    is_free, rows = layout.moving_numbers < layout.table.n_free, partition.own
    flat = _flat_directions(restricted(terms[:, rows[:, None], rows], is_free[:, rows]))
    if flat.size:
        shares = np.zeros(is_free.shape)
        shares[:, rows] = np.linalg.norm(flat, axis=-1)
    else:
        parts = Elimination.of(partition, terms, is_free, lambda own: inverse(own - _FLAT * np.eye(len(rows))))
        flat = np.pad(_flat_directions(parts.complement[:-1, :-1]), [(0, 1), (0, 0)])
        shares = np.linalg.norm(parts.following(flat[:, flat.any(axis=0)][partition.places]), axis=-1)
    return by_parameter(layout, 1.0 * (shares > _INVOLVED)) > 0


@lru_cache(maxsize=64)
def _unidentified(table: ParameterTable) -> np.ndarray:
    if not table.n_free:
        return np.zeros(0, bool)
    layout = layout_of(table)
    if table.ordinal:  # An ordinal variable's unit variance determines its residual one.
        implied = Implied.of(layout, generic_values(layout))
        return _flat_parameters(layout, implied.gauss_newton(implied.slopes(), np.ones(implied.fitted.shape)))
    columns = Matrices.of(layout, generic_values(layout)).tangents().columns
    products, which = columns.mT @ columns, layout.directions
    return _flat_parameters(layout, traces(products, products, which, which))


def _general_factor(layout: Layout) -> int | None:
    """The first factor that has all of another's indicators, and more, and is free to covary with it."""
    loadings, m = layout.table.loadings, layout.table.m
    shared, covary = loadings.T.astype(int) @ loadings, layout.is_ever_free[layout.positions.factor_covariances[:m, :m]]
    sizes = shared.diagonal()
    general = ((shared == sizes) & (sizes[:, None] > sizes) & (sizes > 0) & covary).any(axis=1)
    return int(general.argmax()) if general.any() else None


def _explanation(table: ParameterTable, loose: np.ndarray, factors: Sequence[str], names: Names) -> str:
    layout, p = layout_of(table), table.p
    rows = layout.first_row[loose]
    if (general := _general_factor(layout)) is not None and not table.has_higher_order:
        return (
            f'factor "{factors[general]}" loads on all the indicators of another, '
            "so the two cannot also correlate. For a bifactor model, pass `oblique=False`."
        )
    nodes = np.unique([layout.ends.head[rows], layout.ends.tail[rows]])
    own = [f'factor "{factors[node - p]}"' for node in nodes if p <= node < p + table.m]
    blamed = listing(own or [f"column {label(names, node)}" for node in nodes if node < p])
    if any(table.rows[row].op in (THRESHOLD, SCALE) for row in rows):
        return (
            f"the data cannot fix the origin and the units of {blamed}. Groups can have equal intercepts of ordinal "
            'columns only with equal "thresholds" and "loadings", and each factor needs items that stay equal.'
        )
    if layout.is_intercept[rows].all():
        return f"the data cannot fix the mean of {blamed}. Fix it, or fix or equate an intercept of its indicators."
    return (
        f"the data cannot fix the parameters of {blamed}. A factor needs a fixed variance or loading; three "
        "indicators, or two and a correlation with another factor; and m − 1 zeros that tell it from the rest."
    )


def check_width(p: int, n_groups: int = 1, *, by_pairs: bool) -> None:
    """Before a table is made. Each variable has at least one parameter in each group."""
    if p > (most := min(MAX_BY_PAIRS if by_pairs else MAX_VARIABLES, in_group := int(MAX_IN_GROUP / n_groups**0.5))):
        case = f" with {n_groups} groups" if most == in_group else " with clusters or weighted least squares" * by_pairs
        raise ValueError(f"The model has {p:,} variables, and the limit{case} is {most:,}.")


def check_size(table: ParameterTable, *, by_group: bool) -> None:
    """A fit that goes ``by_group`` has no matrix between all the parameters, but only between the shared ones."""
    n_groups, count = table.n_groups, table.is_free.any(axis=0).sum()
    if n_groups > 1 and count > (most := int(MAX_IN_GROUP / n_groups**0.5)):
        raise ValueError(
            f"The model has {count:,} parameters in each group, and the limit with {n_groups} groups is {most:,}."
        )
    if n_groups == 1 or not by_group:
        check_whole_matrix(table.n_free)
    elif table.n_free > MAX_PARAMETERS:
        partition = partition_of(layout_of(table))
        if (count := table.n_free if partition is None else len(partition.shared) - 1) > MAX_PARAMETERS:
            raise ValueError(
                f"The model has {count:,} parameters that are tied in some groups, and the limit is "
                f"{MAX_PARAMETERS:,}. Hold each equal in all groups, or in none."
            )


def check_identified(table: ParameterTable, factors: Sequence[str], names: Names, *, by_group: bool) -> None:
    check_size(table, by_group=by_group)
    if (loose := _unidentified(table)).any():
        raise ValueError(f"The model is not identified: {_explanation(table, loose, factors, names)}")
