"""The size of the program that XLA makes of a CCA."""

import jax
import numpy as np
import pytest

import jaxmv as mv
from tests.backend.test_programs import n_kernels


@pytest.mark.exhaustive
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU compiles a loop for each fusion.")
def test_a_compiled_fit_keeps_within_its_budget_of_kernels():
    block = jax.ShapeDtypeStruct((500, 10), np.float32)
    program = jax.jit(lambda x, y: mv.cca(x, y).x_weights).lower(block, block).compile().as_text()
    assert 0 < n_kernels(program) <= 43
