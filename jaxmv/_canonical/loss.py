"""``cca_loss``: the deep CCA objective (Andrew, Arora, Bilmes and Livescu, 2013)."""

from functools import partial
from typing import Any

from .._backend import checks
from .._backend.arrays import Array, as_float, diagonal, epsilon, eye, namespace, outer
from .._backend.control import kernel
from .._backend.derivatives import gram, stop_gradient, with_gradient
from .._backend.linalg import inverse_factor, svd
from .._backend.tables import check_paired, read_table
from .._backend.workspace import Workspace
from .._moments.sample import on_any_sharding
from .._numerics.matrix_functions import as_singular_vectors, reciprocal, root
from .cca import n_pairs, read_shrinkage


def _polar_part(matrix: Array, known: tuple[Array, Array, Array]) -> Array:
    """The gradient of the sum of the leading singular values, U V', itself differentiable at ties."""
    left, right = as_singular_vectors(known[0], known[1], matrix)
    return (left * known[2][..., None, :]) @ right.mT


@kernel
def _loss(x: Array, y: Array, shrinkage: tuple[Any, Any], *, k: int) -> Array:
    return on_any_sharding(partial(_whitened_sum, k), x, y, shrinkage)


def _whitened_sum(k: int, x: Array, y: Array, shrinkage: tuple[Any, Any]) -> Array:
    xp = namespace(x)

    def white(block: Array, c: Any) -> Array:
        """The rows themselves are whitened. In their cross-product, rounding would grow by 1 / c, not by its root."""
        block = block - stop_gradient(block[..., :1, :])  # Exactly zero for a dead unit.
        block = block - xp.mean(block, axis=-2, keepdims=True)
        products = gram(block)
        alive = ~(stop_gradient(diagonal(products)) <= float(xp.finfo(block.dtype).smallest_normal) ** 0.5)
        inverse_sd, identity = reciprocal(root(diagonal(products), alive), alive), eye(products.shape[-1], products)
        factor = inverse_factor(identity + (1 - c) * (1 - identity) * products * outer(inverse_sd, inverse_sd))
        return block @ (factor.mT * inverse_sd[..., None])

    whitened = white(x, shrinkage[0]).mT @ white(y, shrinkage[1])
    left, values, right = svd(stop_gradient(whitened))
    values = values[..., :k]
    present = as_float(values > epsilon(values) ** 0.7, values)  # The sum has a kink at zero: take no slope.
    return -with_gradient(
        xp.sum(values, axis=-1), whitened, _polar_part, (left[..., :k], right[..., :k, :].mT, present)
    )


def cca_loss(x: Any, y: Any, n_components: int | None = None, *, shrinkage: Any = 1e-4) -> Array:
    """Minus the sum of the leading regularised canonical correlations of two batches of outputs (..., n, units).

    Value and gradient stay finite in float32, at tied correlations and with dead units. ``shrinkage`` is as for
    ``cca``. A NaN in the input gives NaN, so that a training loop need not wait on a check.
    """
    shrinkage = read_shrinkage(shrinkage)
    first, second = read_table(x, "x", vector="column"), read_table(y, "y", vector="column")
    check_paired(x=first, y=second)
    checks.batch_shape(x=first.shape[:-2], y=second.shape[:-2])
    checks.square_limit(max(first.shape[-1], second.shape[-1]), "`cca` takes wide blocks.")
    if first.shape[-2] < 2:
        raise ValueError("`x` has fewer than 2 rows, so it has no correlations.")
    k = n_pairs(n_components, min(first.shape[-1], second.shape[-1]))
    with Workspace(first.values, second.values, also=shrinkage, own_dtype=True) as work:
        return work.give(_loss(work.array(first.values), work.array(second.values), work.take(shrinkage), k=k))
