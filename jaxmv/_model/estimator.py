"""What exploratory and confirmatory fits share: the stages from a sample to a model, and a fit's recipe."""

import dataclasses
from collections.abc import Hashable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import numpy as np

from .._arrays.arrays import Array, epsilon, every, eye, full, is_array, is_traced, namespace, summed, to_numpy
from .._arrays.control import any_true
from .._arrays.derivatives import rsqrt, stop_gradient
from .._arrays.records import record, static, updated
from .._arrays.workspace import Workspace
from .._input.checks import Names
from .._input.design import Columns
from .._moments.operators import Dense, Operator
from .._rotation.criteria import Criterion
from .._rotation.transform import Rotated, Settings
from .algebra import orthogonal_loadings
from .model import FactorModel
from .parameter_table import ParameterTable
from .woodbury import Pairs

FLOOR = 0.005

T = TypeVar("T")


def spread(tree: T, own: tuple[int, ...], batch: tuple[int, ...]) -> T:
    """A tree whose leaves have the batch axes ``own``, with those broadcast to ``batch``."""
    if tuple(own) == batch:
        return tree
    return jax.tree.map(lambda a: namespace(a).broadcast_to(a, (*batch, *a.shape[len(own) :])), tree)


class Stopping(NamedTuple):
    tol: Any
    max_iter: Any


class Limits(NamedTuple):
    """Numeric options, which a compiled kernel takes as values. Zero stands for the default."""

    floor: Any = 0.0
    tol: Any = 0.0
    max_iter: Any = 1000
    varies: Array | None = None  # Where ``constant="ignore"`` must keep the shapes: a mask of the other variables.

    def bounds(self, like: Array) -> tuple[Any, Any]:
        """The floor on a standardised uniqueness, and the least to which it may drop.

        An ignored variable correlates with nothing, and a floor of one keeps it from taking a factor for itself.
        """
        unset = self.floor == 0
        floor, least = self.floor + unset * FLOOR, self.floor + unset * (1e-10 if epsilon(like) < 1e-10 else 1e-4)
        if self.varies is None:
            return floor, least
        xp, ones = namespace(like), full(self.varies.shape, 1.0, like)
        return xp.where(self.varies, floor, ones), xp.where(self.varies, least, ones)

    def stopping(self, like: Array, default: float = 1e-10) -> Stopping:
        return Stopping(self.tol + (self.tol == 0) * max(default, 400 * epsilon(like)), self.max_iter)


class Parameters(NamedTuple):
    """The free ones of a table."""

    values: Array  # In the data's units, with divisor n.
    held: Array  # A mask of the variances that are on their floors.


@record
class Start:
    """An earlier orthogonal solution, on the analysed scale. The last two fields are as in ``Warm``."""

    loadings: Array
    uniquenesses: Array
    heywood: Array
    trusted: bool = static()

    def floors(self, floor: Array, least: Array) -> Array:
        """To follow a trusted start, a floor drops to about a tenth of its uniqueness, or stays where it held it.

        It drops by whole powers of ten, so that it does not move with the data.
        """
        if not self.trusted:
            return floor
        xp = namespace(floor)
        below = floor * 10 ** (xp.round(xp.log10(self.uniquenesses / floor)) - 1)
        own = xp.where(self.heywood, self.uniquenesses, below)
        return xp.where(own < 0.9 * floor, xp.maximum(own, least), floor)


class Sample(NamedTuple):
    mean: Array
    correlation: Operator
    deviations: Array
    is_valid: Array  # Whether the correlations exist. Where they do not, the identity stands in.
    n_obs: Array = None

    @classmethod
    def of(cls, mean: Array, covariance: Operator, n_obs: Array = None) -> "Sample":
        xp, seen = namespace(mean), stop_gradient(covariance.diagonal)
        sums = summed(stop_gradient(covariance.matrix)) if isinstance(covariance, Dense) else seen
        is_valid = every(xp.isfinite(sums) & (seen > 0))
        variances = covariance.diagonal
        if isinstance(covariance, Dense) and any_true(~is_valid):
            variances = xp.where(is_valid[..., None], variances, 1.0)
            covariance = Dense(xp.where(is_valid[..., None, None], covariance.matrix, eye(seen.shape[-1], seen)))
        return cls(mean, covariance.scaled(rsqrt(variances)), xp.sqrt(variances), is_valid, n_obs)


class Selection(NamedTuple):
    """What a fit keeps of an L1 penalty, which has chosen its zeros."""

    strength: Array
    n_parameters: Array  # The uniquenesses, and the loadings that are not zero.
    gain: Array  # In the log-likelihood of an observation, if the other loadings were not shrunk.


class Solution(NamedTuple):
    """A model before any rotation."""

    model: FactorModel
    heywood: Array
    converged: Array
    n_iter: Array
    is_valid: Array  # Whether the sample had correlations at all.
    deviance: Array | None = None  # log det Σ + tr(Σ⁻¹ R) on the correlation scale, where it comes free.
    penalty: Array | None = None
    pinned: Array | None = None  # Whether a penalty has fixed the orientation.
    selection: Selection | None = None
    parameters: Parameters | None = None
    unit: Array | None = None  # Of a penalised model: the deviations of its sample, in the model's units.


