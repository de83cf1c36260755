import numpy as np
import pytest

import relutail
from relutail.diagnosis.curves import mixture_risks
from relutail.diagnosis.tail import find_tail
from relutail.gate.options import make_cell
from relutail.gate.replicas import Replicas
from relutail.theory.prediction import Prediction

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    "options",
    [
        {"task": "regression", "lr": 0.5},
        {"task": "noisy", "lr": 0.6},
        {"task": "noisy", "lr": 0.55, "algorithm": "linear-update", "teacher_norm": 10},
    ],
    ids=str,
)
def test_the_measured_index_meets_the_predicted(options):
    run = relutail.simulate(d=10, b=4, noise=10, **options)
    assert run.verdict == "power-law"
    assert run.alpha_tail_low < run.alpha_theory < run.alpha_tail_high
    assert abs(run.alpha_tail / run.alpha_theory - 1) < 0.1


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"task": "regression", "d": 100, "b": 10, "lr": 0.1805}, "not reached stationarity"),
        ({"task": "noisy", "d": 100, "b": 10, "lr": 0.1874}, "not reached the tail"),
        ({"task": "noisy", "d": 10, "b": 4, "lr": 0.6, "noise": 1}, "not reached the tail"),
        ({"task": "noisy", "d": 10, "b": 4, "lr": 0.6497}, "diverge"),
    ],
    ids=str,
)
def test_a_run_short_of_the_tail_warns_and_gives_no_index(options, warning):
    with pytest.warns(UserWarning, match=warning):
        run = relutail.simulate(**{"noise": 10} | options)
    assert run.verdict == "inconclusive"
    assert np.isnan(run.alpha_tail)


def tail_of(log_norm):
    """Of errors so far beyond the labels that only the sample itself can speak against a tail."""
    cell = make_cell(task="regression", d=10, b=4, lr=0.5, steps=8000)
    steps = np.linspace(0, 8000, log_norm.shape[1])
    replicas = Replicas(cell, None, None, steps, 20 + log_norm, None, np.ones(625), {})
    return find_tail(replicas, Prediction("regression", "sgd", 10, 4, 0.5, alpha=2, lyapunov=-0.1))


def test_a_trend_or_a_cut_off_keeps_a_pareto_sample_from_being_called_a_power_law():
    pareto = np.random.default_rng(0).exponential(1 / 2, (625, 400))
    tail, warnings = tail_of(pareto)
    assert (tail.verdict, warnings) == ("power-law", [])
    assert tail.alpha_tail_low < 2 < tail.alpha_tail_high

    for slope, word in (0.2, "rising"), (-0.2, "falling"):
        tail, (warning,) = tail_of(pareto + np.linspace(0, slope, 400))
        assert (tail.verdict, tail.alpha_tail) == ("inconclusive", None)
        assert f"still {word}" in warning

    tail, (warning,) = tail_of(np.minimum(pareto, 1.5 + (pareto - 1.5) / 3))
    assert (tail.verdict, tail.alpha_tail) == ("inconclusive", None)
    assert "not reached the tail" in warning


def test_a_few_diverged_replicas_are_counted_and_stay_in_the_sample():
    run = relutail.simulate(task="regression", d=10, b=4, lr=0.5775)
    assert 0 < run.diverged <= 6
    assert "stay in the sample" in run.notes.item()
    assert run.alpha < 1


def test_the_mixtures_closed_forms_match_a_sample():
    rng, n = np.random.default_rng(0), 400_000
    cell = make_cell(task="mixture", mixture_mean=0.7, mixture_sigma0=1.5, mixture_sigma1=0.8)
    w, y = np.array([0.6, -0.9]), rng.integers(0, 2, n)
    x = rng.standard_normal((n, 2)) * np.where(y, 0.8, 1.5)[:, None] + np.outer(2 * y - 1, [0.7, 0])
    norm = np.linalg.norm(w, keepdims=True)
    drawn = (0.5 * (np.maximum(x @ w, 0) - y) ** 2, (x @ w > 0) != y)
    for exact, values in zip(mixture_risks(cell, norm, w[0] / norm), drawn, strict=True):
        assert abs(exact - values.mean()) < 4 * values.std() / np.sqrt(n)
