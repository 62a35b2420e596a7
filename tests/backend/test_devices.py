"""The code that an accelerator runs: on one where there is one, and otherwise on the CPU in its place."""

import re

import array_api_strict
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment

import jaxmv as mv
from benchmarks import data
from benchmarks.device import answers
from benchmarks.device.counting import jax_waits, torch_work
from jaxmv._arrays.jax_linalg import svd_by_eigh
from jaxmv._arrays.kernels import full_precision
from jaxmv._arrays.linalg import eigenvalues, eigh
from jaxmv._arrays.members import for_members
from jaxmv._arrays.placement import PLACEMENTS
from jaxmv._exploratory.starts import survey
from jaxmv._solvers.assignment import cheapest_assignment
from tests.support import THREE, assert_close, float32, quietly, rows, run_python, simulate, with_holes

HS = rows("holzinger")


@pytest.fixture(params=["jax", pytest.param("torch", marks=pytest.mark.torch), "cupy"])
def place(request, as_on_an_accelerator, monkeypatch):
    library = pytest.importorskip(request.param)
    for key, row in PLACEMENTS.items():  # Small problems stay on the device too, to test its solvers.
        monkeypatch.setitem(PLACEMENTS, key, row._replace(numpy_solves_up_to=0))
    if request.param == "torch":
        device = library.accelerator.current_accelerator() if library.accelerator.is_available() else "cpu"
        return lambda x: library.tensor(x, device=device)
    return float32 if library is jax else library.asarray


@pytest.mark.device
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", answers.CHECKS)
def test_results_stay_on_the_device_and_agree_with_numpy(name, place):
    with quietly():
        assert answers.error_of(name, place) <= answers.LIMIT


@pytest.mark.device
def test_products_keep_float32s_precision_where_tf32_would_not(place):
    found, control = answers.product_errors(place)
    assert found < answers.TF32_LIMIT < control


@pytest.mark.device
@pytest.mark.exhaustive
def test_a_callers_vmap_joins_the_batch_of_a_device(as_on_an_accelerator):
    x = np.stack([simulate(200, 7, 1 + seed % 2, seed) for seed in range(6)]).reshape(2, 3, 200, 7)
    floors = np.array([0.005, 0.5])

    def fit(x, floor=0.005):
        return mv.efa(x, 2, rotation=None, min_uniqueness=floor).discrepancy

    assert_close(jax.vmap(fit)(float32(x)), fit(x), 3e-4)
    assert_close(jax.vmap(fit)(float32(x), float32(floors)), list(map(fit, x, floors)), 3e-4)


def test_fits_pass_with_cupys_rule_for_solve(monkeypatch):
    solve = array_api_strict.linalg.solve

    def without_broadcasting(a, b):
        assert a.shape[:-1] == b.shape[:-1]
        return solve(a, b)

    def jobs(x):
        fits = mv.efa(x, 3, rotation="promax"), mv.cfa(x, THREE, residual_covariances=[(6, 7)])
        scores = [fit.scores(x, method=method) for fit in fits for method in ("regression", "bartlett")]
        return *scores, *(fit.log_prob(x) for fit in fits), mv.cca(x[..., :3], x[..., 3:], 2).tests().p_value

    monkeypatch.setattr(array_api_strict.linalg, "solve", without_broadcasting)
    for x in (HS, with_holes(HS, 0.03), np.stack([HS[:200], HS[100:300]])):
        for found, expected in zip(jobs(array_api_strict.asarray(x)), jobs(x), strict=True):
            assert_close(np.from_dlpack(found), expected, 1e-6)


@pytest.mark.parametrize(
    ("job", "operators", "waits"), [("one fit", 800, 25), ("10,000 fits", 2500, 50), ("bootstrap", 6000, 100)]
)
def test_pytorch_keeps_within_its_budget_of_operators_and_waits(job, operators, waits, torch, as_on_an_accelerator):
    if job == "bootstrap":
        x = torch.tensor(rows("bfi_complete"), dtype=torch.float32)
        fit = mv.efa(x, 5)
        work = torch_work(lambda: mv.bootstrap(fit, x))
    else:
        x = torch.tensor(data.factor_rows(300, 12, 3, batch=None if job == "one fit" else 10_000, dtype=np.float32)[0])
        work = torch_work(lambda: mv.efa(x, 3))
    assert work.operators <= operators and work.waits <= waits