@record
class Warm:
    """An earlier model to start from."""

    model: FactorModel
    heywood: Array  # Its mask of uniquenesses on a floor, which only a trusted model needs.
    trusted: bool = static()  # Whether it is only to be followed: no other start is tried, and its floors carry over.
    parameters: Parameters | None = None  # Of a confirmatory model.
    is_solution: bool = static(default=False)  # Of this very sample, by ML, so that only its derivative is wanted.
    unit: Array | None = None  # As in ``Solution``.

    def start(self, variances: Array) -> Start:
        """As an orthogonal solution for variables of these ``variances``, whatever its own units were.

        A penalty shrinks the variances that a fit implies. To rescale by those would raise a uniqueness on its floor,
        and with it the floor, at every step of EM. So such a fit is rescaled by its ``unit``, where that is known.
        """
        xp, model = namespace(variances), stop_gradient(self.model)
        loadings = orthogonal_loadings(model)
        if (unit := self.unit) is not None:
            return Start(loadings / unit[..., None], model.uniquenesses / unit**2, self.heywood, self.trusted)
        ratio = variances / (xp.sum(loadings * loadings, axis=-1) + model.uniquenesses)
        return Start(loadings * xp.sqrt(ratio)[..., None], model.uniquenesses * ratio, self.heywood, self.trusted)


class Estimator:
    """A method with its options, as a pytree whose leaves are the numeric ones."""

    title: ClassVar[str]
    method: str
    m: int
    standardize: bool
    limits: Limits
    pattern: ParameterTable | None = None  # Of a confirmatory model.
    settings: Settings | None = None  # Of the rotation, where there is one.
    ignores_constants: bool = False
    rotates: ClassVar[bool] = False  # Whether the loadings are unrestricted, so that any rotation fits as well.
    takes_wide_rows: ClassVar[bool] = False  # Whether products with the covariance matrix are all that it needs.

    @property
    def oblique(self) -> bool:
        """Whether the factors may correlate."""
        raise NotImplementedError

    @property
    def needs_jax(self) -> bool:
        return False

    @property
    def is_likelihood(self) -> bool:
        """Whether the estimates maximise the plain likelihood, as its tests assume."""
        return self.method == "ml"

    @property
    def scoring(self) -> str:
        """What score weights invert. It is Σ for a "restricted" model, whose loadings need not agree with S.

        Otherwise it is S for "sample", or what gives the same weights: Σ for "model", and LΦL' for "components".
        """
        return "restricted"

    @property
    def pairs(self) -> Pairs:
        return ()

    @property
    def n_groups(self) -> int:
        return 1 if self.pattern is None else self.pattern.n_groups

    @property
    def has_means(self) -> bool:
        """Whether it has a model of the means."""
        return self.pattern is not None and self.pattern.has_means

    def n_parameters(self, p: int) -> int:
        """Beyond one for each mean."""
        raise NotImplementedError

    def batch_with(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """The batch axes of a fit, from those of its data. An option may add some."""
        return tuple(batch)

    def with_strength(self, strength: Array | None) -> Self:
        """For an estimator with an L1 penalty; any other stays as it is."""
        return self

    def without_shrinkage(self) -> Self:
        """For an estimator with an L1 penalty: plain ML that keeps the zeros of a trusted start."""
        return self

    def for_variables(self, names: Names) -> Self:
        return self

    def for_columns(self, kept: np.ndarray) -> Self:
        """For an estimator that ``ignores_constants``: the same for the variables in a mask alone."""
        raise NotImplementedError

    def is_identified_by(self, p: Array) -> Array:
        """For an estimator that ``ignores_constants``: whether that many variables are enough."""
        raise NotImplementedError

    def arrays(self, p: int) -> Any:
        """Those among the options that have a say in which library does the work."""
        return self.limits

    def prepared(self, p: int, work: Workspace) -> Self:
        """Checked against p variables, and as a kernel takes it."""
        raise NotImplementedError

    def to_precision(self, tol: float) -> Self:
        """With a looser default tolerance, for results that need no more digits."""
        return updated(self, limits=self.limits._replace(tol=self.limits.tol + (self.limits.tol == 0) * tol))

    def with_rotation(self, criterion: Criterion | None, settings: Settings | None) -> Self:
        """For an estimator that ``rotates``; any other stays as it is."""
        return self

    def solve(self, sample: Sample, warm: Warm | None) -> Solution:
        raise NotImplementedError

    def orient(self, solution: Solution, anchor: Array | None) -> Rotated | None:
        """The rotation to report the solution in; with an ``anchor``, the one nearest to those loadings."""
        return None

    def describe(self) -> str:
        raise NotImplementedError


class Source(NamedTuple):
    """All the variables of a ``Moments`` of which a fit took some. The rest had a say in which rows counted."""

    names: Names
    ordinal: tuple[bool, ...]


@dataclasses.dataclass(eq=False)
class Recipe:
    """A fit's options, kept in its tree's structure so that ``refit`` works and a fit can be the carry of a scan."""

    estimator: Estimator
    missing: str
    columns: tuple[int, ...] | None
    library: str | None
    source: Source | None = None
    labels: tuple[Any, ...] = ()  # Of the groups.
    named: Columns = Columns()  # noqa: RUF009  (A tuple.)

    def __post_init__(self) -> None:
        self.estimator = self.estimator.with_strength(None)  # It is a leaf of the fit, since members differ in it.

    @cached_property
    def _key(self) -> Hashable:
        leaves, structure = jax.tree.flatten(self.estimator)
        values = (id(a) if is_traced(a) else to_numpy(a).tobytes() if is_array(a) else a for a in leaves)
        return structure, *values, self.missing, self.columns, self.library, self.source, self.labels, self.named

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached key, which holds identities."""
        return {name: value for name, value in vars(self).items() if name != "_key"}

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key == other._key
