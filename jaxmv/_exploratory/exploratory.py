"""The exploratory estimator: an extraction, perhaps a penalty, and a rotation."""

from functools import partial
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from .._arrays.arrays import Array, as_float, eye, namespace, take
from .._arrays.control import select
from .._arrays.derivatives import stop_gradient
from .._arrays.functions import UserFunction
from .._arrays.linalg import eigh
from .._arrays.records import record, static, updated
from .._arrays.workspace import Workspace
from .._input.checks import Names
from .._model.algebra import count_true, padded_uniquenesses, varying
from .._model.estimator import Estimator, Limits, Sample, Solution, Start, Warm
from .._model.model import FactorModel, bare_model
from .._moments.constants import in_places
from .._moments.operators import Operator
from .._rotation.arrangement import signs
from .._rotation.criteria import Criterion, Custom, Target, Varimax
from .._rotation.options import arrays_in, describe, prepared
from .._rotation.padded import marked
from .._rotation.transform import Rotated, Settings, find_rotation, unrotated
from .._solvers.matrix_functions import as_eigenvectors
from .by_autodiff import Frame, Loss, check_smooth, minimum_by_autodiff
from .extraction import METHODS, Extracted, default_tolerance, extract, known_maximum

M = TypeVar("M", bound=FactorModel)


def degrees_of_freedom(p: int, m: int) -> int:
    return ((p - m) ** 2 - p - m) // 2


def most_factors(p: int) -> int:
    """The largest number of factors that p variables identify (Ledermann's bound)."""
    m = int(p + 0.5 - (2 * p + 0.25) ** 0.5) + 1
    return m if degrees_of_freedom(p, m) >= 0 and m < p else m - 1


def _of_all_rows(function: Any, kept: np.ndarray, loadings: Array) -> Array:
    return function(in_places(loadings, kept, -2))


def _of_all_variables(penalty: Any, kept: np.ndarray, model: FactorModel) -> Array:
    return penalty(model_in_places(model, kept, uniqueness=1.0))


def model_in_places(model: M, kept: np.ndarray, uniqueness: float = 0.0) -> M:
    """From the model of the variables in the mask ``kept``. The others have no loadings, and this ``uniqueness``."""
    return updated(
        model,
        loadings=in_places(model.loadings, kept, -2),
        uniquenesses=in_places(model.uniquenesses, kept, -1, uniqueness),
        mean=in_places(model.mean, kept, -1),
        scale=in_places(model.scale, kept, -1, 1.0),
    )