@pytest.mark.parametrize("job", ["batch", "cca", "listwise", "standard_errors", "bootstrap"])
def test_no_table_and_no_batch_of_matrices_is_fetched_from_an_accelerator(job, torch, as_on_an_accelerator):
    x = torch.tensor(simulate(3000, 12, 3))
    holes = torch.tensor(with_holes(x.numpy(), 0.01))
    work = torch_work(
        {
            "batch": lambda: mv.efa(x.expand(200, -1, -1), 3),
            "cca": lambda: mv.cca(x[:, :6], x[:, 6:]),
            "listwise": lambda: mv.efa(holes, 3, missing="listwise"),
            "standard_errors": lambda: mv.standard_errors(mv.efa(x, 3), x),
            "bootstrap": lambda: mv.bootstrap(mv.efa(x, 3), x, n_resamples=100),
        }[job]
    )
    assert work.largest_fetch < x.numel() / 5


def test_one_weak_member_adds_little_to_the_arithmetic_of_a_batch(torch, as_on_an_accelerator):
    from torch.utils.flop_counter import FlopCounterMode

    def multiplications(x):
        moments = mv.moments(torch.tensor(x))
        with FlopCounterMode(display=False) as counter:
            mv.efa(moments, 3)
        return counter.get_total_flops()

    easy, weak = data.factor_rows(300, 12, 3, batch=1000)[0], data.partly_weak(1000, 1000)
    assert multiplications(weak) < 1.3 * multiplications(easy)


@pytest.mark.parametrize("n_needed", [0, 1, 100])
def test_jax_does_further_work_for_little_more_than_the_members_that_need_it(n_needed):
    widths = []

    def work(members):
        jax.debug.callback(lambda members: widths.append(len(members)), members)
        return members + 1

    needed = np.random.default_rng(0).permutation(1000) < n_needed
    found = jax.jit(lambda needed, x: for_members(needed, work, x, x))(needed, np.arange(1000))
    jax.effects_barrier()
    assert_allclose(found, np.arange(1000) + needed)
    assert n_needed <= sum(widths) <= 3 * n_needed


@pytest.mark.exhaustive
def test_jax_surveys_a_large_batch_in_pieces_wide_enough_for_a_gpu(monkeypatch):
    widths = []

    def watched(objective, matrix, *rest):
        widths.extend(matrix.shape[:-2])
        return survey(objective, matrix, *rest)

    monkeypatch.setattr("jaxmv._exploratory.search.survey", watched)
    jax.eval_shape(lambda x: mv.efa(x, 2, rotation=None), jax.ShapeDtypeStruct((16_000, 30, 7), np.float32))
    assert max(widths) >= 1000


@pytest.mark.exhaustive
def test_the_count_of_round_trips_sees_xlas_loops():
    def doubled(x):
        return jax.lax.while_loop(lambda x: x < 100, lambda x: 2 * x, x)

    assert jax_waits(doubled, 1.0) == 8


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_changes_neither_the_loss_nor_its_gradient(dtype, backward_inside, torch, as_on_an_accelerator):
    def value_and_gradient(enabled):
        x = torch.tensor(HS, dtype=torch.float32, requires_grad=True)
        with torch.autocast("cpu", getattr(torch, dtype), enabled=enabled):
            loss = mv.cca_loss(x[:, :3], x[:, 3:]) + mv.efa(x, 3).uniquenesses.sum()
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        return loss.detach(), x.grad

    for found, expected in zip(value_and_gradient(True), value_and_gradient(False), strict=True):
        assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("accelerated", [False, True])
def test_bfloat16_tensors_can_have_empty_cells_and_be_weights(accelerated, torch, request):
    if accelerated:
        request.getfixturevalue("as_on_an_accelerator")
    x, weights = (torch.tensor(a).bfloat16() for a in (with_holes(HS, 0.03), np.linspace(0.5, 2, len(HS))))
    fit, expected = mv.efa(x, 3, weights=weights), mv.efa(x.double().numpy(), 3, weights=weights.double().numpy())
    assert_allclose(fit.loadings, expected.loadings, atol=1e-5)
    assert_allclose(fit.scores(x), expected.scores(x.double().numpy()), atol=1e-4)


