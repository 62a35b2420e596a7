"""The influence of each row on a rotated loading: one gradient in the rows' weights, in place of 301 refits."""

import jax
import numpy as np

import jaxmv as mv

x = mv.datasets.holzinger().values
fit = mv.efa(x, 3)
factor = fit.loadings[0].argmax()


def loading(weights):
    """Of the first test, on its own factor. Two factors are nearly equal in size, so they swap unless aligned."""
    return mv.efa(x, 3, weights=weights).align(fit).loadings[0, factor]


# Leaving a row out takes its weight from one to zero.
predicted = -np.asarray(jax.jit(jax.grad(loading))(np.ones(len(x), "float32")))

rows = np.argsort(-np.abs(predicted))[:10]
refits = fit.refit(np.stack([np.delete(x, row, axis=0) for row in rows])).align(fit)
actual = refits.loadings[:, 0, factor] - fit.loadings[0, factor]
print(f"The loading is {fit.loadings[0, factor]:.3f}. Its change without a row:\n\nrow  predicted    refit")
for row, change in zip(rows, actual, strict=True):
    print(f"{row:3}  {predicted[row]:+9.4f}  {change:+7.4f}")
assert np.allclose(predicted[rows], actual, rtol=0.1)
