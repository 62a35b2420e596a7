"""One result of each kind. ``python -m tests.files.results`` writes those that the current format has no file of."""

import datetime
from decimal import Decimal
from functools import cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxmv as mv
from jaxmv._files.files import VERSION
from tests.support import THREE, quietly, rows, simulate, table, with_holes

HS = table("holzinger")
X, Y = HS["x1", "x2", "x3"], HS["x4", "x5", "x6"]
HOLES = mv.Table(with_holes(HS.values[:, :6], 0.1), HS.names[:6])
SCHOOL = np.where(rows("holzinger_groups")[:, 10] == 1, "Grant-White", "Pasteur")
CLUSTERS = np.arange(301) // 7
WIDE = simulate(20, 1001, 1)
MANY = simulate(40, 101, 1)
LEVELS = ["never", "sometimes", "often"]
ITEMS = pd.DataFrame(
    {name: pd.qcut(column, 3, LEVELS) for name, column in zip(HS.names[:6], HS.values.T, strict=False)}
)
LABELS = (
    *pd.interval_range(0.0, 1.0, 2),
    pd.Interval(pd.Timestamp("2020"), pd.Timestamp("2021"), "left"),
    pd.Period("2020Q2"),
    pd.Period("2020-03-04", "W"),
    pd.Timestamp("2020-01-01 00:00:00.000000001"),
    pd.Timedelta(1, "ns"),
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
    datetime.date(2020, 1, 2),
    datetime.time(8, 30),
    datetime.timedelta(-1, 5),
    Decimal("1.50"),
    b"\xff",
    ("é", 1),
    float("inf"),
    True,
    "男",
)
TWO = "a =~ x1 + x2 + x3; b =~ x4 + x5 + x6"


def build(params):
    return mv.FactorModel(params["size"] * jnp.ones((len(params["noise"]), 1)), params["noise"])


def penalty(model):
    return 0.1 * jnp.sum(model.loadings**2)


def rotation(loadings):
    return -jnp.sum(loadings**4)


FUNCTIONS = {
    "structure": {"build": build},
    "structure_low_rank": {"build": build},
    "penalty": {"penalty": penalty},
    "own_rotation": {"rotation": rotation},
}
START = {"size": 1.0, "noise": np.ones(3)}

