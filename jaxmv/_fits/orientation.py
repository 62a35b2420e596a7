"""The kernels behind ``rotate``, ``align`` and ``refit``. Each returns the fields of the fit that change."""

from .._arrays.arrays import Array, eye, namespace
from .._arrays.control import kernel, select
from .._arrays.records import updated
from .._exploratory.exploratory import Exploratory
from .._model.algebra import orthogonal_loadings
from .._model.estimator import Solution
from .._model.model import FactorModel
from .._rotation.rotate import aligning
from .pipeline import Fields, rotation_fields, turned


@kernel
def rotate_fit(model: FactorModel, extracted: Array, estimator: Exploratory) -> Fields:
    model = updated(model, loadings=orthogonal_loadings(model))
    rotated = estimator.orient(Solution(model, None, None, None, None), None)
    model = turned(model, rotated)
    no_target = namespace(extracted).zeros_like(model.loadings)
    return rotation_fields(rotated) | {
        "loadings": model.loadings,
        "factor_correlation": model.factor_correlation,
        "converged": extracted & rotated.converged,
        "_target": no_target,
        "_arranged": no_target,
    }


def aligned(model: FactorModel, target: Array, how: str) -> tuple[FactorModel, Array]:
    """The aligned model, and the transform from its own, or for Procrustes its orthogonal, loadings."""
    loadings = model.loadings if how == "permute" else orthogonal_loadings(model)
    transform = aligning(loadings, target, how)
    identity = eye(loadings.shape[-1], loadings) + namespace(loadings).zeros_like(transform)
    correlation = transform.mT @ model.factor_correlation @ transform if how == "permute" else identity
    return updated(model, loadings=loadings @ transform, factor_correlation=correlation), transform


@kernel
def align_fit(model: FactorModel, earlier: Array, target: Array, *, how: str) -> Fields:
    model, transform = aligned(model, target, how)
    target = earlier @ transform if how == "permute" else target + 0 * earlier
    arranged = model.loadings if how == "permute" else namespace(target).zeros_like(model.loadings)
    return _aligned_fields(model, target, arranged)


@kernel
def realign_fit(model: FactorModel, target: Array, arranged: Array) -> Fields:
    """Repeat another fit's alignment: to its Procrustes ``target``, or failing one to its ``arranged`` loadings."""
    xp = namespace(model.loadings)
    target, arranged = (xp.broadcast_to(a, model.loadings.shape) for a in (target, arranged))
    was_turned, was_arranged = (xp.any(a != 0, axis=(-2, -1)) for a in (target, arranged))
    permuted = select(was_arranged, aligned(model, arranged, "permute")[0], model)
    procrustes = aligned(model, select(was_turned, target, model.loadings), "orthogonal")[0]
    model = select(was_turned, procrustes, permuted)
    return _aligned_fields(model, target + 0, select(was_arranged, model.loadings, arranged + 0))


def _aligned_fields(model: FactorModel, target: Array, arranged: Array) -> Fields:
    return {
        "loadings": model.loadings,
        "factor_correlation": model.factor_correlation,
        "_target": target,
        "_arranged": arranged,
    }
