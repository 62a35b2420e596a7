"""The kernels behind ``rotate``, ``align`` and ``refit``. Each takes a bare model, and returns it turned."""

from .._arrays.arrays import Array, eye, namespace
from .._arrays.control import select
from .._arrays.kernels import kernel
from .._arrays.records import updated, with_internals
from .._model.algebra import orthogonal_loadings
from .._model.estimator import Estimator, Solution
from .._model.model import FactorModel
from .._rotation.rotate import aligning
from .._rotation.transform import Rotated
from .fitted import F, Targets
from .pipeline import turned


@kernel
def rotate_model(model: FactorModel, estimator: Estimator) -> tuple[FactorModel, Rotated]:
    model = updated(model, loadings=orthogonal_loadings(model))
    rotated = estimator.orient(Solution(model, None, None, None, None), None)
    assert rotated is not None
    return turned(model, rotated), rotated


def aligned(model: FactorModel, target: Array, how: str) -> tuple[FactorModel, Array]:
    """The aligned model, and the transform from its own, or for Procrustes its orthogonal, loadings."""
    loadings = model.loadings if how == "permute" else orthogonal_loadings(model)
    transform = aligning(loadings, target, how)
    identity = eye(loadings.shape[-1], loadings) + namespace(loadings).zeros_like(transform)
    correlation = transform.mT @ model.factor_correlation @ transform if how == "permute" else identity
    return updated(model, loadings=loadings @ transform, factor_correlation=correlation), transform


@kernel
def align_model(model: FactorModel, earlier: Targets, target: Array, *, how: str) -> tuple[FactorModel, Targets]:
    model, transform = aligned(model, target, how)
    if how == "permute":
        return model, Targets(earlier.target @ transform, model.loadings)
    return model, Targets(target + 0 * earlier.target, namespace(target).zeros_like(model.loadings))


@kernel
def realign_model(model: FactorModel, targets: Targets) -> tuple[FactorModel, Targets]:
    """Repeat another fit's alignment: to its Procrustes target, or failing one to its arranged loadings."""
    xp = namespace(model.loadings)
    target, arranged = (xp.broadcast_to(a, model.loadings.shape) for a in targets)
    was_turned, was_arranged = (xp.any(a != 0, axis=(-2, -1)) for a in (target, arranged))
    permuted = select(was_arranged, aligned(model, arranged, "permute")[0], model)
    procrustes = aligned(model, select(was_turned, target, model.loadings), "orthogonal")[0]
    model = select(was_turned, procrustes, permuted)
    return model, Targets(target + 0, select(was_arranged, model.loadings, arranged + 0))


def with_factors(fit: F, model: FactorModel, alignment: Targets) -> F:
    """The fit with the factors of a ``model`` that one of these kernels has turned."""
    fit = updated(fit, loadings=model.loadings, factor_correlation=model.factor_correlation)
    return with_internals(fit, alignment=alignment)
