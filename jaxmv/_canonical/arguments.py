"""The arguments that the functions of CCA share, for two views or more."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._arrays.arrays import is_array
from .._input import checks
from .._input.strengths import read_l1
from .._input.tables import Table, check_not_a_matrix, read_quietly, table_problems
from .._moments.chunks import is_chunked
from .._moments.moments import Moments
from .scaling import Shape

CONSTANT = ("raise", "ignore")


def one_shrinkage(value: Any) -> Any:
    return checks.number("shrinkage", value, 0, 1, closed=True)


def read_shrinkage(shrinkage: Any, n_blocks: int = 2) -> tuple[Any, ...]:
    """One for each block."""
    if is_array(shrinkage) and shrinkage.ndim == 1:
        shrinkage = [shrinkage[i] for i in range(shrinkage.shape[0])]
    if not isinstance(shrinkage, list | tuple):
        return (one_shrinkage(shrinkage),) * n_blocks
    if len(shrinkage) != n_blocks:
        each = "a pair" if n_blocks == 2 else f"one for each of the {n_blocks} views"
        grid = " To search a grid, use `cca_cv`." * (n_blocks == 2)
        raise ValueError(f"`shrinkage` must be one number, or {each}, not {len(shrinkage)}.{grid}")
    return tuple(map(one_shrinkage, shrinkage))


def _is_zero(shrinkage: Any) -> bool:
    """Whether it is a plain zero. An array may have a derivative."""
    return isinstance(shrinkage, float) and shrinkage == 0


class Options(NamedTuple):
    """Of one CCA, checked."""

    shrinkage: tuple[Any, Any] = (0.0, 0.0)
    l1: Any = None
    standardized: tuple[bool, ...] = (True, True)
    constant: str | None = None  # None for a function that has no such option, and raises.

    @classmethod
    def read(cls, shrinkage: Any, l1: Any, standardize: Any, constant: Any) -> "Options":
        (x, y), l1 = read_shrinkage(shrinkage), read_l1(l1)
        standardized = True, True
        if not checks.flag("standardize", standardize):
            # Without shrinkage or a penalty, a block's units change nothing, and standardising it keeps more digits.
            standardized = l1 is None and _is_zero(x), l1 is None and _is_zero(y)
        return cls((x, y), l1, standardized, checks.choice("constant", constant, CONSTANT))

    @property
    def arrays(self) -> tuple[Any, ...]:
        """What may set the library of a call."""
        return (*self.shrinkage, self.l1)

    def shape(self, p: int, q: int, k: int, eps: float) -> Shape:
        return Shape((p, q), k, eps, self.standardized, self.constant == "ignore")


def n_pairs(n_components: Any, most: int) -> int:
    if n_components is not None and checks.count("n_components", n_components) > most:
        raise ValueError(f"`n_components` is {n_components}, but these blocks have at most {most} pairs.")
    return most if n_components is None else int(n_components)


def _read_tables(given: dict[str, Any], hint: str = "", *, sparse: bool = False) -> dict[str, Table]:
    """Each under the name by which errors call it. The ``hint`` says what takes chunks or moments."""
    for argument, block in given.items():
        if isinstance(block, Moments) or is_chunked(block):
            raise TypeError(f"`{argument}` must be one table of rows in memory, not chunks or their moments.{hint}")
    return {name: read_quietly(block, name, vector="column", sparse=sparse) for name, block in given.items()}


def warn_of_tables(given: dict[str, Any], tables: dict[str, Table]) -> None:
    checks.warn([problem for name, table in tables.items() for problem in table_problems(given[name], table, name)])


def read_blocks(x: Any, y: Any, confounds: Any, *, sparse: bool = False) -> dict[str, Table]:
    given = {"x": x, "y": y} | ({} if confounds is None else {"confounds": confounds})
    tables = _read_tables(given, " For those, use `moments` and `cca_from_moments`.", sparse=sparse)
    for argument in "xy":
        check_not_a_matrix(tables[argument], argument)
    warn_of_tables(given, tables)
    return tables


def view_label(number: int) -> str:
    return f"views[{number}]"


def check_several(n_views: int) -> None:
    if n_views < 2:
        raise ValueError(f"`views` must hold at least 2 tables of the same rows, but it holds {n_views}.")


def list_views(views: Any) -> list[Any]:
    """From a list or a tuple, or from the first axis of an array."""
    if isinstance(views, Mapping):  # JAX would sort its keys, so the views' order would change under jit.
        raise TypeError("`views` must be a list of tables, not a dict. Pass `list(views.values())`.")
    if is_array(views) and views.ndim > 2:
        return [views[number, ...] for number in range(views.shape[0])]
    if not isinstance(views, list | tuple):
        raise TypeError(f"`views` must be a list of tables, such as [x, y, z], not one {type(views).__name__}.")
    return list(views)


def read_views(views: Sequence[Any]) -> dict[str, Table]:
    check_several(len(views))
    given = {view_label(number): view for number, view in enumerate(views)}
    tables = _read_tables(given)
    warn_of_tables(given, tables)
    return tables


def check_two_rows(x: Table) -> None:
    if x.shape[-2] < 2:
        raise ValueError("`x` has fewer than 2 rows, so it has no correlations.")
