"""The awkward inputs. A quick run leaves out the interfaces that compile, and the large cases."""

from dataclasses import replace
from functools import partial

import numpy as np

import jaxmv as mv

from .. import data, objectives, peers, problems
from ..harness.jobs import Job
from ..ours import JAX32, NUMPY, PANDAS, POLARS, TORCH, Interface, jitted, orthogonal_model, ours
from . import estimators, functions

_JAX_EAGER = replace(JAX32, name="JAX eager")
_JAX_JITTED = replace(jitted(JAX32), name="JAX jitted")

Interfaces = tuple[Interface, ...]


def _likelihood_cases(interfaces: Interfaces, quick: bool) -> list[Job]:
    def case(name: str, title: str, rows: problems.Rows, m: int, *, in_r: bool = True, float32: bool = False) -> Job:
        others = [
            estimators.factor_analysis(m, float32=float32),
            *([peers.factanal(m)] if in_r else []),  # It decomposes the whole p×p matrix at each step.
            peers.sklearn_factors(m),
            peers.sklearn_factors(m, tol=1e-4, max_iter=200),  # Its default stops short of the optimum.
            peers.gram_products(),
        ]
        return problems.ml(name, f"ML + varimax, m={m}: {title}", rows, m, others, interfaces, float32=float32)

    rows = data.factor_rows
    small = [
        case("holzinger", "Holzinger's tests, 301×9", partial(data.real, "holzinger"), 3),
        case("weak", "main loadings of 0.2 to 0.4, 500×40", partial(rows, 500, 40, 5, strength=(0.2, 0.4), cross=0), 5),
        case("too-many", "3 true factors, 1,000×60", partial(rows, 1000, 60, 3), 10),
        case("heywood", "three uniquenesses of zero, 200×15", partial(data.heywood_rows, 200, 15, 3), 3),
    ]
    large = [
        case("many-factors", "1,000×300", partial(rows, 1000, 300, 50), 50, in_r=False),
        case("wide-too-many", "3 true factors, 200×3,000", partial(rows, 200, 3000, 3), 8, in_r=False),
        case(
            "float32-fortran",
            "float32 in Fortran order, 10,000×120",
            lambda: data.in_fortran_order(rows(10_000, 120, 8, dtype=np.float32)),
            8,
            float32=True,
        ),
    ]
    return small if quick else small + large


def _questionnaire_cases(interfaces: Interfaces) -> list[Job]:
    minres = [
        *ours(lambda x: mv.efa(x, 5, method="minres", rotation="oblimin"), orthogonal_model, interfaces),
        peers.in_r("R psych", "psych_fa", m=5, method="minres", rotation="oblimin"),
    ]
    title, bfi = "minres + oblimin, m=5: bfi's complete rows", partial(data.real, "bfi_complete")
    return [
        Job("bfi-minres", title, bfi, minres, objectives.squared_residuals),
        problems.full_information("bfi-fiml", "full-information ML, m=5: bfi", partial(data.real, "bfi"), interfaces),
        problems.polychoric(
            "lsat",
            "tetrachorics of LSAT, 1,000×5",
            partial(data.real, "lsat6"),
            [peers.in_r("R lavaan", "lavaan_polychoric"), peers.in_r("R psych", "psych_polychoric")],
            [interface for interface in interfaces if interface is not _JAX_JITTED],  # It runs on the host.
        ),
        problems.cfa(
            "bfi-cfa", "CFA with fit indices: bfi's complete rows", bfi, data.cluster_pattern(25, 5), interfaces
        ),
    ]


def _canonical_cases(interfaces: Interfaces) -> list[Job]:
    def case(name: str, title: str, rows: problems.Rows, *, float32: bool = False) -> Job:
        others = [estimators.cca(float32=float32), *peers.cca_peers(), peers.gram_products()]
        return problems.cca(name, f"CCA: {title}", rows, others, interfaces, float32=float32)

    return [
        case("exam-marks", "closed- and open-book exams, 88×(2+3)", lambda: np.hsplit(*data.real("scor"), [2])),
        case(
            "cca-float32-fortran",
            "float32 in Fortran order, 5,000×(300+10)",
            lambda: data.in_fortran_order(data.two_blocks(5000, 300, 10, dtype=np.float32)),
            float32=True,
        ),
    ]


def catalogue(quick: bool) -> dict[str, list[Job]]:
    interfaces = (NUMPY, *(() if quick else (_JAX_EAGER, _JAX_JITTED)), TORCH, PANDAS, POLARS)
    return {
        "likelihood": _likelihood_cases(interfaces, quick),
        "questionnaires": _questionnaire_cases(interfaces),
        "canonical": _canonical_cases(interfaces),
        "rotation": [problems.rotation("oblimin-50", "oblimin", 300, 50, 4, interfaces)],
        "functions": functions.jobs(interfaces, quick),
    }
