"""``multiview_cca`` against a generalised eigenproblem of SciPy's, and against ``cca``."""

import pickle
from itertools import combinations

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, eigh, hadamard

import jaxmv as mv
from tests.backend.test_programs import TRANSFORMS, lowered, rounded_products
from tests.support import finite_differences, float32, member, simulate, with_holes


def views_of(n, widths, seed=0):
    """In units that differ, and off centre."""
    x = simulate(n, sum(widths), 2, seed) * np.arange(1, sum(widths) + 1) + 5
    return np.hsplit(x, np.cumsum(widths)[:-1])


def by_definition(views, k, shrinkage):
    """The eigenvalues, and each view's variates."""
    z = [(view - view.mean(axis=0)) / view.std(axis=0, ddof=1) for view in views]
    within = [a.T @ a / (len(a) - 1) for a in z]
    shrinkages = np.broadcast_to(shrinkage, len(views))
    metric = block_diag(*((1 - c) * r + c * np.eye(len(r)) for r, c in zip(within, shrinkages, strict=True)))
    values, vectors = eigh(np.cov(np.hstack(z).T) - block_diag(*within), metric)
    weights = np.vsplit(vectors[:, ::-1][:, :k], np.cumsum([len(r) for r in within])[:-1])
    return values[::-1][:k], [a @ w for a, w in zip(z, weights, strict=True)]


def correlations(a, b):
    return np.corrcoef(a.T, b.T)[: a.shape[1], a.shape[1] :]


def assert_same(fit, expected, tolerance=1e-8):
    for name in ("correlations", "weights", "loadings", "variances"):
        for a, b in zip(*(jax.tree.leaves(getattr(one, name)) for one in (fit, expected)), strict=True):
            assert_allclose(np.asarray(a), b, rtol=0, atol=tolerance * np.abs(b).max())


ROUTES = [
    (60, (4, 6, 3), 0.0),
    (60, (1, 6, 3, 5), [0.0, 0.3, 1.0, 0.6]),
    (20, (15, 16, 14), 0.2),
    (20, (40, 5, 30), [0.3, 0.1, 0.8]),
    (20, (40, 50, 30), [1e-5, 2e-5, 1e-4]),
    (20, (40, 50, 30), 1.0),
]


@pytest.mark.parametrize(("n", "widths", "shrinkage"), ROUTES)
def test_the_components_solve_the_generalised_eigenproblem(n, widths, shrinkage):
    views = views_of(n, widths)
    fit = mv.multiview_cca(views, 3, shrinkage)
    variates, expected = fit.transform(views), by_definition(views, 3, shrinkage)[1]
    flips = np.sign(correlations(variates[0], expected[0]).diagonal())
    for view, u, v, loadings, variances in zip(views, variates, expected, fit.loadings, fit.variances, strict=True):
        assert_allclose(u / u.std(axis=0), flips * v / v.std(axis=0), atol=1e-6)
        assert_allclose(loadings, correlations(view, u), atol=1e-9)
        assert_allclose(variances, u.var(axis=0, ddof=1))
    pairs = [correlations(u, v).diagonal() for u, v in combinations(variates, 2)]
    assert_allclose(fit.correlations, np.mean(pairs, axis=0))
    assert_allclose(fit.pair_correlations[0, 2], pairs[1])
    assert_allclose(fit.variances.mean(axis=0), 1)
    assert fit.converged and (fit.loadings[0].sum(axis=0) > 0).all()


def test_the_variates_have_the_greatest_summed_covariance_for_their_summed_variance():
    views = views_of(80, (4, 6, 3))
    variates = mv.multiview_cca(views, 3).transform(views)
    assert_allclose(sum(variates).var(axis=0, ddof=1) / 3 - 1, by_definition(views, 3, 0.0)[0])


