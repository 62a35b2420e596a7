"""One case for each public function that no other benchmark times, on bfi unless it says otherwise."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxmv as mv

from .. import data, peers
from ..harness.jobs import Contender, Data, Job
from ..ours import Interface, ours

_PATTERN = data.cluster_pattern(25, 5)
_GROUPS = np.arange(2436) % 4


class _Case(NamedTuple):
    """``given`` turns the rows into what ``call`` takes, such as a fit, before the clock starts."""

    name: str
    title: str
    call: Callable[..., Any]
    peers: Sequence[Contender] = ()
    given: Callable[[Any], Any] | None = None
    rows: Callable[[], Data] = partial(data.real, "bfi_complete")
    jittable: bool = True


def _two_loadings() -> Data:
    return *data.unrotated(100, 10), data.simple_loadings(100, 10)


def _fit_and_rows(x: Any) -> tuple:
    return mv.efa(x, 5), x


def _cases(quick: bool) -> list[_Case]:
    in_r, model, cfa = peers.in_r, peers.lavaan_syntax(_PATTERN), partial(mv.cfa, pattern=_PATTERN)
    most = 2 if quick else 8
    return [
        _Case("adequacy", "KMO and Bartlett's test", mv.adequacy, [in_r("R psych", "psych_adequacy")]),
        _Case(
            "suggest",
            f"`suggest_n_factors` up to {most}; psych has no cross-validation",
            partial(mv.suggest_n_factors, max_factors=most),
            [in_r("R psych", "psych_retention", most=most)],
            jittable=False,
        ),
        _Case(
            "pairwise",
            "pairwise `moments`, all of bfi's rows",
            partial(mv.moments, missing="pairwise"),
            [in_r("R cor", "pairwise")],
            rows=partial(data.real, "bfi"),
        ),
        _Case("manova", "`manova` of four groups", lambda x: mv.manova(x, _GROUPS), [in_r("R manova", "manova", k=4)]),
        _Case("cca-moments", "`cca_from_moments`, 10+15", lambda s: mv.cca_from_moments(s, 10), given=mv.moments),
        _Case("discrepancy", "`discrepancy` of a fit, m=5", lambda both: mv.discrepancy(*both), given=_fit_and_rows),
        _Case(
            "scores", "`scores`, m=5", lambda both: both[0].scores(both[1]), [peers.sklearn_transform(5)], _fit_and_rows
        ),
        _Case("reliability", "`reliability` of a CFA", mv.reliability, [in_r("R psych", "psych_alpha")], cfa),
        _Case(
            "modification",
            "modification indices of a CFA",
            mv.FactorFit.modification_indices,
            [in_r("R lavaan", "lavaan_modification", model=model)],
            cfa,
        ),
        _Case(
            "likelihood-ratio",
            "`likelihood_ratio_test` of orthogonal against correlated factors",
            lambda fits: mv.likelihood_ratio_test(*fits),
            [in_r("R lavaan", "lavaan_comparison", model=model)],
            lambda x: (cfa(x, oblique=False), cfa(x)),
        ),
        _Case(
            "align",
            "Procrustes `align`, 100×10",
            partial(mv.align, how="orthogonal"),
            [peers.scipy_procrustes()],
            rows=_two_loadings,
        ),
        _Case(
            "congruence",
            "`congruence`, 100×10",
            mv.congruence,
            [in_r("R psych", "psych_congruence")],
            rows=_two_loadings,
        ),
    ]


def _with_set_up(interface: Interface, given: Callable[[Any], Any] | None) -> Interface:
    def convert(x: np.ndarray) -> Any:
        if interface.library == "jax":  # Made by NumPy, which saves compiling what is not timed.
            return jax.tree.map(interface.convert, given(x))
        return given(interface.convert(x))

    return interface if given is None else replace(interface, convert=convert)


def jobs(interfaces: Sequence[Interface], quick: bool) -> list[Job]:
    """A quick run takes the first interface alone, and starts no R."""
    interfaces = interfaces[:1] if quick else interfaces

    def job(case: _Case) -> Job:
        usable = [_with_set_up(i, case.given) for i in interfaces if case.jittable or i.transform is not jax.jit]
        others = [peer for peer in case.peers if not (quick and peer.name.startswith("R "))]
        return Job(case.name, case.title, case.rows, [*ours(case.call, interfaces=usable), *others])

    return [job(case) for case in _cases(quick)]
