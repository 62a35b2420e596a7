"""Generated problems that combine jaxmv's features: a true model, its rows, and the arguments of a fit."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

import jaxmv as mv

ROTATIONS = ["varimax", "varimax", None, "oblimin", "geomin", "promax"]
EQUALITIES = [(), ("loadings",), ("loadings", "intercepts"), ("loadings", "intercepts", "residuals"), ("residuals",)]
ORDINAL_EQUALITIES = [(), ("thresholds",), ("thresholds", "loadings"), ("thresholds", "loadings", "intercepts")]
AWKWARD = {  # With the share of problems that are so.
    "Heywood": 0.13,
    "weak": 0.08,
    "near duplicates": 0.1,
    "a total": 0.04,
    "few rows": 0.1,
    "tiny group": 0.2,
    "rare category": 0.2,
    "wild scales": 0.15,
    "heavy tails": 0.13,
}
OF_ROWS = ("weights", "counts", "clusters", "groups", "confounds")


@dataclass(frozen=True)
class Truth:
    """The generating parameters, in the data's units. Groups differ in their factors alone."""

    loadings: np.ndarray
    residuals: np.ndarray
    intercepts: np.ndarray
    factor_covariances: np.ndarray  # (groups, m, m).
    factor_means: np.ndarray  # (groups, m).


@dataclass(frozen=True)
class Problem:
    analysis: str
    x: np.ndarray
    size: int  # The number of factors, or of the columns in the first block.
    options: dict
    truth: Truth
    awkward: frozenset

    @property
    def pattern(self):
        return np.arange(self.x.shape[1])[:, None] % self.size == np.arange(self.size)

    @property
    def data(self):
        return np.hsplit(self.x, [self.size]) if self.analysis == "cca" else [self.x]

    @property
    def of_rows(self):
        return {name: value for name, value in self.options.items() if name in OF_ROWS}

    @property
    def features(self):
        return {
            name for name in self.options if name not in ("missing", "method", "rotation", "scaling", "standardize")
        } | ({"empty cells"} if np.isnan(self.x).any() else set())

    def fit(self):
        if self.analysis == "cca":
            return mv.cca(*self.data, **self.options)
        if self.analysis == "cfa":
            return mv.cfa(self.x, self.pattern, **self.options)
        return mv.efa(self.x, self.size, **self.options)

    def with_rows(self, rows):
        taken = {name: value[rows] for name, value in self.of_rows.items()}
        return replace(self, x=self.x[rows], options=self.options | taken)

    def without(self, *names):
        return replace(self, options={name: value for name, value in self.options.items() if name not in names})

    def __str__(self):
        shown = [name if name in OF_ROWS else f"{name}={value}" for name, value in self.options.items()]
        holes = f"{np.isnan(self.x).mean():.0%} empty"
        return f"{self.analysis}({self.x.shape}, {self.size}, {', '.join(shown)}), {holes}, {sorted(self.awkward)}"


def _true_model(random, p, m, n_groups, awkward):
    sizes = random.uniform(*((0.1, 0.4) if "weak" in awkward else (0.55, 0.85)), p)
    if "Heywood" in awkward:
        sizes[random.integers(p)] = 1 - 10 ** random.uniform(-5, -1.5)
    loadings = (sizes * random.choice([1, 1, 1, -1], p))[:, None] * (np.arange(p)[:, None] % m == np.arange(m))
    between = random.choice([0, 0.3, 0.6])
    spreads, means = random.uniform(0.8, 1.25, (n_groups, 1, 1)), random.normal(0, 0.3, (n_groups, m))
    spreads[0], means[0] = 1, 0
    return Truth(loadings, 1 - sizes**2, np.zeros(p), spreads * (between + (1 - between) * np.eye(m)), means)


def _rows(random, truth, groups, awkward):
    n, (p, m) = len(groups), truth.loadings.shape
    roots = np.linalg.cholesky(truth.factor_covariances)[groups]
    factors = truth.factor_means[groups] + (roots @ random.normal(size=(n, m, 1)))[..., 0]
    x = factors @ truth.loadings.T + np.sqrt(truth.residuals) * random.normal(size=(n, p))
    if "heavy tails" in awkward:
        x /= np.sqrt(random.chisquare(4, (n, 1)) / 4)
    if "near duplicates" in awkward:
        first, second = random.choice(p, 2, replace=False)
        x[:, second] = x[:, first] + 10 ** random.uniform(-3.5, -1) * random.normal(size=n)
    if "a total" in awkward:
        x[:, -1] = x[:, 0] + x[:, 1]
    return x


def _codes(random, column, is_rare):
    """Two to five categories, of which the last may hold a row or two."""
    shares = random.dirichlet(np.full(random.integers(2, 6), 8.0))
    cuts = ndtri(np.cumsum(shares)[:-1])
    if is_rare:
        cuts[-1] = np.sort(column)[-random.integers(2, 6)]
    return np.digitize(column, np.sort(cuts), right=True)


