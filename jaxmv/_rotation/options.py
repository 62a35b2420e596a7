"""From what users write for a rotation to a criterion and its settings."""

from collections.abc import Callable
from typing import Any

import jax

from .._arrays.arrays import is_traced, to_numpy
from .._arrays.functions import UserFunction
from .._arrays.workspace import Workspace
from .._input import checks
from . import criteria
from .criteria import Criterion, Custom, Promax, Target
from .transform import Settings

NAMED: dict[str, Callable[[], Criterion]] = {
    "varimax": criteria.Varimax,
    "quartimax": criteria.Quartimax,
    "equamax": criteria.Equamax,
    "parsimax": criteria.Parsimax,
    "crawford_ferguson": criteria.CrawfordFerguson,
    "quartimin": criteria.Quartimin,
    "oblimin": criteria.Oblimin,
    "geomin": criteria.Geomin,
    "bentler": criteria.Bentler,
    "infomax": criteria.Infomax,
    "bifactor": criteria.Bifactor,
    "promax": criteria.Promax,
}
_PROMAX_VARIANTS = {
    "stats": "as stats::promax",
    "psych": "as psych and factor_analyzer",
    "spss": "as SPSS",
}
_LIMITS = {"kappa": (0.0, 1.0, True), "gamma": (-float("inf"), float("inf"), False)}
_LIMITS |= {"epsilon": (0.0, float("inf"), False), "power": (1.0, float("inf"), False)}


def read_rotation(
    given: Any, argument: str, oblique: bool | None = None, normalize: bool | None = None, n_starts: int | None = None
) -> tuple[Criterion, Settings]:
    """A user's function stays as it is, inside ``Custom``, until ``prepared`` traces it."""
    criterion: Criterion
    if isinstance(given, str) and given.lower() == "target":
        raise ValueError("A target rotation needs its target: pass `criteria.Target(target)`.")
    if isinstance(given, type) and issubclass(given, Criterion):
        raise TypeError(f"`{argument}` is the class {given.__name__}. Pass an instance: `{given.__name__}(...)`.")
    if isinstance(given, Criterion):
        values = {
            k: checks.number(k, v, *_LIMITS[k][:2], closed=_LIMITS[k][2])
            for k, v in vars(given).items()
            if k in _LIMITS
        }
        if isinstance(given, Promax):
            values["variant"] = checks.choice("variant", given.variant, _PROMAX_VARIANTS)
        criterion = type(given)(**values) if values else given
    elif callable(given):
        criterion = Custom(jax.tree_util.Partial(given))  # type: ignore[arg-type]
    else:
        criterion = NAMED[checks.choice(argument, given, NAMED)]()
    settings = Settings(
        criterion.oblique if oblique is None else checks.flag("oblique", oblique),
        criterion.normalize if normalize is None else checks.flag("normalize", normalize),
        criterion.n_starts if n_starts is None else checks.count("n_starts", n_starts),
    )
    if isinstance(criterion, Promax) and not settings.oblique:
        raise ValueError('Promax is oblique. For its orthogonal first step, use "varimax".')
    return criterion, settings


def traced_criterion(criterion: Custom, shape: tuple[int, int], dtype: Any) -> UserFunction:
    return UserFunction.trace(criterion.function, jax.ShapeDtypeStruct(shape, dtype), "criterion")


def arrays_in(criterion: Criterion | None, shape: tuple[int, int]) -> Any:
    """The arrays of a criterion that have a say in which library does the work."""
    return (
        traced_criterion(criterion, shape, jax.dtypes.canonicalize_dtype(float)).tracers()
        if isinstance(criterion, Custom)
        else criterion
    )


def prepared(criterion: Criterion, settings: Settings, shape: tuple[int, int], work: Workspace) -> Criterion:
    """The criterion as a kernel takes it, for loadings of one (p, m) ``shape``."""
    if isinstance(criterion, Custom):
        return Custom(traced_criterion(criterion, shape, work.dtype))
    if isinstance(criterion, Target):
        if tuple(criterion.target.shape) != shape:
            raise ValueError(f"`target` must have the loadings' shape {shape}, not {tuple(criterion.target.shape)}.")
        if not is_traced(criterion.target):
            seen = abs(to_numpy(criterion.target))
            if (seen == float("inf")).any() or not (seen >= 0).any():
                raise ValueError("`target` must hold finite numbers, and NaN only in the cells that are free.")
        return Target(work.array(criterion.target))
    if isinstance(criterion, criteria.Orthomax) and not (criterion.turns_pairs(settings.oblique) or settings.padded):
        return criteria.CrawfordFerguson(criterion.kappa(*shape))
    return work.take(criterion) if vars(criterion) else criterion


def describe(criterion: Criterion, settings: Settings) -> str:
    if isinstance(criterion, Promax):
        steps = f"{', Kaiser in its varimax step' * settings.normalize}; fitted {_PROMAX_VARIANTS[criterion.variant]}"
        return f"promax(power={criterion.power}) rotation (oblique{steps})"
    name = "custom" if isinstance(criterion, Custom) else repr(criterion).removesuffix("()").replace("(gamma=0.0)", "")
    name = name[0].lower() + name[1:].replace("rawfordF", "rawford_f")
    return f"{name} rotation ({'oblique' if settings.oblique else 'orthogonal'}{', Kaiser' * settings.normalize})"
