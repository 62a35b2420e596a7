"""Users' rows with their weights, checked, and the moments that each way of treating empty cells gives."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import checks
from .._backend.arrays import (
    Array,
    as_float,
    constant,
    diagonal,
    full,
    is_array,
    is_jax,
    is_traced,
    namespace,
    nan_unless,
    to_numpy,
)
from .._backend.checks import Names, columns, label
from .._backend.control import kernel
from .._backend.frames import as_frame
from .._backend.records import updated
from .._backend.tables import Table, as_array, check_finite, check_paired, read_table
from .._backend.workspace import Workspace
from .incomplete import Incomplete, arrange, first_step, maximize
from .moments import Moments, plain_moments
from .pairwise import observed_margins, pairwise_moments
from .patterns import plan_for
from .sample import mean_and_scatter, on_any_sharding, side_by_side, unbiased

MISSING = ("auto", "fiml", "pairwise", "listwise", "raise")
MAX_INCOMPLETE = 3_000  # Variables. EM keeps some thirty p×p matrices.


def read_weights(given: Any, argument: str, tables: dict[str, Table]) -> Array | None:
    """``weights`` or ``counts``: (..., n), non-negative and finite."""
    if given is None:
        return None
    frame = None if is_array(given) else as_frame(given, argument)
    if frame is None:
        values = as_array(given, argument)
        whole_numbers = namespace(values).isdtype(values.dtype, "integral")
    else:
        table = read_table(frame.rename({frame.columns[0]: argument}).to_native(), argument)
        check_paired(**tables, **{argument: table})
        values = table.values[:, 0] if table.shape[1] == 1 else table.values.ravel()
        whole_numbers = frame.schema.dtypes()[0].is_integer()
    if whole_numbers and argument == "weights":
        raise TypeError(
            "Integer `weights` could be frequencies or relative weights. "
            "Pass frequencies as `counts`, or convert relative `weights` to floats."
        )
    n = next(iter(tables.values())).shape[-2]
    if values.shape[-1:] != (n,):
        raise ValueError(f"`{argument}` must have one entry for each of {n:,} rows, not shape {tuple(values.shape)}.")
    if values.ndim == 1 and not is_traced(values):
        seen = to_numpy(values)
        if np.isnan(seen).any() and all(t.values.ndim == 2 and not is_traced(t.values) for t in tables.values()):
            blank = np.all([np.isnan(to_numpy(t.values)).all(axis=1) for t in tables.values()], axis=0)
            values = namespace(values).where(constant(blank, values), 0.0, values)  # An empty row has no weight either.
            seen = to_numpy(values)
        if (bad := ~(np.isfinite(seen) & (seen >= 0))).any():
            row = np.argmax(bad)
            raise ValueError(f"`{argument}` must be finite and not negative, but row {row} has {seen[row]}.")
    return values


@kernel
def _totals(weights: Array, counts: Array) -> tuple[Array, Array, Array, Array]:
    """Each row's weight and its term in the sum of squared weights; the total weight; the effective size."""
    xp = namespace(weights)
    sound = xp.all((weights >= 0) & (counts >= 0), axis=-1, keepdims=True)
    combined = xp.where(sound, weights * counts, xp.nan)
    weight = xp.sum(combined, axis=-1)
    unit = weight / xp.sum(xp.where(weights > 0, counts, 0.0), axis=-1)  # Squares of raw weights could overflow.
    relative = combined / unit[..., None]
    squares = relative * weights / unit[..., None]
    size = xp.sum(relative, axis=-1)
    return relative, squares, weight, size * (size / xp.sum(squares, axis=-1))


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
    def totals(self) -> tuple[Array | None, Array | None, Any, Any]:
        """The rows' weights (None if equal) and their squares, on one scale; the total weight; the effective size."""
        n = self.blocks[0].shape[-2]
        if self.weights is None and self.counts is None:
            return None, None, float(n), float(n)
        return _totals(*(self.work.array(np.ones(n) if a is None else a) for a in (self.weights, self.counts)))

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

    @property
    def names(self) -> Names:
        tables = self.tables.values()
        return tuple(name for t in tables for name in t.names or ()) if all(t.names for t in tables) else None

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
        if missing != "pairwise" and x.shape[-1] > MAX_INCOMPLETE:
            raise ValueError(
                f"With empty cells the limit for EM is {MAX_INCOMPLETE:,} variables, and there are {x.shape[-1]:,}. "
                'Use `missing="pairwise"` or "listwise".'
            )
        rows = dataclasses.replace(self, counts=self._counting(~blank), n_missing=n_missing, empty=seen)
        if rows.visible:
            rows._check_overlap(missing)
        return rows, "pairwise" if missing == "pairwise" else "fiml"

    def _check_overlap(self, missing: str) -> None:
        assert self.empty is not None
        used = to_numpy(self.totals[0]) > 0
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
        return arrange(self.values, self.totals[0], plan)

    def estimate(self, missing: str, *, saturate: bool = True) -> tuple[Moments, "Observations", str]:
        """The moments, the rows behind them, and how empty cells were treated.

        Complete data are the usual case, so they are tried first, and the cells are inspected only if that fails.
        Without ``saturate``, EM is left to the caller, and the moments are those of its first step.
        """
        if missing in ("auto", "raise") or not is_traced(self.blocks):
            moments = self.complete_moments()
            if is_traced(self.blocks) or (
                not has_nan(self.blocks) if is_traced(moments) else np.isfinite(variances(moments)).all()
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


def has_nan(blocks: list[Array]) -> bool:
    return any(np.isnan(to_numpy(block)).any() for block in blocks)
