"""The kernels behind ``fit.rotate`` and ``fit.align``. Each returns the fields of the fit that change."""

from .._arrays.arrays import Array, eye, namespace
from .._arrays.control import kernel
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
    return rotation_fields(rotated) | {
        "loadings": model.loadings,
        "factor_correlation": model.factor_correlation,
        "converged": extracted & rotated.converged,
        "_target": namespace(extracted).zeros_like(model.loadings),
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
    return {"loadings": model.loadings, "factor_correlation": model.factor_correlation, "_target": target}
