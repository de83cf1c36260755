import dataclasses

import jax
import numpy as np
import pytest

from relutail.gate import plan, runner
from relutail.gate.cell import make_cell
from relutail.gate.runner import run
from relutail.gate.scan import compiled_stretch
from relutail.theory.quadrature import Multiplier


@pytest.mark.parametrize("engine", ["reduced", "direct"])
def test_errors_far_beyond_float64_follow_the_lyapunov_exponent(engine):
    """Without noise, linear-update multiplies ‖e‖² by exactly the theory's Z at each step."""
    size = {"d": 4, "b": 8, "replicas": 100, "steps": 4000, "algorithm": "linear-update"}
    for replicas in run([make_cell(lr=lr, engine=engine, **size) for lr in (0.8, 3.0)]):
        growth = replicas.log_norm[:, -1] - replicas.log_norm[:, 0]
        expected = 4000 * Multiplier(4, 8, gated=True).lyapunov(replicas.cell.lr)
        assert abs(expected) > 750
        assert abs(growth.mean() - expected) < 4 * growth.std() / np.sqrt(100)
        assert np.isfinite(replicas.average).all()


@pytest.mark.parametrize(
    "cut",
    [
        {"lanes": 16, "packed_lanes": 0, "per_call": 10**5},
        {"lanes": 2**18, "packed_lanes": 500, "per_call": 10**10},
    ],
    ids=["in chunks", "side by side"],
)
def test_the_cut_changes_no_draw(cut, monkeypatch):
    cells = [make_cell(d=d, replicas=101, steps=433, lr=0.05) for d in (3, 30, 300)]
    whole = list(run(cells))
    for name in ("_CPU", "_ACCELERATOR"):
        monkeypatch.setattr(plan, name, dataclasses.replace(getattr(plan, name), **cut))
    for one, other in zip(whole, run(cells), strict=True):
        np.testing.assert_allclose(one.log_norm, other.log_norm, atol=2e-3)
        np.testing.assert_allclose(one.average, other.average, atol=2e-3 * abs(one.average).max())


@pytest.mark.parametrize("task", ["noisy", "mixture"])
def test_the_accelerators_program_makes_the_same_draws(task, monkeypatch):
    cells = [make_cell(task=task, d=d, b=20, replicas=33, steps=40, lr=0.05) for d in (3, 30)]
    here = list(run(cells))
    other = "gpu" if jax.default_backend() == "cpu" else "cpu"
    monkeypatch.setattr(jax, "default_backend", lambda: other)
    monkeypatch.setattr(runner, "compiled_stretch", compiled_stretch.__wrapped__)
    for one, there in zip(here, run(cells), strict=True):
        np.testing.assert_allclose(one.log_norm, there.log_norm, atol=2e-3)


def test_a_sweep_over_d_and_lr_compiles_once():
    compiled_stretch.cache_clear()
    cells = [make_cell(d=d, lr=lr, replicas=32, steps=9) for d in (2, 900) for lr in (0.1, 0.01)]
    assert len(list(run(cells))) == 4
    assert compiled_stretch.cache_info().misses == 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator draws b at once")
def test_a_sweep_over_large_batches_compiles_once():
    compiled_stretch.cache_clear()
    assert len(list(run([make_cell(b=b, replicas=32, steps=9) for b in (15, 64, 700)]))) == 3
    assert compiled_stretch.cache_info().misses == 1


def test_the_history_does_not_grow_with_steps():
    for steps in (10**5, 10**9):
        cell = make_cell(steps=steps)
        kept = plan.recorded_steps(cell, 20)
        assert 2000 <= len(kept) <= 4000
        assert kept[-1] == steps


def test_progress_adds_up_to_the_whole():
    cell, reported = make_cell(replicas=1100, steps=9), []
    list(run([cell], advanced=reported.append))
    assert sum(reported) == pytest.approx(plan.work(cell))