FITS = {  # With the rows that each was made from.
    "efa": (lambda: mv.efa(HS, 3), HS),
    "efa_aligned": (lambda: mv.efa(HS, 3, method="minres", rotation="promax").align(np.eye(9, 3)), HS),
    "efa_target": (lambda: mv.efa(HS, 3, rotation=mv.criteria.Target(np.where(np.eye(3).repeat(3, 0), np.nan, 0))), HS),
    "efa_oblimin": (lambda: mv.efa(HS, 2, rotation=mv.criteria.Oblimin(-0.5)), HS),
    "efa_crawford_ferguson": (lambda: mv.efa(HS, 2, rotation=mv.criteria.CrawfordFerguson(0.2)), HS),
    "efa_incomplete": (lambda: mv.efa(HOLES, 2, rotation="geomin"), HOLES),
    "efa_wide": (lambda: mv.efa(WIDE, 1), WIDE),
    "efa_sparse": (lambda: mv.efa(HS, 3, l1=0.05), HS),
    "efa_constant": (
        lambda: mv.efa(np.c_[HS.values, np.ones(301)], 3, constant="ignore"),
        np.c_[HS.values, np.ones(301)],
    ),
    "efa_ordinal": (lambda: mv.efa(ITEMS, 2, ordinal=True), ITEMS),
    "efa_of_polychorics": (lambda: mv.efa(mv.polychoric(ITEMS), 2), ITEMS),
    "cfa": (lambda: mv.cfa(HS, THREE | {"g": list(THREE)}, residual_covariances=[(6, 7)]), HS),
    "cfa_incomplete": (lambda: mv.cfa(HOLES, TWO, scaling="marker"), HOLES),
    "cfa_of_some_moments": (lambda: mv.cfa(mv.moments(HS), TWO), HS),
    "cfa_ordinal": (lambda: mv.cfa(ITEMS, TWO, ordinal=True), ITEMS),
    "penalty": (lambda: mv.efa(X, 1, penalty=penalty), X),
    "own_rotation": (lambda: mv.efa(HS, 2, rotation=rotation), HS),
    "structure": (lambda: mv.fit_structure(build, START, Y), Y),
    "structure_low_rank": (lambda: mv.fit_structure(build, START | {"noise": np.ones(101)}, MANY), MANY),
}
MAKERS = {name: make for name, (make, _) in FITS.items()} | {
    "model": lambda: mv.FactorModel(np.full((3, 1), 0.7), np.full(3, 0.51), names=["a", "b", "c"]),
    "moments": lambda: mv.moments(HS, weights=np.linspace(1, 2, 301)),
    "moments_of_labels": lambda: mv.moments(
        pd.DataFrame({"label": pd.Categorical.from_codes(range(len(LABELS)), pd.Index(LABELS, object), ordered=True)})
    ),
    "moments_by_em": lambda: mv.moments(HOLES),
    "polychoric": lambda: mv.polychoric(ITEMS),
    "efa_batch": lambda: mv.efa(np.stack([X.values, Y.values]).astype("float32"), 1),
    "cfa_clustered": lambda: mv.cfa(HS, TWO, clusters=CLUSTERS),
    "groups": lambda: mv.cfa(HS, TWO, groups=SCHOOL, equal=["loadings"]),
    "invariance": lambda: mv.invariance(HS, TWO, SCHOOL),
    "cca": lambda: mv.cca(X, Y, confounds=HS["x7"], clusters=CLUSTERS),
    "cca_incomplete": lambda: mv.cca(HOLES["x1", "x2"], HOLES["x4", "x5"]),
    "cca_wide": lambda: mv.cca(WIDE[:, :30], WIDE[:, 30:60], 1, shrinkage=0.5),
    "cca_sparse": lambda: mv.cca(X, Y, 1, l1=0.1, constant="ignore"),
    "cca_cv": lambda: mv.cca_cv(X, Y),
    "cca_tests": lambda: mv.cca(X, Y).tests(),
    "cca_errors": lambda: mv.standard_errors(mv.cca(X, Y)),
    "permutation_test": lambda: mv.permutation_test(mv.cca(X, Y), X, Y),
    "multiview": lambda: mv.multiview_cca([X, Y, HS["x7", "x8"]], 2),
    "rotation": lambda: mv.rotate(made("efa").loadings, "oblimin"),
    "alignment": lambda: mv.align(made("efa").loadings, np.eye(9, 3)),
    "goodness_of_fit": lambda: made("efa").goodness_of_fit(),
    "modification_indices": lambda: made("groups").modification_indices(),
    "likelihood_ratio_test": lambda: mv.likelihood_ratio_test(mv.cfa(HS, THREE), made("efa")),
    "standard_errors": lambda: mv.standard_errors(made("cfa")),
    "structure_errors": lambda: mv.standard_errors(made("structure")),
    "interval": lambda: made("standard_errors").interval(),
    "bootstrap": lambda: mv.bootstrap(made("efa"), HS, n_resamples=3),
    "reliability": lambda: mv.reliability(mv.efa(HS, 3, rotation="oblimin")),
    "schmid_leiman": lambda: mv.efa(HS, 3, rotation="oblimin").schmid_leiman(),
    "cfa_with_a_reference": lambda: mv.cfa(ITEMS, 'a =~ x1 + x2 + equal("a=~x2")*x3', ordinal=True),
    "group_of_ordinal_items": lambda: mv.cfa(ITEMS, TWO, ordinal=True, groups=SCHOOL).group("Pasteur"),
    "adequacy": lambda: mv.adequacy(HS),
    "parallel_analysis": lambda: mv.parallel_analysis(HS, n_resamples=20),
    "suggest_n_factors": lambda: mv.suggest_n_factors(HS["x1", "x2", "x3", "x4", "x5", "x6"]),
}


@cache
def made(name):
    with quietly():
        return MAKERS[name]()


if __name__ == "__main__":
    for name in MAKERS:
        if not (path := Path(__file__).parent / f"format_{VERSION}" / f"{name}.npz").exists():
            path.parent.mkdir(exist_ok=True)
            mv.save(made(name), path)