def test_tensors_on_a_device_without_float64_are_solved_on_the_cpu(torch, as_on_an_accelerator, monkeypatch):
    monkeypatch.setattr("jaxmv._arrays.workspace.WITHOUT_FLOAT64", ("cpu",))
    x = torch.tensor(simulate(3000, 12, 3), dtype=torch.float32)
    assert torch_work(lambda: mv.efa(x, 3)).largest_fetch == x.numel()
    assert mv.efa(x.requires_grad_(), 3).loadings.requires_grad


@pytest.mark.device
def test_a_gpus_singular_vectors_from_the_bordered_matrix_are_lapacks():
    matrix = np.random.default_rng(0).normal(size=(4, 40, 33)) / 12
    matrix[1, :, :3], matrix[2, :10], matrix[3] = matrix[1, :, 3:6], 0, 0
    with full_precision():
        left, values, right = map(np.asarray, jax.jit(svd_by_eigh)(float32(matrix)))
    assert_allclose(values, np.linalg.svd(matrix, compute_uv=False), atol=1e-5)
    assert_allclose(left * values[:, None] @ right, matrix, atol=1e-5)
    assert_allclose([left.mT @ left, right @ right.mT], np.broadcast_to(np.eye(33), (2, 4, 33, 33)), atol=1e-4)


@pytest.mark.parametrize("decompose", [lambda a: eigh(a)[0], eigenvalues])
def test_a_batch_too_large_for_cusolver_is_decomposed_in_pieces(decompose, torch, as_on_an_accelerator):
    matrices = torch.tensor(np.random.default_rng(0).normal(size=(2, 4500, 2, 2))).tril()
    assert_allclose(decompose(matrices), np.linalg.eigvalsh(matrices.numpy()))
    assert torch_work(lambda: decompose(matrices)).waits == 3
    program = jax.jit(decompose).trace(jax.ShapeDtypeStruct((40_000, 3, 3), np.float32))
    calls = re.findall("cusolver_syevd.*", program.lower(lowering_platforms=("cuda",)).as_text())
    assert calls and not any("40000" in call for call in calls)


def test_jax_finds_the_cheapest_assignment_as_scipy_does():
    costs = np.random.default_rng(0).normal(size=(200, 11, 11)).round(1)  # With ties.
    found = np.asarray(jax.jit(cheapest_assignment)(float32(costs)))
    assert (np.sort(found) == np.arange(11)).all()
    least = [cost[linear_sum_assignment(cost)].sum() for cost in costs]
    assert_allclose(np.take_along_axis(costs, found[..., None], -1).sum(axis=(1, 2)), least, atol=1e-5)


@pytest.mark.exhaustive
def test_fits_and_their_gradients_run_under_shard_map():
    run_python("""
        import jax, numpy as np, jaxmv as mv
        from tests.support import float32, simulate

        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.make_mesh((2,), ("members",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
        x = np.stack([simulate(200, 9, 3, seed) for seed in range(4)])

        def sharded(function):
            return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=jax.P("members"), out_specs=jax.P("members")))

        found = sharded(lambda x: mv.efa(x, 3).loadings)(float32(x))
        np.testing.assert_allclose(found, mv.efa(x, 3).loadings, atol=3e-4)
        for function in (
            jax.grad(lambda x: mv.efa(x, 3, rotation="geomin").loadings.sum()),
            lambda x: mv.efa(x, 3, missing="fiml").loadings,
            lambda x: mv.cfa(x, {j: [j, j + 3, j + 6] for j in range(3)}).loadings,
            lambda x: mv.cca(x[..., :3], x[..., 3:]).correlations,
        ):
            sharded(function).lower(float32(x))
        # With five factors, the rotation's derivative is solved by conjugate gradients.
        sharded(jax.grad(lambda x: mv.efa(x, 5, rotation="oblimin").loadings.sum())).lower(float32(x))
    """)
