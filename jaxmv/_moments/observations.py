"""Users' rows with their weights, checked, and the moments that each way of treating empty cells gives."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    column_maxima,
    constant,
    diagonal,
    full,
    is_array,
    is_jax,
    is_traced,
    namespace,
    to_numpy,
)
from .._arrays.control import from_numpy, on_any_sharding
from .._arrays.derivatives import stop_gradient
from .._arrays.kernels import kernel
from .._arrays.placement import numpy_can_take, placement
from .._arrays.records import by_member, updated, with_internals
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.checks import NO_VALUES, label
from .._input.design import Design
from .._input.tables import Table, check_finite, check_paired, columns_with
from .dependence import Basis, em_on_basis, find_basis, pairwise_on_basis
from .incomplete import Completed, Incomplete, arrange, first_step, saturated
from .moments import Moments, plain_moments
from .overlap import Overlap, informative_sizes, overlap_of, rare_pairs, too_few
from .pairwise import Pairs, pairs_of, pairwise_moments
from .patterns import plan_for
from .sample import mean_and_scatter, side_by_side, unbiased
from .weights import Totals, read_weights, totals_of

MISSING = ("auto", "fiml", "pairwise", "listwise", "raise")
MAX_EM_VARIABLES = 3_000  # EM keeps some thirty p×p matrices.
MAX_PAIRWISE_VARIABLES = 7_000  # Their sums and their repair take seventeen.

TOLD_TO_RAISE = '{argument} has empty cells in {columns}, and `missing="raise"`.'

_HOST_WORK = 2**22  # Multiplications above which NumPy's symmetric product repays the trip from a JAX CPU array.
_FETCHED = 2**14  # Numbers whose transfer takes less than the start of a kernel.
_NEEDS_NO_PAIR = "Drop one of them. Only `efa` and `cfa` of the rows, by full-information ML, need no such pair."


@kernel
def moments_from(mean: Array, scatter: Array, n_obs: Any, weight: Any) -> Moments:
    """``scatter`` has the divisor n."""
    zero = full((), 0.0, scatter)
    n_obs = n_obs + zero
    return plain_moments(mean, unbiased(scatter, n_obs), n_obs, weight + zero)


@kernel
def _of_rows(blocks: list[Array], weights: Array | None, n_obs: Any, weight: Any, *, dtype: Any) -> Moments:
    return moments_from(*mean_and_scatter(blocks, weights, dtype), n_obs, weight)


@kernel
def _without_thin_pairs(moments: Moments, shared: Array) -> Moments:
    xp, thin = namespace(shared), too_few(shared, moments.n_obs)
    converged = moments.internals.converged
    if converged is not None:
        converged = converged & ~xp.any(thin, axis=(-2, -1))
    blanked = updated(moments, covariance=xp.where(thin, xp.nan, moments.covariance))
    return with_internals(blanked, converged=converged, shared=shared)


@dataclasses.dataclass(frozen=True)
class Observations:
    """Tables that stand side by side, in the working library, with the weights and counts of their rows."""

    work: Workspace
    tables: dict[str, Table]
    weights: Array | None = None
    counts: Array | None = None
    n_missing: Any = 0.0
    empty: np.ndarray | None = None  # Set once the rows are known to have empty cells, where they can be seen.
    design: Design = Design()  # noqa: RUF009  (A tuple.)

    @classmethod
    def read(cls, tables: dict[str, Table], weights: Any, counts: Any, **options: Any) -> "Observations":
        """``options`` are those of the workspace, which the caller enters."""
        (argument, first), *others = tables.items()
        if others:
            check_paired(**tables)
        weights, counts = read_weights(weights, "weights", tables), read_weights(counts, "counts", tables)
        if not first.shape[-2]:
            raise ValueError(f"`{argument}` has no rows.")
        data = [t.values.example if t.is_sparse else t.values for t in tables.values()]
        # The pattern of empty cells sets a kernel's shapes, so JAX would compile again for every data set.
        options["uncompiled"] = options.get("uncompiled") or any(map(_shows_nan, data))
        options["also"] = weights, counts, options.get("also")
        rows = cls(Workspace(data, **options), tables, weights, counts)
        rows.batch  # noqa: B018  (It checks that the batch axes agree.)
        return rows

    @cached_property
    def blocks(self) -> list[Array]:
        return [self.work.rows(table.values) for table in self.tables.values()]

    @cached_property
    def values(self) -> Array:
        """All columns as one floating array, which may be a copy. Sharded rows are gathered."""
        return on_any_sharding(side_by_side, [self.work.array(block) for block in self.blocks])

    @cached_property
    def totals(self) -> Totals:
        n = self.blocks[0].shape[-2]
        if self.weights is None and self.counts is None:
            return Totals(None, None, float(n), float(n))
        return totals_of(*(self.work.array(np.ones(n) if a is None else a) for a in (self.weights, self.counts)))

    @cached_property
    def batch(self) -> tuple[int, ...]:
        shapes = {name: table.shape[:-2] for name, table in self.tables.items()}
        for name, given in (("weights", self.weights), ("counts", self.counts)):
            shapes[name] = () if given is None else tuple(given.shape[:-1])
        return checks.batch_shape(**shapes) if any(shapes.values()) else ()

    @property
    def width(self) -> int:
        return sum(table.values.shape[-1] for table in self.tables.values())

    @property
    def are_sparse(self) -> bool:
        """Then their ``blocks`` are ``SparseRows``, and they have no ``values``."""
        return any(table.is_sparse for table in self.tables.values())

    @cached_property
    def visible(self) -> bool:
        """Whether this is one concrete data set, so that bad values raise."""
        return not self.batch and not is_traced(self.blocks, self.totals)

    def may_have_gaps(self) -> bool:
        """It takes a pass over the cells."""
        return is_traced(self.blocks) or any(columns_with("isnan", block).any() for block in self.blocks)

    def weights_and_size(self) -> tuple[Array, Array]:
        """The rows' relative weights, which are ones if none were given, and the effective size, for a kernel."""
        weights, n = self.totals.relative, self.blocks[0].shape[-2]
        return self.work.array(np.ones(n) if weights is None else weights), self.work.array(self.totals.n_obs)

    def refuse(self, mask: Array, message: str) -> None:
        """Raise for the first table with a column in ``mask``; ``message`` has {columns} and {argument}."""
        for argument, table in self.tables.items():
            mine, mask = mask[: table.shape[-1]], mask[table.shape[-1] :]
            if np.count_nonzero(mine):
                raise checks.refusal(message, argument, table.names, mine)

    def _label(self, column: int) -> str:
        for argument, table in self.tables.items():
            if column < table.shape[-1]:
                return label(table.names, column) + f" of `{argument}`" * (len(self.tables) > 1)
            column -= table.shape[-1]
        raise IndexError(column)

    def _moments(self) -> Moments:
        blocks, dtype, (relative, _, weight, n_obs) = self.blocks, self.work.dtype, self.totals
        is_large = self.work.xp is jnp and blocks[0].shape[-2] * self.width**2 > _HOST_WORK
        if is_large and relative is None and all(map(numpy_can_take, blocks)):
            found = mean_and_scatter([np.asarray(block) for block in blocks], None, dtype)
            return moments_from(*from_numpy(found, blocks[0], dtype), n_obs, weight)
        return _of_rows(blocks, relative, n_obs, weight, dtype=dtype)

    def complete_moments(self) -> Moments:
        moments = self._moments()
        return updated(moments, n_missing=moments.n_missing + self.n_missing) if is_array(self.n_missing) else moments

    def _counting(self, used: Array) -> Array:
        used = self.work.array(used)
        return used if self.counts is None else used * self.work.array(self.counts)

    def without_rows(self, dropped: Array) -> "Observations":
        """With a count of zero for the rows in this mask."""
        return dataclasses.replace(self, counts=self._counting(~dropped))

    def _with_values(self, values: Array, **changes: Any) -> "Observations":
        tables, start = {}, 0
        for argument, table in self.tables.items():
            tables[argument] = dataclasses.replace(table, values=values[..., start : start + table.shape[-1]])
            start += table.shape[-1]
        return dataclasses.replace(self, tables=tables, **changes)

    def resolve(self, missing: str, *, part: bool = False) -> tuple["Observations", str]:
        """Look for empty cells: the rows to use, and whether they are "complete", for "fiml" or for "pairwise".

        A ``part`` of the data may lack a whole column.
        """
        traced = is_traced(self.blocks)
        if traced and missing in ("auto", "raise"):
            return self, "complete"
        for argument, table in self.tables.items():
            check_finite(table, argument)
        x, xp = self.values, self.work.xp
        empty = xp.isnan(x)
        blank = xp.all(empty, axis=-1)
        holes = empty & ~blank[..., None]
        n_missing = xp.sum(self._counting(~blank) * xp.sum(as_float(holes, x), axis=-1), axis=-1)
        if not traced and x.ndim == 2 and not part:
            unseen = to_numpy(xp.all(empty, axis=0))
            self.refuse(unseen, NO_VALUES)
        some = traced or bool(xp.any(holes))
        if some and missing == "raise":
            mask = to_numpy(holes).reshape(-1, x.shape[-1]).any(axis=0)
            self.refuse(mask, TOLD_TO_RAISE)
        if missing == "listwise" or not some:
            used = ~xp.any(empty, axis=-1)
            first = xp.argmax(as_float(used, x), axis=-1)[..., None, None]
            stand_in = xp.take_along_axis(x, xp.broadcast_to(first, (*x.shape[:-2], 1, x.shape[-1])), axis=-2)
            filled = xp.where(used[..., None], x, stand_in)  # With no weight; any finite row would do.
            return self._with_values(filled, counts=self._counting(used), n_missing=n_missing), "complete"
        how, seen = self._treatment(missing), None if traced else to_numpy(empty)
        rows = dataclasses.replace(self, counts=self._counting(~blank), n_missing=n_missing, empty=seen)
        if rows.visible:
            rows.check_columns_vary(missing)
        return rows, how

    def _treatment(self, missing: str) -> str:
        """Of rows that have empty cells. Pairwise moments always need their matrices, so their limit is held here."""
        if missing != "pairwise":
            return "fiml"
        instead = "Pairwise moments need it; `efa` by full-information ML does not."
        checks.square_limit(self.width, instead, MAX_PAIRWISE_VARIABLES)
        return "pairwise"

    def check_width_for_em(self, how: str) -> None:
        """Raise if the empty cells are for "fiml", and there are too many columns for the matrices of EM."""
        if how == "fiml" and (p := self.width) > MAX_EM_VARIABLES:
            raise ValueError(
                f"With empty cells the limit for EM is {MAX_EM_VARIABLES:,} variables, and there are {p:,}. "
                'Use `missing="pairwise"` or "listwise". '
                "Only `efa` of wide rows by plain ML, without `l1` or `penalty`, has no such limit."
            )

    def check_columns_vary(self, missing: str) -> None:
        used = to_numpy(self.totals.relative) > 0
        if used.sum() < 2:
            self.check_variances(np.zeros(0), 0)
        xp, x = self.work.xp, stop_gradient(self.values)
        counted = x if used.all() else xp.where(constant(used, x)[:, None], x, xp.nan)
        top, bottom = to_numpy(column_maxima(counted))[0], -to_numpy(column_maxima(-counted))[0]
        intercepts = (top == bottom) & self._confounders & (missing != "pairwise")
        self.refuse(~(top > bottom) & ~intercepts, checks.CONSTANT)

    def _columns_of(self, *arguments: str) -> np.ndarray:
        return np.concatenate([np.full(table.shape[-1], name in arguments) for name, table in self.tables.items()])

    @property
    def _confounders(self) -> np.ndarray:
        """A mask of their columns."""
        return self._columns_of("confounds")

    @cached_property
    def pairs(self) -> Pairs:
        return pairs_of(self.values, self.totals.relative, self.totals.squares)

    @cached_property
    def overlap(self) -> Overlap:
        return overlap_of(self.pairs)

    @cached_property
    def shared(self) -> Array:
        """For each pair of columns, the effective number of rows that bear on its correlation."""
        return informative_sizes(self.overlap, self.totals.n_obs)

    def shared_with(self, harmless: np.ndarray | None) -> Array:
        """As ``shared``, but the rows of the ``harmless`` pairs count."""
        if harmless is None:
            return self.shared
        flat = self.overlap.constant & ~constant(harmless, self.overlap.sizes)
        return informative_sizes(self.overlap._replace(constant=flat), self.totals.n_obs)

    def harmless_pairs(self, how: str) -> np.ndarray | None:
        """A mask of the pairs (j, k) in whose ample rows column j is constant, at no cost to the results; or None.

        Either j is rare, or EM's results are regressions on it, whose residuals need no slope that no row shows.
        """
        if is_traced(self.blocks, self.totals) or not (flat := to_numpy(self.overlap.constant)).any():
            return None
        sizes, n_obs = to_numpy(self.overlap.sizes), to_numpy(self.totals.n_obs)
        flat = flat & ~too_few(sizes, n_obs)
        cells = self.blocks[0] if len(self.blocks) == 1 else self.values  # One block needs no copy in another dtype.
        found = rare_pairs(to_numpy(cells), to_numpy(self.totals.relative), n_obs, flat)
        if how == "fiml":
            varies = ~np.diagonal(flat, axis1=-2, axis2=-1)
            found |= flat & (self._columns_of("confounds", "groups") & varies)[..., None]
        return found if found.any() else None

    def check_pairs(
        self, *, thin: bool = True, harmless: np.ndarray | None = None, cure: str = "Drop one of them."
    ) -> None:
        """Raise for a pair whose rows say nothing of its correlation or, with ``thin``, too little."""
        sizes, flat, n_obs = map(to_numpy, (*self.overlap, self.totals.n_obs))
        few, flat = too_few(sizes, n_obs), flat if harmless is None else flat & ~harmless
        faults = [
            (sizes == 0, "Columns {j} and {k} are never observed together"),
            (flat & (sizes > 1.5), "Column {j} is constant in the rows that show column {k}"),
            (flat | few & thin, "Columns {j} and {k} are observed together in only {size:.3g} of the {n:.0f} rows"),
        ]
        for mask, fault in faults:
            if len(found := np.argwhere(mask)):
                j, k = found[0]
                fault = fault.format(j=self._label(j), k=self._label(k), size=sizes[j, k], n=n_obs)
                raise ValueError(f"{fault}, so their correlation is unknown. {cure}")

    def for_members(self, needed: Array, function: Callable[["Observations"], Any], otherwise: Any) -> Any:
        """``function`` of the members of a concrete batch that need it, one at a time, in place of ``otherwise``."""
        if is_traced(needed) or not (needed := to_numpy(needed)).any():
            return otherwise
        return by_member(lambda i, own: function(self.member(i)) if needed[i] else own, self.batch, otherwise)

    def member(self, index: tuple[int, ...]) -> "Observations":
        def own(a: Any, axes: int) -> Any:
            return None if a is None else namespace(a).broadcast_to(a, (*self.batch, *a.shape[-axes:]))[(*index, ...)]

        weights, counts = own(self.weights, 1), own(self.counts, 1)
        return self._with_values(own(self.values, 2), weights=weights, counts=counts, empty=own(self.empty, 2))

    def _basis(self, *, by_em: bool) -> Basis:
        """Of one concrete table, in the rows that any member of a batch of weights uses."""
        assert self.empty is not None
        weights = ~self.empty.all(axis=-1) if is_traced(self.totals) else to_numpy(self.totals.relative)
        weights = np.nan_to_num(weights).reshape(-1, len(self.empty)).mean(axis=0)
        blocks = np.repeat(np.arange(len(self.tables)), [table.shape[-1] for table in self.tables.values()])
        return find_basis(self.values, weights, self._confounders, blocks, by_em=by_em)

    @cached_property
    def basis(self) -> Basis:
        return self._basis(by_em=True)

    @cached_property
    def pairwise_basis(self) -> Basis:
        return self._basis(by_em=False)

    def _pairwise(self) -> tuple[Array, Array, Array]:
        """A redundant column with rows of its own would add a direction that the data do not have."""
        weights, squares = self.totals.relative, self.totals.squares
        rare = self.harmless_pairs("pairwise")
        if self.empty is not None and self.values.ndim == 2 and self.pairwise_basis.relations:
            return pairwise_on_basis(self.values, weights, squares, self.pairwise_basis, rare)
        found = pairwise_moments(self.pairs, None if rare is None else constant(rare, self.pairs.mean))
        if self.empty is not None and self.values.ndim > 2:
            return self.for_members(full(self.batch, True, found[2]), Observations._pairwise, found)
        return found

    def _unrestricted(self) -> Completed:
        """EM's estimates. Only where it finds no maximum are the columns searched for exact relations."""
        found = saturated(self.incomplete)
        if self.empty is None or (not is_traced(found) and to_numpy(found.converged).all()):
            return found
        if self.values.ndim > 2:
            return self.for_members(~found.converged, Observations._unrestricted, found)
        if not self.basis.relations:
            return found
        return em_on_basis(self.values, self.totals.relative, self.basis)

    @cached_property
    def incomplete(self) -> Incomplete:
        plan = None if self.empty is None else plan_for(self.values, self.empty)
        return arrange(self.values, self.totals.relative, plan)

    def estimate(
        self, missing: str, *, saturate: bool = True, every_pair: bool = False
    ) -> tuple[Moments, "Observations", str]:
        """The moments, the rows behind them, and how empty cells were treated.

        Complete data are the usual case, so they are tried first, and the cells are inspected only if that fails.
        Without ``saturate``, EM is left to the caller, and the moments are those of its first step.
        With ``every_pair``, one that shares too few rows is refused; in a batch its covariance is NaN.
        """
        if is_traced(self.blocks):
            if missing in ("auto", "raise"):
                return self.complete_moments(), self, "complete"
        # Where a limit may apply, it must do so before a matrix is made.
        elif self.width <= MAX_EM_VARIABLES or not self.may_have_gaps():
            moments = self.complete_moments()
            if not self.may_have_gaps() if is_traced(moments.covariance) else _is_finite(moments):
                return moments, self, "complete"
        rows, how = self.resolve(missing)
        rows.check_width_for_em(how)
        if how == "complete":
            return rows.complete_moments(), rows, how
        return rows.estimated(how, saturate=saturate, every_pair=every_pair), rows, how

    def estimated(self, how: str, *, saturate: bool, every_pair: bool) -> Moments:
        """As ``estimate``, of rows that are known to have empty cells."""
        _, _, weight, n_obs = self.totals
        harmless = self.harmless_pairs(how) if every_pair else None
        if every_pair and self.visible:
            self.check_pairs(harmless=harmless, cure=_NEEDS_NO_PAIR if len(self.tables) == 1 else "Drop one of them.")
        if how == "pairwise":
            mean, covariance, change = self._pairwise()
            moments = updated(plain_moments(mean, covariance, n_obs, weight), repair=change, kind="pairwise")
        elif saturate:
            found = self._unrestricted()
            moments = updated(moments_from(found.mean, found.scatter, n_obs, weight), kind="em")
            moments = with_internals(moments, converged=found.converged, log_likelihood=found.log_likelihood)
        else:
            moments = updated(moments_from(*first_step(self.incomplete), n_obs, weight), kind="em")
        if every_pair:
            moments = _without_thin_pairs(moments, self.shared_with(harmless))
        return updated(moments, n_missing=moments.n_missing + self.n_missing)

    def check_variances(self, variance: np.ndarray, n_obs: Any, *, constant: bool = False) -> None:
        """Raise where one concrete data set has no usable correlations."""
        if not float(to_numpy(n_obs)) >= (1 if constant else 2) - 1e-6:
            what = "rows" if self.weights is None and self.counts is None else "complete rows with weight"
            lack = f"no {what}" if constant else f"fewer than 2 {what}, so it has no correlations"
            raise ValueError(f"`{next(iter(self.tables))}` has {lack}.")
        self.refuse(
            ~np.isfinite(variance), "{argument} has no finite variance in {columns}. Check its values and weights."
        )
        if not constant:
            self.refuse(variance <= 0, checks.CONSTANT)


def variances(moments: Moments) -> np.ndarray:
    """On the host. One small matrix, or one that is there already, is cheaper to fetch than to run a kernel on."""
    matrix = moments.covariance
    if placement(matrix).numpy_can_help or math.prod(matrix.shape) < _FETCHED:
        return diagonal(to_numpy(matrix))
    return to_numpy(diagonal(matrix))


def _is_finite(moments: Moments) -> bool:
    if moments.mean.ndim == 1 or placement(moments.mean).numpy_can_help:
        return bool(np.isfinite(variances(moments)).all())
    return not columns_with("isnan", 0 * diagonal(moments.covariance)).any()


def _shows_nan(x: Array) -> bool:
    """For a concrete JAX array on one CPU, where looking costs no transfer."""
    return is_jax(x) and numpy_can_take(x) and math.isnan(np.asarray(x).min())
