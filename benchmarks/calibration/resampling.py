"""The size of permutation tests, and how often parallel analysis finds a factor in noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import jaxmv as mv

from . import designs
from .studies import SIZE, Rate, Study, steps

N_PERMUTATIONS = 199  # With it, p ≤ 0.05 has a chance of exactly 5% under exchangeability.


@dataclass(frozen=True)
class Permutations:
    """Confounders and blocks each move every column of x and of y by about its own spread."""

    n: int = 100
    p: int = 5
    q: int = 4
    effects: Sequence[float] = ()
    shrinkage: float = 0.0
    n_confounds: int = 0
    n_blocks: int = 0

    def _p_values(self, random: np.random.Generator, rows: np.ndarray) -> np.ndarray:
        confounds = blocks = None
        if self.n_confounds:
            confounds = random.normal(size=(self.n, self.n_confounds))
            rows = rows + confounds @ random.normal(size=(self.n_confounds, rows.shape[1])) / np.sqrt(self.n_confounds)
        if self.n_blocks:
            blocks = np.arange(self.n) * self.n_blocks // self.n
            rows = rows + random.normal(size=(self.n_blocks, rows.shape[1]))[blocks]
        x, y = np.hsplit(rows, [self.p])
        fit, seed = mv.cca(x, y, 3, shrinkage=self.shrinkage, confounds=confounds), int(random.integers(2**31))
        test = mv.permutation_test(fit, x, y, confounds=confounds, blocks=blocks, n_resamples=N_PERMUTATIONS, seed=seed)
        return test.p_value

    def _rows(self, random: np.random.Generator) -> np.ndarray:
        return designs.normal(random, designs.canonical_covariance(self.effects, self.p, self.q), self.n)

    def __call__(self, random: np.random.Generator, replications: int) -> list[Rate]:
        p_values = np.array([self._p_values(random, self._rows(random)) for _ in range(replications)])
        return steps("`permutation_test`", p_values, len(self.effects))


class WidePermutations(Permutations):
    """A wide block shows only an effect that many of its columns share, so here an effect is a common factor."""

    def _rows(self, random: np.random.Generator) -> np.ndarray:
        k, width = len(self.effects), self.p + self.q
        loadings = random.normal(size=(k, width)) * np.reshape(self.effects, (k, 1))
        return random.normal(size=(self.n, k)) @ loadings + random.normal(size=(self.n, width))


def _parallel(
    prepare: Callable[[np.ndarray], Any], p: int, random: np.random.Generator, replications: int
) -> list[Rate]:
    found = [
        mv.parallel_analysis(prepare(x), seed=int(random.integers(2**31))).n_factors > 0
        for x in random.normal(size=(replications, 300, p))
    ]
    return [Rate("`parallel_analysis` finds a factor", np.array(found, float), SIZE)]


def studies() -> list[Study]:
    plain, wide = "5+4 variables, n=100", "100+80 variables, n=60, shrinkage 0.5"
    wide_design = partial(WidePermutations, 60, 100, 80, shrinkage=0.5)
    return [
        Study("permutation", f"{plain}, unrelated", Permutations()),
        Study("permutation-steps", f"{plain}, one correlation of 0.8", Permutations(effects=[0.8])),
        Study("permutation-confounds", f"{plain}, 10 confounders", Permutations(n_confounds=10)),
        Study("permutation-blocks", f"{plain}, 10 blocks with effects", Permutations(n_blocks=10)),
        Study(
            "permutation-both",
            f"{plain}, 10 confounders, 10 blocks with effects",
            Permutations(n_confounds=10, n_blocks=10),
        ),
        Study("permutation-wide", f"{wide}, unrelated", wide_design()),
        Study("permutation-wide-steps", f"{wide}, one strong common factor", wide_design([1.0])),
        Study("parallel", "10 independent normal variables, n=300", partial(_parallel, np.asarray, 10)),
        Study("parallel-likert", "10 independent Likert items, n=300", partial(_parallel, designs.likert, 10)),
        Study(
            "parallel-polychoric",
            "polychorics of 6 independent Likert items, n=300",
            partial(_parallel, lambda x: mv.polychoric(designs.likert(x)), 6),
        ),
    ]