@pytest.mark.parametrize(
    ("n", "widths", "shrinkage"),
    [(50, (4, 6), 0), (50, (4, 6), (0.2, 0.7)), (20, (40, 6), (0.2, 0)), (20, (40, 60), 1e-9), (20, (15, 15), 1e-8)],
)
def test_two_views_equal_cca(n, widths, shrinkage):
    views = views_of(n, widths)
    fit, expected = mv.multiview_cca(views, 3, shrinkage), mv.cca(*views, 3, shrinkage=shrinkage)
    assert_allclose(fit.correlations, expected.correlations)
    assert_allclose(np.vstack(fit.weights), np.vstack([expected.x_weights, expected.y_weights]), atol=1e-10)
    assert_allclose(np.vstack(fit.loadings), np.vstack([expected.x_loadings, expected.y_loadings]), atol=1e-10)


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_columns_that_depend_on_each_other_leave_the_variates_of_their_span(noise):
    a, b, c = views_of(60, (3, 3, 2))
    extra = np.random.default_rng(1).normal(size=60)
    mixed = [np.c_[a, a[:, 0] - a[:, 1] + noise * extra], np.c_[b, b], c]
    fit, expected = mv.multiview_cca(mixed), mv.multiview_cca([np.c_[a, extra] if noise else a, b, c])
    assert fit.ranks.tolist() == [4 if noise else 3, 3, 2] and fit.n_components == 3
    assert_allclose(fit.correlations, expected.correlations, atol=1e-7)


def test_a_view_that_shares_nothing_takes_no_part():
    h = hadamard(8)[:, 1:].astype(float)
    fit = mv.multiview_cca([h[:, 0], 0.6 * h[:, 0] + 0.8 * h[:, 1], h[:, 2:4]], 1)
    assert_allclose(fit.variances[:, 0], [1.5, 1.5, 0], atol=1e-12)
    assert_allclose(fit.correlations, [0.6 / 3])


@pytest.mark.parametrize(("n", "widths", "shrinkage"), [ROUTES[0], ROUTES[3]])
def test_a_batch_equals_its_members_and_flags_a_bad_one(n, widths, shrinkage):
    (a, b, c), other = views_of(n, widths), views_of(n, widths, seed=1)[1]
    fit = mv.multiview_cca([a, np.stack([b, other, b * 0]), c], 2, shrinkage)
    assert_same(member(fit, 1), mv.multiview_cca([a, other, c], 2, shrinkage))
    assert fit.converged.tolist() == [True, True, False] and np.isnan(fit.weights[0][2]).all()
    assert fit.transform([a, None, c])[0].shape == (3, n, 2) and "2 of 3 converged" in repr(fit)


@pytest.mark.parametrize(("n", "widths", "shrinkage"), [ROUTES[0], ROUTES[3]])
def test_counts_equal_repeated_rows_and_listwise_equals_dropped_ones(n, widths, shrinkage):
    views, counts = views_of(n, widths), np.arange(n) % 3
    repeated = mv.multiview_cca([np.repeat(view, counts, axis=0) for view in views], 2, shrinkage)
    assert_same(mv.multiview_cca(views, 2, shrinkage, counts=counts), repeated)
    dropped = mv.multiview_cca([view[1:] for view in views], 2, shrinkage)
    views[2][0, 1] = np.nan
    assert_same(mv.multiview_cca(views, 2, shrinkage, missing="listwise"), dropped)


def test_empty_cells_are_treated_as_by_cca():
    x, y = (with_holes(view, 0.1) for view in views_of(150, (3, 4)))
    y[:10] = np.nan
    fit, expected = mv.multiview_cca([x, y]), mv.cca(x, y)
    assert_allclose(fit.correlations, expected.correlations)
    assert_allclose(fit.transform([x, y]), expected.transform(x, y), atol=1e-8)


def test_em_recovers_what_a_view_that_is_missing_at_random_shares():
    random = np.random.default_rng(0)
    a, b, c = random.normal(size=(3, 20_000)) + random.normal(size=20_000)
    assert_allclose(mv.multiview_cca([a, b, np.where(a > 0, np.nan, c)]).pair_correlations[0, 2], 0.5, atol=0.03)


def frames(n=40, widths=(3, 2, 4)):
    index = pd.RangeIndex(n) + 100
    return [pd.DataFrame(view, index).add_prefix(name) for view, name in zip(views_of(n, widths), "abc", strict=True)]


