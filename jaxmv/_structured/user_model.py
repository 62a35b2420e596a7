"""A user's structure: a pytree of parameters as one vector, and the traced function from that to the moments."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.arrays import Array, diagonal, is_array, is_traced, namespace, outer, symmetric, to_numpy
from .._arrays.functions import UserFunction
from .._arrays.records import record, static
from .._input.checks import Names
from .._model.algebra import low_rank
from .._model.model import FactorModel
from .._model.woodbury import LowRank

METHODS = {"ml": "maximum likelihood", "gls": "generalised least squares", "uls": "unweighted least squares"}
OWN_METHOD = "own"

_WOODBURY_ABOVE = 100  # Variables. Up to here Σ itself costs little, and stays exact as a uniqueness reaches zero.


class Tree(NamedTuple):
    """The form of the parameters."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, params: Any) -> "Tree":
        leaves, structure = jax.tree.flatten_with_path(params)
        for path, leaf in leaves:
            name = f"`params{jax.tree_util.keystr(path)}`"
            is_real = isinstance(leaf, numbers.Real) and not isinstance(leaf, bool)
            if not (is_real or (is_array(leaf) and (is_traced(leaf) or to_numpy(leaf).dtype.kind in "fiuV"))):
                kind = getattr(leaf, "dtype", None) if is_array(leaf) else type(leaf).__name__
                raise TypeError(f"{name} must be real numbers, not {kind}. Let `build` close over what is fixed.")
            if not is_traced(leaf) and not np.isfinite(to_numpy(leaf).astype(float)).all():
                raise ValueError(f"{name} has a starting value that is not finite.")
        tree = cls(structure, tuple(tuple(getattr(leaf, "shape", ())) for _, leaf in leaves))
        if not tree.size:
            raise ValueError("`params` holds no numbers. Give a starting value for each parameter.")
        return tree

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def ravel(self, params: Any) -> Array:
        """(..., size), on the host unless it is traced."""
        leaves = [a if is_traced(params) else to_numpy(a).astype(float) for a in jax.tree.leaves(params)]
        xp: Any = jnp if is_traced(params) else np
        batch = xp.shape(leaves[0])[: xp.ndim(leaves[0]) - len(self.shapes[0])]
        parts = [xp.reshape(a, (*batch, math.prod(shape))) for a, shape in zip(leaves, self.shapes, strict=True)]
        return xp.concat(parts, axis=-1)

    def unravel(self, vector: Array) -> Any:
        xp, leaves, start = namespace(vector), [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaf = xp.reshape(vector[..., start:stop], (*vector.shape[:-1], *shape))
            leaves.append(leaf[()] if isinstance(leaf, np.ndarray) else leaf)
            start = stop
        return jax.tree.unflatten(self.structure, leaves)

    def labels(self) -> tuple[str, ...]:
        """The path to each number, such as ``rates.slow[0, 2]``."""
        paths = jax.tree.leaves_with_path(jax.tree.unflatten(self.structure, range(len(self.shapes))))
        labels = []
        for (path, _), shape in zip(paths, self.shapes, strict=True):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if not path or isinstance(path[0], jax.tree_util.SequenceKey):
                name = f"params.{name}".rstrip(".")
            labels += [name + (str(list(index)) if shape else "") for index in np.ndindex(shape)]
        return tuple(labels)


Covariance = Array | LowRank


def dense(covariance: Covariance) -> Array:
    return covariance.dense() if isinstance(covariance, LowRank) else covariance


def variances_of(covariance: Covariance) -> Array:
    return covariance.variances() if isinstance(covariance, LowRank) else diagonal(covariance)


def scaled(covariance: Covariance, factors: Array) -> Covariance:
    """That of the variables times ``factors``."""
    return covariance.scaled(factors) if isinstance(covariance, LowRank) else covariance * outer(factors, factors)


class Implied(NamedTuple):
    """In the data's units."""

    mean: Array | None  # None if the means are unrestricted.
    covariance: Covariance


class Form(NamedTuple):
    """What is known of a structure without its functions."""

    tree: Tree
    method: str
    p: int
    has_means: bool
    n_factors: int | None  # If ``build`` returns a FactorModel.
    epsilon: float  # The rounding unit of the work.

    @property
    def is_low_rank(self) -> bool:
        """Whether the fit keeps to the Woodbury algebra. The other methods need S as a matrix anyway."""
        return self.n_factors is not None and self.p > _WOODBURY_ABOVE and self.method in ("ml", "uls")


def _as_implied(built: Any, dtype: Any) -> tuple[Implied, FactorModel | None]:
    mean, covariance = built if type(built) in (tuple, list) and len(built) == 2 else (None, built)
    model = covariance if isinstance(covariance, FactorModel) else None
    if model is not None:
        given = vars(model)  # A field that was left out reads as its default, and is None here.
        if mean is not None and given["mean"] is not None:
            raise ValueError("`build` returned a mean beside a FactorModel that has its own. Return one of them.")
        mean, covariance = given["mean"] if mean is None else mean, low_rank(model)
        covariance = covariance if given["scale"] is None else covariance.scaled(model.scale)
    elif not is_array(covariance):
        raise TypeError(
            f"`build` must return a FactorModel, a covariance matrix or (mean, covariance), not {type(built).__name__}."
        )
    shape = tuple(covariance.shape) if model is None else (*model.loadings.shape[:-1], model.loadings.shape[-2])
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"`build` must return one square covariance matrix, but its shape is {shape}.")
    if mean is not None:
        if (mean := jnp.asarray(mean)).shape not in ((), shape[:1]):
            raise ValueError(f"`build` returned a mean of shape {mean.shape} for {shape[0]} variables.")
        mean = jnp.broadcast_to(mean, shape[:1])
    return jax.tree.map(lambda a: jnp.asarray(a, dtype), Implied(mean, covariance)), model


