"""Users' rows with their weights, checked, and the moments that each way of treating empty cells gives."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from .._arrays.arrays import (
    Array,
    as_float,
    diagonal,
    full,
    is_array,
    is_jax,
    is_traced,
    nan_unless,
    to_numpy,
)
from .._arrays.control import kernel, on_any_sharding
from .._arrays.records import updated
from .._arrays.workspace import Workspace
from .._input import checks
from .._input.checks import columns, label
from .._input.tables import Table, check_finite, check_paired
from .incomplete import Incomplete, arrange, first_step, maximize
from .moments import Moments, plain_moments
from .pairwise import observed_margins, pairwise_moments
from .patterns import plan_for
from .sample import mean_and_scatter, side_by_side, unbiased
from .weights import Totals, read_weights, totals_of

MISSING = ("auto", "fiml", "pairwise", "listwise", "raise")
MAX_EM_VARIABLES = 3_000  # EM keeps some thirty p×p matrices.


@kernel
def _finish(scatter: Array, mean: Array, n_obs: Any, weight: Any) -> Moments:
    n_obs, weight = (a + full((), 0.0, scatter) for a in (n_obs, weight))
    return plain_moments(mean, unbiased(scatter, n_obs), n_obs, weight)


@kernel
def saturated(rows: Incomplete, n_obs: Array, weight: Array) -> Moments:
    found = maximize(rows)
    moments = _finish(nan_unless(rows.paired, found.scatter), found.mean, n_obs, weight)
    return updated(moments, _converged=found.converged, _log_likelihood=found.log_likelihood, kind="em")


@dataclasses.dataclass(frozen=True)
class Observations:
    """Tables that stand side by side, in the working library, with the weights and counts of their rows."""

    work: Workspace
    tables: dict[str, Table]
    weights: Array | None = None
    counts: Array | None = None
    n_missing: Any = 0.0
    empty: np.ndarray | None = None  # Set once the rows are known to have empty cells, where they can be seen.

    @classmethod
    def read(cls, tables: dict[str, Table], weights: Any, counts: Any, **options: Any) -> "Observations":
        """``options`` are those of the workspace, which the caller enters."""
        check_paired(**tables)
        weights, counts = read_weights(weights, "weights", tables), read_weights(counts, "counts", tables)
        if not (first := next(iter(tables.items())))[1].shape[-2]:
            raise ValueError(f"`{first[0]}` has no rows.")
        also = (weights, counts, options.pop("also", ()))
        # The pattern of empty cells sets a kernel's shapes, so JAX would compile again for every data set.
        options["uncompiled"] = options.get("uncompiled") or any(_shows_nan(t.values) for t in tables.values())
        rows = cls(Workspace([t.values for t in tables.values()], also=also, **options), tables, weights, counts)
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
        shapes |= {
            name: tuple(a.shape[:-1]) for name in ("weights", "counts") if (a := getattr(self, name)) is not None
        }
        return checks.batch_shape(**shapes) if any(shapes.values()) else ()

    @cached_property
    def visible(self) -> bool:
        """Whether this is one concrete data set, so that bad values raise."""
        return not self.batch and not is_traced(self.blocks, self.totals)

    def weights_and_size(self) -> tuple[Array, Array]:
        """The rows' relative weights, which are ones if none were given, and the effective size, for a kernel."""
        weights, n = self.totals.relative, self.blocks[0].shape[-2]
        return self.work.array(np.ones(n) if weights is None else weights), self.work.array(self.totals.n_obs)

    def refuse(self, mask: Array, message: str) -> None:
        """Raise for the first table with a column in ``mask``; ``message`` has {columns} and {argument}."""
        for argument, table in self.tables.items():
            mine, mask = mask[: table.shape[-1]], mask[table.shape[-1] :]
            if mine.any():
                raise ValueError(message.format(columns=columns(table.names, mine), argument=f"`{argument}`"))

    def _label(self, column: int) -> str:
        for argument, table in self.tables.items():
            if column < table.shape[-1]:
                return label(table.names, column) + f" of `{argument}`" * (len(self.tables) > 1)
            column -= table.shape[-1]
        raise IndexError(column)

    def complete_moments(self) -> Moments:
        weights, _, weight, n_obs = self.totals
        mean, scatter = mean_and_scatter(self.blocks, weights, self.work.dtype)
        moments = _finish(scatter, mean, n_obs, weight)
        return updated(moments, n_missing=moments.n_missing + self.n_missing) if is_array(self.n_missing) else moments

    def _counting(self, used: Array) -> Array:
        used = as_float(used, self.values)
        return used if self.counts is None else used * self.work.array(self.counts)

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
        seen = None if traced else to_numpy(empty)
        if seen is not None and seen.ndim == 2 and not part:
            self.refuse(seen.all(axis=0), "{argument} has no values at all in {columns}. Drop what is empty.")
        some = traced or bool(xp.any(holes))
        if some and missing == "raise":
            mask = to_numpy(holes).reshape(-1, x.shape[-1]).any(axis=0)
            self.refuse(mask, '{argument} has empty cells in {columns}, and `missing="raise"`.')
        if missing == "listwise" or not some:
            used = ~xp.any(empty, axis=-1)
            first = xp.argmax(as_float(used, x), axis=-1)[..., None, None]
            stand_in = xp.take_along_axis(x, xp.broadcast_to(first, (*x.shape[:-2], 1, x.shape[-1])), axis=-2)
            filled = xp.where(used[..., None], x, stand_in)  # With no weight; any finite row would do.
            return self._with_values(filled, counts=self._counting(used), n_missing=n_missing), "complete"
        checks.square_limit(x.shape[-1], "Empty cells need it; complete wide data do not.")
        if missing != "pairwise" and x.shape[-1] > MAX_EM_VARIABLES:
            raise ValueError(
                f"With empty cells the limit for EM is {MAX_EM_VARIABLES:,} variables, and there are {x.shape[-1]:,}. "
                'Use `missing="pairwise"` or "listwise".'
            )
        rows = dataclasses.replace(self, counts=self._counting(~blank), n_missing=n_missing, empty=seen)
        if rows.visible:
            rows._check_overlap(missing)
        return rows, "pairwise" if missing == "pairwise" else "fiml"

    def _check_overlap(self, missing: str) -> None:
        assert self.empty is not None
        used = to_numpy(self.totals.relative) > 0
        if used.sum() < 2:
            self.check_variances(np.zeros(0), 0)
        x, seen = to_numpy(self.values)[used], (~self.empty[used]).astype(np.float32)
        self.refuse(~(np.fmax.reduce(x, initial=-np.inf) > np.fmin.reduce(x, initial=np.inf)), checks.CONSTANT)
        needed = 3 if missing == "pairwise" else 1
        if len(apart := np.argwhere(np.triu(seen.T @ seen < needed, 1))):
            how = "never observed together" if needed == 1 else "observed together in fewer than 3 rows"
            raise ValueError(
                f"Columns {self._label(apart[0, 0])} and {self._label(apart[0, 1])} are {how}, "
                "so their correlation is unknown. Drop one of them."
            )
        if missing == "pairwise":
            self.check_shared_variance(used)

    def check_shared_variance(self, used: np.ndarray) -> None:
        """A pair's own rows say nothing of its correlation if one column is constant in them, as after a skip."""
        with np.errstate(all="ignore"):
            seen, _, _, z = observed_margins(to_numpy(self.values)[used].astype(float), np.ones(used.sum()))
            sizes = seen.T @ seen
            flat = (z * z).T @ seen / sizes - (z.T @ seen / sizes) ** 2 < 1e-12
        if len(found := np.argwhere(flat)):
            raise ValueError(
                f"Column {self._label(found[0, 0])} is constant in the rows that show column "
                f"{self._label(found[0, 1])}, so their correlation is unknown. Drop one of them."
            )

    @cached_property
    def incomplete(self) -> Incomplete:
        plan = None if self.empty is None else plan_for(self.values, self.empty)
        return arrange(self.values, self.totals.relative, plan)

    def estimate(self, missing: str, *, saturate: bool = True) -> tuple[Moments, "Observations", str]:
        """The moments, the rows behind them, and how empty cells were treated.

        Complete data are the usual case, so they are tried first, and the cells are inspected only if that fails.
        Without ``saturate``, EM is left to the caller, and the moments are those of its first step.
        """
        if missing in ("auto", "raise") or not is_traced(self.blocks):
            moments = self.complete_moments()
            if is_traced(self.blocks) or (
                not _has_nan(self.blocks) if is_traced(moments) else np.isfinite(variances(moments)).all()
            ):
                return moments, self, "complete"
        rows, how = self.resolve(missing)
        weights, squares, weight, n_obs = rows.totals
        if how == "complete":
            return rows.complete_moments(), rows, how
        if how == "pairwise":
            mean, covariance, change = pairwise_moments(rows.values, weights, squares)
            moments = updated(plain_moments(mean, covariance, n_obs, weight), repair=change, kind="pairwise")
        elif saturate:
            moments = saturated(rows.incomplete, n_obs, weight)
        else:
            moments = updated(_finish(*first_step(rows.incomplete)[::-1], n_obs, weight), kind="em")
        return updated(moments, n_missing=moments.n_missing + rows.n_missing), rows, how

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
    """On the host. A small matrix, or one that is there already, is cheaper to fetch than to run a kernel on."""
    fetch = moments.mean.shape[-1] < 512 or is_jax(moments.covariance)
    return diagonal(to_numpy(moments.covariance)) if fetch else to_numpy(diagonal(moments.covariance))


def _shows_nan(x: Array) -> bool:
    """For a concrete JAX array on one CPU, where looking costs no transfer."""
    if not is_jax(x) or is_traced(x) or [device.platform for device in x.devices()] != ["cpu"]:
        return False
    return bool(np.isnan(np.min(np.asarray(x))))


def _has_nan(blocks: list[Array]) -> bool:
    return any(np.isnan(to_numpy(block)).any() for block in blocks)