def test_frames_keep_their_names_and_kinds():
    a, b, c = frames()
    fit = mv.multiview_cca([a, pl.from_pandas(b), c.to_numpy()], 2)
    u, v, w = fit.transform([a.iloc[:, ::-1], pl.from_pandas(b), c.to_numpy()])
    assert fit.names == (("a0", "a1", "a2"), ("b0", "b1"), None)
    assert u.index.equals(a.index) and isinstance(v, pl.DataFrame) and isinstance(w, np.ndarray)
    assert_allclose(u, (a - a.mean()) @ fit.weights[0])
    assert fit.table("weights").loc["b1"].tolist() == ["1", *fit.weights[1][1]]
    assert "9 variables in 3 views, 2 components, n = 40" in repr(fit) and "b1" in fit._repr_html_()
    assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)


@pytest.mark.parametrize(("n", "widths", "shrinkage"), [(61, (4, 6, 3), 0), (23, (40, 5, 30), 0.3)])
def test_the_result_holds_no_row_and_comes_in_the_callers_library(n, widths, shrinkage):
    views = views_of(n, widths)
    fit = mv.multiview_cca([array_api_strict.asarray(view) for view in views], 2, shrinkage)
    assert all(n not in leaf.shape and "strict" in type(leaf).__module__ for leaf in jax.tree.leaves(fit))
    assert_same(fit, mv.multiview_cca(views, 2, shrinkage))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b, c: mv.multiview_cca([a], 1), "at least 2 tables"),
        (lambda a, b, c: mv.multiview_cca(a, 1), "must be a list of tables"),
        (lambda a, b, c: mv.multiview_cca([a, b, c[1:]], 1), r"`views\[2\]` has 39"),
        (lambda a, b, c: mv.multiview_cca([a, b[::-1], c], 1), r"indexes of `views\[0\]` and `views\[1\]` differ"),
        (lambda a, b, c: mv.multiview_cca([a, b.assign(b1=0.1), c], 1), r'`views\[1\]` is constant in column "b1"'),
        (lambda a, b, c: mv.multiview_cca([a, b, c.assign(c2=np.inf)], 1), r'`views\[2\]` has an infinite .* "c2"'),
        (lambda a, b, c: mv.multiview_cca([a, b, c], 4), "ranks 3, 2 and 4 allow at most 3"),
        (lambda a, b, c: mv.multiview_cca([a.assign(a2=a.a0), b, c], 3), "ranks 2, 2 and 4 allow at most 2"),
        (lambda a, b, c: mv.multiview_cca([a, b, c], 1, [0.1, 0.2]), "one for each of the 3 views"),
        (lambda a, b, c: mv.multiview_cca([a, b, c], 1, 2.0), "`shrinkage` must be from 0 to 1"),
        (
            lambda a, b, c: mv.multiview_cca([a[:7], b[:7], c[:7]], 1),
            r"`views\[0\]` and `views\[2\]` have ranks 3 and 4",
        ),
        (lambda a, b, c: mv.multiview_cca([a, b, c], 1).transform([a, b]), "has 3 views"),
        (lambda a, b, c: mv.multiview_cca([a, b, c], 1).transform([a, c, b]), r'"b1" in `views\[1\]`'),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*frames())


def test_bad_wide_views_are_named():
    a, b, c = frames(10, (3, 20, 4))
    holed = b.assign(b7=b.b7.where(b.index > 100))
    for bad, message in ((b.assign(b7=0.1), "is constant"), (holed, "has empty cells"), (b.assign(b7=np.inf), "inf")):
        with pytest.raises(ValueError, match=rf'`views\[1\]` .*{message}.* column "b7"'):
            mv.multiview_cca([a, bad, c], 1, 0.5)
    with pytest.raises(ValueError, match=r'`views\[1\]` has empty cells in column "b7"'):
        mv.multiview_cca([a, b, c], 1, 0.5).transform([a, holed, c])
    with pytest.raises(ValueError, match="Give both some `shrinkage`"):
        mv.multiview_cca([a, b, c], 1)


def blended(fit):
    """One number that depends on every field."""
    leaves = [fit.correlations, *fit.weights, *fit.loadings, fit.variances]
    return sum((leaf * leaf[..., :1] ** 2).sum() + leaf.sum() for leaf in leaves)