class _Written:
    """The functions as the user wrote them. Their programs tell two structures apart, so all of these are equal."""

    def __init__(self, build: Callable[[Any], Any], method: Any) -> None:
        self.build, self.method = build, method

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Written)


@record
class Structure:
    """A user's functions, traced in one dtype. Its leaves are what they close over."""

    build: UserFunction  # Of the parameters as one vector.
    discrepancy: UserFunction | None
    form: Form = static()
    result: Any = static()  # The pytree structure of ``build``'s.
    names: Names = static()  # Those of a FactorModel's variables.
    written: _Written = static()

    @classmethod
    def trace(cls, build: Callable[[Any], Any], method: Any, tree: Tree, dtype: Any) -> "Structure":
        described: dict[str, Any] = {"n_factors": None, "names": None}

        def of_vector(theta: Array) -> Implied:
            implied, model = _as_implied(build(tree.unravel(theta)), dtype)
            if model is not None:
                described.update(n_factors=model.n_factors, names=model.names)
            return implied

        traced, shapes = UserFunction.of(of_vector, jax.ShapeDtypeStruct((tree.size,), dtype), "build")
        p, discrepancy = jax.tree.leaves(shapes)[0].shape[0], None
        if callable(method):
            matrix = jax.ShapeDtypeStruct((p, p), dtype)
            discrepancy = UserFunction.trace(lambda both: method(*both), (matrix, matrix), "method")
        name = OWN_METHOD if callable(method) else method
        form = Form(tree, name, p, shapes.mean is not None, described["n_factors"], float(np.finfo(dtype).eps))
        return cls(traced, discrepancy, form, jax.tree.structure(shapes), described["names"], _Written(build, method))

    @property
    def batch(self) -> tuple[int, ...]:
        """The axes that a batch of fits has added to what it closes over."""
        return self.build.batch() or (() if self.discrepancy is None else self.discrepancy.batch())

    @property
    def dtype(self) -> Any:
        return self.build.program.jaxpr.invars[0].aval.dtype

    def in_dtype(self, dtype: Any) -> "Structure":
        """It is traced again only if it must be, since what the user's functions close over may have changed."""
        if self.build.takes(dtype) and (self.discrepancy is None or self.discrepancy.takes(dtype)):
            return self
        return Structure.trace(self.written.build, self.written.method, self.form.tree, dtype)

    def as_built(self, theta: Array) -> Implied:
        """Any entries of ``theta`` beyond the user's parameters are the unrestricted means."""
        size = self.form.tree.size
        implied = jax.tree.unflatten(self.result, self.build.leaves(theta[:size]))
        return implied if len(theta) == size else implied._replace(mean=theta[size:])

    def __call__(self, theta: Array) -> Implied:
        """As a fit takes it: symmetric, and a matrix unless it ``is_low_rank``."""
        mean, covariance = self.as_built(theta)
        if self.form.is_low_rank:
            return Implied(mean, covariance._replace(core=symmetric(covariance.core)))
        return Implied(mean, symmetric(dense(covariance)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A traced program cannot be pickled, so a pickled fit has None in its place."""
        return type(None), ()

    def __deepcopy__(self, _: Any) -> "Structure":
        return self