def _with_empty_cells(random, x):
    """Completely at random, at random given the first column, or as a split ballot or a column that is seldom asked."""
    (n, p), way = x.shape, random.choice(["scattered", "dependent", "ballot", "seldom"], p=[0.55, 0.25, 0.1, 0.1])
    empty = random.random((n, p)) < random.choice([0.01, 0.05, 0.15])
    if way == "dependent":
        empty = (x[:, :1] > np.median(x[:, 0])) & (random.random((n, p)) < 0.2) & (np.arange(p) > 0)
    if way == "ballot":
        empty[::2, 0] = empty[1::2, -1] = True
    if way == "seldom":
        empty[random.integers(2, max(n // 2, 3)) :, random.integers(p)] = True
    empty[0] |= random.random() < 0.1
    return np.where(empty, np.nan, x)


def _of_rows(random, groups):
    """Weights may be on another scale in each group, and clusters may cross the groups or lie within them."""
    options, n = {}, len(groups)
    if random.random() < 0.35:
        weights = np.exp(random.choice([0.2, 0.6, 1.0]) * random.normal(size=n)) * 10 ** random.uniform(-6, 6)
        weights *= random.choice([1, 100]) ** groups
        options["weights"] = weights * (random.random(n) > random.choice([0, 0.1]))
    if random.random() < 0.2:
        options["counts"] = random.integers(0, 4, n)
    if random.random() < 0.3:
        options["clusters"] = random.integers(0, random.choice([5, 12, 1 + n // 4, n]), n)
        options["clusters"] += n * groups * random.integers(2)
    return options


def _options(random, analysis, is_ordinal, has_groups):
    def chance(share):
        return random.random() < share

    def pick(choices):
        return choices[random.integers(len(choices))]

    options = {}
    if is_ordinal.any():
        options |= {"ordinal": np.flatnonzero(is_ordinal).tolist(), "method": pick(["dwls", "uls"])}
    if has_groups:
        options["equal"] = pick(ORDINAL_EQUALITIES if is_ordinal.any() else EQUALITIES)
    if analysis == "cfa" and chance(0.3):
        options["scaling"] = "marker"
    if analysis == "efa" and not is_ordinal.any() and chance(0.15):
        options["method"] = "minres"
    elif analysis != "cfa" and chance(0.15):
        options["l1"] = pick([0.01, 0.05, 0.2])
        options |= {"method": "ml"} if is_ordinal.any() else {}
    if analysis != "cca" and options.get("method", "ml") == "ml" and "l1" not in options and chance(0.15):
        options["standardize"] = False
    if analysis == "efa" and "l1" not in options:
        options["rotation"] = pick(ROTATIONS)
    if analysis == "cca" and chance(0.25):
        options["shrinkage"] = pick([0.01, 0.5])
    return options


def generate(seed):
    random = np.random.default_rng(seed)
    analysis = ("efa", "cfa", "cca")[seed % 3]
    awkward = {way for way, share in AWKWARD.items() if random.random() < share}
    m = int(random.integers(1, 4))
    p = 3 * m + int(random.integers(1, 4))
    n_groups = int(random.choice([1, 2, 3], p=[0.45, 0.45, 0.1])) if analysis == "cfa" else 1
    sizes = random.integers(*((p, 4 * p) if "few rows" in awkward else (80, 250)), n_groups)
    if "tiny group" in awkward and n_groups > 1:
        sizes[random.integers(n_groups)] = random.integers(p - 1, 3 * p)
    groups = random.permutation(np.repeat(np.arange(n_groups), sizes))
    truth = _true_model(random, p, m, n_groups, awkward)
    x = _rows(random, truth, groups, awkward)

    is_ordinal = np.arange(p) < (random.choice([0, p, p // 2], p=[0.65, 0.25, 0.1]) if analysis != "cca" else 0)
    is_coded = is_ordinal | (random.random() < 0.1)
    for j in np.flatnonzero(is_coded):
        x[:, j] = _codes(random, x[:, j], "rare category" in awkward and j % 3 == 0)
    units = 10 ** (random.uniform(-1, 1, p) * (8 if "wild scales" in awkward else 0.5))
    units, origins = np.where(is_ordinal, 1, units), np.where(is_ordinal, 0, random.choice([0, 5, 1000]))
    x = (x + origins) * units
    truth = replace(
        truth,
        loadings=truth.loadings * units[:, None],
        residuals=truth.residuals * units**2,
        intercepts=origins * units,
    )

    options = _of_rows(random, groups) | _options(random, analysis, is_ordinal, n_groups > 1)
    if n_groups > 1:
        options["groups"] = groups
    if analysis == "cca" and random.random() < 0.25:
        options["confounds"] = random.normal(size=(len(x), 2)) + x[:, :1] / units[0]
    if random.random() < 0.45:
        x = _with_empty_cells(random, x)
        options["missing"] = str(random.choice(["auto", "listwise", "pairwise"], p=[0.7, 0.15, 0.15]))
    size = int(random.integers(2, p - 1)) if analysis == "cca" else m
    if analysis == "efa" and random.random() < 0.25:
        size = max(1, m + int(random.choice([-1, 1])) * (m < 3 or p > 10) * (p > 4))
    if random.random() < (0.03 if analysis == "cfa" or is_ordinal.any() else 0.25):
        column = random.integers(p)
        x[:, column] = np.where(np.isnan(x[:, column]), np.nan, random.choice([0, 0.1, 1e9, np.nan]))
        options |= {"constant": "ignore"} if analysis != "cfa" and random.random() < 0.9 else {}

    if random.random() < 0.3:  # What a row without weight holds is of no account.
        is_unused = options.get("weights", 1) * options.get("counts", np.ones(len(x))) == 0
        x[np.flatnonzero(is_unused)[:1]] = 9_999_999 * units

    applies = {"tiny group": n_groups > 1, "rare category": is_coded.any()}
    return Problem(analysis, x, size, options, truth, frozenset(way for way in awkward if applies.get(way, True)))