@record
class Exploratory(Estimator):
    title = "Exploratory factor analysis"
    rotates = True
    takes_wide_rows = True

    limits: Limits
    criterion: Criterion | None
    penalty: Any
    settings: Settings | None = static()
    method: str = static()
    m: int = static()
    standardize: bool = static()
    defers: bool = static(default=True)  # Whether the rotation gives way to a penalty that fixes the orientation.
    ignores_constants: bool = static(default=False)

    @property
    def oblique(self) -> bool:
        return self.settings is not None and self.settings.oblique

    @property
    def by_autodiff(self) -> bool:
        return self.penalty is not None or not METHODS[self.method].has_closed_forms

    @property
    def needs_jax(self) -> bool:
        return self.by_autodiff or isinstance(self.criterion, Custom)

    @property
    def is_likelihood(self) -> bool:
        return self.method == "ml" and not self.by_autodiff

    @property
    def scoring(self) -> str:
        if self.method == "ml":
            return "model" if self.penalty is None else "restricted"
        return "components" if self.method == "principal_component" else "sample"

    def n_parameters(self, p: int) -> int:
        return p * (p + 1) // 2 - degrees_of_freedom(p, self.m)

    def describe(self) -> str:
        if not self.m:
            return "independent variables"
        rotation = "unrotated" if self.settings is None else describe(self.criterion or Varimax(), self.settings)
        return f"{METHODS[self.method].title}{' with a penalty' * (self.penalty is not None)}, {rotation}"

    def _traced_penalty(self, p: int, dtype: Any) -> UserFunction:
        vector, matrix, square = (jax.ShapeDtypeStruct(s, dtype) for s in ((p,), (p, self.m), (self.m, self.m)))
        example = bare_model(matrix, vector, factor_correlation=square, mean=vector, scale=vector)
        return UserFunction.trace(self.penalty, example, "penalty")

    def for_variables(self, names: Names) -> "Exploratory":
        return self if self.criterion is None else updated(self, criterion=self.criterion.for_variables(names))

    def for_columns(self, kept: np.ndarray) -> Self:
        """A user's function still gets a row for every variable, as it does where the shapes are fixed."""
        criterion, penalty = self.criterion, self.penalty
        if isinstance(criterion, Target):
            if (shape := tuple(criterion.target.shape)) != (len(kept), self.m):
                raise ValueError(f"`target` must have the loadings' shape {(len(kept), self.m)}, not {shape}.")
            criterion = Target(take(criterion.target, np.flatnonzero(kept), -2))
        elif isinstance(criterion, Custom):
            criterion = Custom(Partial(partial(_of_all_rows, criterion.function, kept)))  # type: ignore[arg-type]
        if penalty is not None:
            penalty = Partial(partial(_of_all_variables, penalty, kept))
        return updated(self, criterion=criterion, penalty=penalty)

    def arrays(self, p: int) -> Any:
        penalty = (
            None if self.penalty is None else self._traced_penalty(p, jax.dtypes.canonicalize_dtype(float)).tracers()
        )
        return self.limits, arrays_in(self.criterion, (p, self.m)), penalty

    def with_rotation(self, criterion: Criterion | None, settings: Settings | None) -> "Exploratory":
        return updated(self, criterion=criterion, settings=settings, defers=False)

    def factor_limit(self, p: int) -> int:
        return most_factors(p) if METHODS[self.method].iterated else p

    def prepared(self, p: int, work: Workspace) -> Self:
        limit = self.factor_limit(p)
        if self.m > limit:
            advice = f"at most {limit}" if limit else "none: it needs three variables"
            other = ' `method="principal_component"` allows up to one for each variable.' * (self.m <= p)
            raise ValueError(
                f'`n_factors` is {self.m}, but with {p} variables method="{self.method}" allows {advice}.{other}'
            )
        changes: dict[str, Any] = {"limits": work.take(self.limits)}
        if self.criterion is not None and self.settings is not None:
            settings = self.settings._replace(padded=self.ignores_constants)
            changes["criterion"] = prepared(self.criterion, settings, (p, self.m), work)
            if isinstance(self.limits.tol, float) and not self.limits.tol:  # It can be no more precise than the fit.
                changes["settings"] = self.settings._replace(tol=max(self.settings.tol, default_tolerance(p)))
        if self.penalty is not None:
            changes["penalty"] = self._traced_penalty(p, work.dtype)
            check_smooth(changes["penalty"], p, self.m, work.dtype)
        return updated(self, **changes)

    def to_precision(self, tol: float) -> "Exploratory":
        return updated(super().to_precision(tol), settings=self.settings and self.settings._replace(tol=tol))

    def _frame(self, sample: Sample) -> tuple[Operator, Frame]:
        """The matrix to analyse, and the way from its loadings to the units that are reported."""
        operator, deviations, varies = sample.correlation, sample.deviations, self.limits.varies
        xp = namespace(deviations)
        ones = xp.ones_like(deviations)
        unit, scale = (ones, deviations) if self.standardize else (deviations, ones)
        if not self.standardize and self.method != "ml":  # ML does not depend on the units, and the others do.
            squares = stop_gradient(deviations) ** 2
            if varies is None:
                unit = ones * xp.sqrt(xp.mean(squares, axis=-1, keepdims=True))
            else:
                mean = xp.sum(squares * as_float(varies, ones), axis=-1) / count_true(varies, ones)
                unit = xp.where(varies, xp.sqrt(mean)[..., None], deviations)
            operator = operator.scaled(deviations / unit)
        return operator, Frame(
            unit, sample.mean, scale, None if varies is None else xp.broadcast_to(varies, unit.shape)
        )

    def _by_autodiff(self, operator: Operator, frame: Frame, start: Start | None) -> tuple[Extracted, Array, Array]:
        """Unless a start is trusted, from the fit by closed forms."""
        variances, earlier = stop_gradient(operator.diagonal), None
        floor, least = (share * variances for share in stop_gradient(self.limits).bounds(variances))
        if start is None or not start.trusted:
            earlier = None if start is None else start.loadings
            plain = extract(stop_gradient(operator), self.method, self.m, self.limits, start)
            floor = Start(plain.loadings, plain.uniquenesses, plain.heywood, trusted=True).floors(floor, least)
            start = Start(plain.loadings, plain.uniquenesses, heywood=None, trusted=False)
        loss = Loss(self.penalty, METHODS[self.method])
        return minimum_by_autodiff(operator, frame, loss, self.limits, start, start.floors(floor, least), earlier)

    def solve(self, sample: Sample, warm: Warm | None) -> Solution:
        operator, frame = self._frame(sample)
        start = None if warm is None else warm.start(stop_gradient(operator.diagonal))
        if self.by_autodiff:
            found, penalty, pinned = self._by_autodiff(operator, frame, start)
        elif warm is not None and warm.is_solution and self.m:
            own = stop_gradient((warm.model.loadings / frame.unit[..., None], warm.model.uniquenesses / frame.unit**2))
            found, penalty, pinned = known_maximum(operator, *own, warm.heywood), None, None
        else:
            found, penalty, pinned = extract(operator, self.method, self.m, self.limits, start), None, None
        unit = frame.unit
        loadings, uniquenesses = found.loadings * unit[..., None], found.uniquenesses * unit * unit
        return Solution(
            model=bare_model(loadings, uniquenesses, mean=frame.mean, scale=frame.scale),
            heywood=found.heywood,
            converged=found.converged & sample.is_valid,
            n_iter=found.n_iter,
            is_valid=sample.is_valid,
            deviance=found.deviance,
            penalty=penalty,
            pinned=pinned,
            unit=stop_gradient(unit) if self.by_autodiff else None,
        )

    def is_identified_by(self, p: Array) -> Array:
        """Whether p variables, a number that may be traced, are within the ``factor_limit``."""
        if not METHODS[self.method].iterated:
            return p >= self.m
        return (p > self.m) & (degrees_of_freedom(p, self.m) >= 0)

    def orient(self, solution: Solution, anchor: Array | None) -> Rotated:
        loadings = solution.model.loadings
        if not self.m:
            return unrotated(loadings)
        if self.criterion is None or self.settings is None:
            rotated = self._principal_axes(solution)
        else:
            settings = self.settings if anchor is None else self.settings._replace(n_starts=1)
            if self.ignores_constants:
                loadings, settings = marked(loadings, varying(solution.model)), settings._replace(padded=True)
            rotated = find_rotation(loadings, self.criterion, settings, anchor)
        if solution.pinned is not None and self.defers:
            return select(solution.pinned, unrotated(loadings), rotated)
        return rotated

    def _principal_axes(self, solution: Solution) -> Rotated:
        """The orientation in which L'Ψ⁻¹L, for ML, or L'L is diagonal and falling."""
        loadings = solution.model.loadings
        xp = namespace(loadings)
        weighted = loadings / padded_uniquenesses(solution.model)[..., None] if self.method == "ml" else loadings
        gram = loadings.mT @ weighted
        frozen = stop_gradient(gram)
        axes = xp.flip(eigh(frozen)[1], axis=-1) if self.m > 1 else eye(1, frozen) + 0 * frozen
        axes = as_eigenvectors(axes, gram)
        return unrotated(loadings)._replace(transform=axes * signs(loadings @ axes)[..., None, :])