def moving(n, widths, shrinkage, *, repeat=False, convert=np.asarray):
    """A function of one number that moves the rows and the shrinkage."""
    random = np.random.default_rng(0)
    views = [random.normal(size=(n, p)) for p in widths]
    if repeat:
        views[0][1] = views[0][0]
    views, directions = (list(map(convert, a)) for a in (views, [random.normal(size=(n, p)) for p in widths]))

    def function(t):
        moved = [view + t * direction for view, direction in zip(views, directions, strict=True)]
        return blended(mv.multiview_cca(moved, 2, [c * (1 + t) for c in shrinkage]))

    return function


MOVING = {
    "tall": (30, (3, 4, 2), (0.0, 0.2, 0.5), False),
    "wide, with a repeated row": (8, (12, 3, 10), (0.3, 0.2, 0.5), True),
    "crowded": (8, (12, 14, 10), (1e-4, 2e-4, 3e-4), False),
}


@pytest.mark.parametrize("name", MOVING)
def test_pytorch_has_two_derivatives_in_the_rows_and_the_shrinkage(name, torch):
    *problem, repeat = MOVING[name]
    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (first,) = torch.autograd.grad(moving(*problem, repeat=repeat, convert=torch.tensor)(t), t, create_graph=True)
    found = [first.item(), torch.autograd.grad(first, t)[0].item()]
    assert_allclose(found, finite_differences(moving(*problem, repeat=repeat)), rtol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["tall", "wide, with a repeated row"])
def test_jax_has_the_gradient_under_jit_and_vmap(name):
    *problem, repeat = MOVING[name]
    found = jax.jit(jax.vmap(jax.grad(moving(*problem, repeat=repeat, convert=float32))))(jnp.zeros(2))
    assert_allclose(found, finite_differences(moving(*problem, repeat=repeat))[0], rtol=2e-3)


@pytest.mark.exhaustive
def test_float32_tells_crowded_components_apart():
    views = views_of(12, (30, 40, 25))
    fit = jax.jit(lambda views: mv.multiview_cca(views, 2, 1e-5))(list(map(float32, views)))
    assert_same(fit, mv.multiview_cca(views, 2, 1e-5), 1e-3)


def test_tied_components_have_a_gradient(torch):
    """Three views whose two columns all correlate 1/2 with their like. The sum of the two eigenvalues is smooth."""
    h = hadamard(16)[:, 1:9].astype(float)
    views = np.stack([h[:, :2] + h[:, j : j + 2] for j in (2, 4, 6)])
    direction, tensor = np.random.default_rng(0).normal(size=views.shape), torch.tensor(views, requires_grad=True)
    fit = mv.multiview_cca(tensor, 2)
    (gradient,) = torch.autograd.grad(sum(fit.transform(tensor)).var(dim=0).sum() / 3, tensor)
    expected = finite_differences(lambda t: by_definition(views + t * direction, 2, 0.0)[0].sum())[0]
    assert_allclose(fit.correlations.detach(), 0.5)
    assert_allclose(np.sum(gradient.numpy() * direction), expected, rtol=1e-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "call",
    [
        lambda x: mv.multiview_loss(jnp.hsplit(x, 3)),
        lambda x: mv.multiview_cca(jnp.hsplit(x, 3), 2).transform(jnp.hsplit(x, 3))[0],
        lambda x: mv.multiview_cca(jnp.hsplit(x.T, 3), 2, 0.1).weights[0],
    ],
    ids=["loss", "tall", "wide"],
)
def test_a_program_for_cuda_has_no_tf32_product_and_no_callback(call):
    program = lowered(*TRANSFORMS["vmap of grad"](call))
    assert not rounded_products(program) and "callback" not in program


