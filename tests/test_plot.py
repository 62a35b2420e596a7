"""Plots show the results' own numbers, under their own names, legibly."""

import io
import itertools
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.font_manager import fontManager
from numpy.testing import assert_allclose

import jaxmv as mv
from tests.support import THREE, rows, simple_model, simulate

matplotlib.use("Agg")

X = rows("holzinger")
FIT, PAIRS = mv.efa(X, 3), mv.cca(X[:, :4], X[:, 4:])
PLOTS = {
    "scree": lambda x, **options: mv.plot.scree(mv.parallel_analysis(x, n_resamples=20), **options),
    "loadings": lambda x, **options: mv.plot.loadings(mv.efa(x, 2), **options),
    "biplot": lambda x, **options: mv.plot.biplot(mv.efa(x, 2), x, **options),
    "residuals": lambda x, **options: mv.plot.residuals(mv.efa(x, 2), **options),
    "variates": lambda x, **options: mv.plot.variates(mv.cca(*halves(x)), *halves(x), **options),
    "path_diagram": lambda x, **options: mv.plot.path_diagram(mv.efa(x, 2), **options),
    "canonical_loadings": lambda x, **options: mv.plot.canonical_loadings(mv.cca(*halves(x)), **options),
}
NAMED = ["loadings", "biplot", "residuals", "canonical_loadings"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def halves(x):
    p = x.shape[1]
    return (x[x.names[: p // 2]], x[x.names[p // 2 :]]) if isinstance(x, mv.Table) else (x[:, : p // 2], x[:, p // 2 :])


def cells(ax):
    return ax.images[0].get_array().filled(np.nan)


def texts(labels):
    return [label.get_text() for label in labels]


def drawn(ax):
    """Every number that the plot shows."""
    parts = [image.get_array().filled(0) for image in ax.images] + [line.get_ydata() for line in ax.lines]
    return np.concatenate([np.ravel(part) for part in parts + [points.get_offsets() for points in ax.collections]])


def overlaps(labels):
    boxes = [label.get_window_extent().padded(-0.5) for label in labels]
    return sum(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_the_scree_plot_fills_the_retained_eigenvalues():
    result = mv.parallel_analysis(X, n_resamples=20)
    data, thresholds, retained = (line.get_ydata() for line in mv.plot.scree(result).lines)
    assert_allclose([data, thresholds], [result.eigenvalues, result.thresholds])
    assert_allclose(retained, result.eigenvalues[:3])


def test_loadings_are_drawn_standardised_whatever_the_units():
    raw = mv.efa(X * np.arange(1, 10), 3, standardize=False).align(FIT)
    assert_allclose(cells(mv.plot.loadings(raw)), FIT.loadings, atol=1e-5)


def test_sorted_loadings_keep_their_names_and_match_the_table():
    fit = mv.efa(mv.datasets.holzinger().to_frame("pandas"), 3)
    ax, table = mv.plot.loadings(fit, sort=True, threshold=0.3), fit.table(sort=True, threshold=0.3)
    assert texts(ax.get_yticklabels()) == list(table.index)
    assert_allclose(cells(ax), table.iloc[:, :3], atol=1e-6)


def test_a_confirmatory_heat_map_names_its_factors_and_leaves_fixed_zeros_blank():
    ax = mv.plot.loadings(mv.cfa(X, THREE))
    assert texts(ax.get_xticklabels()) == list(THREE)
    assert np.isfinite(cells(ax)).sum() == len(ax.texts) == 9


def test_a_biplot_draws_the_chosen_factors_with_scores_on_their_own_scale():
    ax = mv.plot.biplot(FIT, X, factors=(2, 0))
    ax.figure.canvas.draw()
    cloud, arrows = ax.collections
    assert_allclose(np.stack([arrows.U, arrows.V], axis=1), FIT.loadings[:, [2, 0]], atol=1e-6)
    stretch = ax.child_axes[0].get_xlim()[1] / ax.get_xlim()[1]
    assert_allclose(cloud.get_offsets() * stretch, FIT.scores(X)[:, [2, 0]])


def test_each_residual_is_drawn_once_at_its_pair_of_names():
    ax = mv.plot.residuals(FIT)
    below = np.isfinite(cells(ax))
    i, j = (np.array(texts(labels), dtype=int) for labels in (ax.get_yticklabels(), ax.get_xticklabels()))
    assert below.sum() == 36
    assert_allclose(cells(ax)[below], FIT.residuals[np.ix_(i, j)][below], atol=1e-6)


def test_variates_are_titled_with_the_correlation_of_the_rows_shown():
    x, y = X[:40, :4].copy(), X[:40, 4:]
    x[0] = np.nan
    expected = np.stack(PAIRS.transform(x[1:], y[1:]))[..., 1]
    ax = mv.plot.variates(PAIRS, x, y, pair=1)
    assert_allclose(ax.collections[0].get_offsets(), expected.T)
    assert ax.get_title() == f"CC2: r = {np.corrcoef(expected)[0, 1]:.2f}"


def test_canonical_loadings_stack_x_above_y():
    ax = mv.plot.canonical_loadings(PAIRS, n_shown=2)
    assert_allclose(cells(ax), np.vstack([PAIRS.x_loadings, PAIRS.y_loadings])[:, :2])
    assert ax.lines[0].get_ydata()[0] == 3.5


@pytest.mark.parametrize("name", PLOTS)
def test_a_plot_uses_the_axes_given_and_changes_no_settings(name):
    ax, settings = plt.subplots()[1], dict(matplotlib.rcParams)
    assert PLOTS[name](X, ax=ax) is ax
    assert ax.has_data()
    assert len(plt.get_fignums()) == 1
    assert dict(matplotlib.rcParams) == settings


def test_jax_results_draw_the_same_numbers():
    fit, pairs = jax.tree.map(jnp.asarray, (FIT, PAIRS))
    assert_allclose(drawn(mv.plot.biplot(fit, X)), drawn(mv.plot.biplot(FIT, X)), atol=1e-4)
    assert_allclose(drawn(mv.plot.residuals(fit)), drawn(mv.plot.residuals(FIT)), atol=1e-4)
    blocks = halves(X)
    assert_allclose(drawn(mv.plot.variates(pairs, *blocks)), drawn(mv.plot.variates(PAIRS, *blocks)), atol=1e-4)


@pytest.mark.torch
@pytest.mark.parametrize("name", PLOTS)
def test_tensors_that_require_gradients_draw_the_same_numbers(name):
    tensor = pytest.importorskip("torch").tensor(X, requires_grad=True)
    assert_allclose(drawn(PLOTS[name](tensor)), drawn(PLOTS[name](X)), atol=1e-5)


@pytest.mark.parametrize("name", [*NAMED, "path_diagram"])
def test_a_character_that_the_font_lacks_comes_from_another(name):
    names = ("の", "b", "c", "d", "e", "f")  # Of matplotlib's own fonts, STIX has this kana, and DejaVu does not.
    PLOTS[name](mv.Table(X[:, :6], names)).figure.savefig(io.BytesIO())  # A missing glyph would warn.


@pytest.mark.parametrize("direction", [1, -1])
def test_the_order_of_the_installed_fonts_does_not_matter(direction, monkeypatch):
    monkeypatch.setattr(fontManager, "ttflist", sorted(fontManager.ttflist, key=lambda font: font.fname)[::direction])
    PLOTS["loadings"](mv.Table(X[:, :6], tuple("のbcdef"))).figure.savefig(io.BytesIO())


def test_every_one_of_135_variables_is_named_and_its_loading_written():
    ax = mv.plot.loadings(simple_model(135, 27))
    ax.figure.canvas.draw()
    assert (len(ax.get_yticklabels()), overlaps(ax.get_yticklabels())) == (135, 0)
    assert len(ax.texts) >= 135


def test_an_l1_path_follows_each_factor_through_changes_of_order_and_sign():
    path = mv.efa(X, 3, l1=[0.1, 0.01, 0.05])
    shuffled = path.align(np.stack([FIT.loadings, -FIT.loadings[:, ::-1], FIT.loadings[:, [1, 2, 0]]]))
    ax = mv.plot.l1_path(shuffled)
    lines, expected = np.array(ax.collections[0].get_segments()), path.align(shuffled.loadings[1]).loadings[[1, 2, 0]]
    expected = expected / np.sqrt((expected**2).sum(axis=2) + path.uniquenesses[[1, 2, 0]])[..., None]
    assert_allclose(lines[0, :, 0], [0.01, 0.05, 0.1])
    assert_allclose(lines[..., 1].T, expected.reshape(3, 27), atol=1e-12)
    assert ax.lines[-1].get_xdata()[0] == path.l1[path.goodness_of_fit().bic.argmin()]


def test_the_l1_path_of_a_cca_shows_one_pairs_standardised_weights_and_counts_them():
    path = mv.cca(*halves(X * np.arange(1, 10)), 2, l1=[0.0, 0.05, 0.1])
    ax = mv.plot.l1_path(path, pair=1)
    weights = np.hstack([path.x_standardized_weights[..., 1], path.y_standardized_weights[..., 1]])
    assert_allclose(np.abs(np.array(ax.collections[0].get_segments())[..., 1].T), np.abs(weights))
    assert texts(ax.child_axes[0].get_xticklabels()) == list(map(str, (weights != 0).sum(axis=1)))


@pytest.mark.parametrize("name", [*NAMED, "path_diagram"])
def test_names_are_never_read_as_mathematics(name):
    names = ("_hidden", r"$\bad{$", "$a^^b$", "d", "e", "f")
    ax = PLOTS[name](mv.Table(X[:, :6], names))
    ax.figure.savefig(io.BytesIO())  # Parsing these as formulas would raise.
    assert set(names[:3]) <= set(texts([*ax.texts, *ax.get_xticklabels(), *ax.get_yticklabels()]))


@pytest.mark.parametrize("p", [5, 100])
@pytest.mark.parametrize("name", NAMED)
def test_labels_do_not_overlap(name, p):
    ax = PLOTS[name](mv.Table(simulate(2000, p, 2), tuple(f"item_{j}" for j in range(p))))
    ax.figure.canvas.draw()
    assert [overlaps(labels) for labels in (ax.texts, ax.get_xticklabels(), ax.get_yticklabels())] == [0, 0, 0]
    assert len(ax.texts) >= 5 if name == "biplot" else len(ax.get_yticklabels()) >= p - 1


@pytest.mark.parametrize("plot", [mv.plot.loadings, mv.plot.biplot])
def test_twenty_thousand_variables_get_only_a_few_labels(plot):
    ax = plot(simple_model(20_000, 3))
    ax.figure.canvas.draw()
    assert 5 < len(ax.texts) + len(ax.get_yticklabels()) < 200


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mv.plot.scree(FIT), TypeError, "`parallel_analysis`, not FactorFit"),
        (lambda: mv.plot.loadings(PAIRS), TypeError, "`efa` or `cfa`.*not CanonicalFit"),
        (lambda: mv.plot.residuals(FIT.model), TypeError, "not FactorModel"),
        (lambda: mv.plot.loadings(mv.efa(np.stack([X, X]), 3)), ValueError, "member of a batch"),
        (lambda: jax.jit(mv.plot.canonical_loadings)(PAIRS), ValueError, "outside jit"),
        (lambda: mv.plot.loadings(FIT, ax=[None]), TypeError, "one matplotlib Axes"),
        (lambda: mv.plot.l1_path(FIT), ValueError, "several different strengths"),
        (lambda: mv.plot.l1_path(mv.efa(np.stack([X, X]), 3)), ValueError, "several different strengths"),
        (lambda: mv.plot.l1_path(FIT.model), TypeError, "`efa` or `cca`"),
        (lambda: mv.plot.path_diagram(PAIRS), TypeError, "`efa` or `cfa`"),
        (lambda: mv.plot.path_diagram(FIT, group="a"), ValueError, "has none"),
        (lambda: mv.plot.path_diagram(FIT, layout="tree"), ValueError, "`layout` must be one of"),
        (lambda: mv.plot.path_diagram(mv.efa(simulate(50, 401, 1), 1)), ValueError, "room for 400"),
        (lambda: mv.plot.biplot(mv.efa(X, 1)), ValueError, "needs two factors"),
        (lambda: mv.plot.biplot(FIT, factors=(1, 1)), ValueError, "two different"),
        (lambda: mv.plot.biplot(FIT, factors=(1, 3)), ValueError, "below 3"),
        (lambda: mv.plot.biplot(FIT, np.stack([X, X])), ValueError, "one table of rows"),
        (lambda: mv.plot.variates(PAIRS, *halves(X), pair=4), ValueError, "below 4"),
        (lambda: mv.plot.variates(PAIRS, X[:, :4], None), TypeError, "both"),
        (lambda: mv.plot.variates(PAIRS, *halves(X[:1])), ValueError, "two rows"),
    ],
)
def test_a_wrong_request_is_explained_and_leaves_no_figure(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert plt.get_fignums() == []


def test_a_missing_matplotlib_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    monkeypatch.delitem(sys.modules, mv.plot.__name__)
    with pytest.raises(ImportError, match=r"jaxmv\[plot\]"):
        import jaxmv.plot  # noqa: F401


def test_the_readmes_picture_is_drawn_small(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["picture.py", str(tmp_path / "picture.png")])
    runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / "picture.py"))
    assert 10_000 < (tmp_path / "picture.png").stat().st_size < 100_000