def with_dead_columns(views):
    a, b, c = views
    return [np.insert(a, 1, 2.5, axis=1), b, np.insert(c, 1, np.nan, axis=1)]


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(
    ("widths", "shrinkage", "holes"), [((3, 2, 4), 0.0, 0), ((3, 2, 4), 0.3, 0.05), ((3, 2, 90), 0.3, 0)]
)
def test_ignoring_a_constant_column_is_dropping_it(widths, shrinkage, holes, batch):
    views = [with_holes(view, holes) for view in views_of(80, widths)]
    dead, expected = with_dead_columns(views), mv.multiview_cca(views, 2, shrinkage)
    with pytest.raises(ValueError, match='constant="ignore"'):
        mv.multiview_cca(dead, 2, shrinkage)
    fit = mv.multiview_cca([view[None] for view in dead] if batch else dead, 2, shrinkage, constant="ignore")
    fit = member(fit, 0) if batch else fit
    assert_allclose(fit.ranks, expected.ranks)
    assert_allclose(fit.correlations, expected.correlations, atol=1e-6)
    assert_allclose(fit.loadings[2], np.insert(expected.loadings[2], 1, 0, axis=0), atol=1e-6)
    assert fit.means[0][1] == 2.5
    dead[0][:, 1] = np.arange(80)
    assert_allclose(fit.transform(dead), expected.transform(views), atol=1e-5)


def test_a_wholly_constant_view_is_not_ignored():
    a, b, c = views_of(40, (3, 2, 4))
    with pytest.raises(ValueError, match=r"Every column of `views\[1\]`"):
        mv.multiview_cca([a, 0 * b, c], 1, 0.1, constant="ignore")
    assert list(mv.multiview_cca([a, np.stack([b, 0 * b]), c], 1, 0.1, constant="ignore").converged) == [True, False]


@pytest.mark.parametrize("width", [4, 50])
def test_an_infinite_column_is_not_ignored(width):
    a, b, c = views_of(40, (3, 2, width))
    c[:, 1] = np.inf
    with pytest.raises(ValueError, match="infinite"):
        mv.multiview_cca([a, b, c], 1, 0.1, constant="ignore")
    assert not mv.multiview_cca([a, b, c[None]], 1, 0.1, constant="ignore").converged.any()


@pytest.mark.exhaustive
def test_the_traced_gradient_beside_an_ignored_column_is_that_without_it():
    views = views_of(40, (3, 2, 4))
    dead = with_dead_columns(views)
    found = jax.jit(jax.grad(lambda a: mv.multiview_cca([a, *dead[1:]], 1, constant="ignore").correlations[0]))(dead[0])
    move = np.random.default_rng(0).normal(size=views[0].shape)
    slope, _ = finite_differences(lambda t: mv.multiview_cca([views[0] + t * move, *views[1:]], 1).correlations[0])
    assert_allclose((np.delete(found, 1, axis=1) * move).sum(), slope, atol=1e-6)
    assert not found[:, 1].any()


def test_a_column_that_varies_only_in_dropped_rows_is_ignored():
    a, b = views_of(40, (3, 2))
    holed = np.column_stack([a, np.arange(40) == 0])
    holed[0, 0] = np.nan
    fit = mv.multiview_cca([holed, b], missing="listwise", constant="ignore")
    assert_allclose(fit.correlations, mv.cca(a[1:], b[1:]).correlations)


def test_components_beyond_the_columns_that_vary_are_zero():
    a, b = views_of(40, (2, 3))
    fit = member(mv.multiview_cca([(a * [1, 0])[None], b], 2, 0.3, constant="ignore"), 0)
    assert_allclose(fit.correlations, [*mv.cca(a[:, :1], b, shrinkage=0.3).correlations, 0])
    assert not fit.weights[1][:, 1].any() and not fit.variances[:, 1].any()


@pytest.mark.parametrize("n", [50, 4])
def test_the_summary_names_the_columns_that_were_ignored(n):
    views = np.random.default_rng(0).normal(size=(3, n, 6))
    views[1, :, 2] = 7.0
    text = repr(mv.multiview_cca(views, 1, 0.5, constant="ignore"))
    assert "Ignored in view 1, as constant or empty: column 2." in text and text.count("Ignored") == 1


def test_transform_does_not_read_an_ignored_column():
    x, y = np.random.default_rng(0).normal(size=(2, 30, 3))
    x[:, 1] = 2.0
    fit, new = mv.multiview_cca([x, y], constant="ignore"), np.where([False, True, False], np.inf, x)
    assert_allclose(fit.transform([new, None])[0], (x - x.mean(axis=0)) @ fit.weights[0], atol=1e-12)
