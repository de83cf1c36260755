"""Optax's optimisers in the direct engine, against Optax itself on the same batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import relutail
from relutail.diagnosis.samples import raw_sample
from relutail.gate import optimizers
from relutail.gate.options import make_cell
from relutail.gate.replicas import settings_for
from relutail.gate.runner import run

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
NEED_THE_LOSS = "lbfgs", "polyak_sgd"
BATCH = np.random.default_rng(0).standard_normal((6, 3)).astype(np.float32)


def one_batch(key, shape):
    return jnp.asarray(BATCH)


def assert_retraces_optax(optimizer, lrs=(0.05,)):
    size = {"d": 3, "b": 6, "replicas": 4, "steps": 8, "inputs": one_batch}
    cells = [make_cell(optimizer=optimizer, lr=lr, **size) for lr in lrs]
    for replicas in run(cells, with_samples=True):
        sample, cell = raw_sample(replicas), replicas.cell
        w, teacher = sample["start"].values[0], sample["teacher"].values[0]
        with settings_for(cell):
            made = (getattr(optax, optimizer) if isinstance(optimizer, str) else optimizer)(cell.lr)
            state, update = made.init(w), jax.jit(made.update)
            for _ in range(cell.steps):
                r = (BATCH @ w > 0) * (BATCH @ w - np.maximum(BATCH @ teacher, 0))
                change, state = update(r @ BATCH / cell.b, state, w)
                w = w + np.asarray(change)
        assert abs(w - 1).max() > 1e-4
        np.testing.assert_allclose(sample["last"][0] + teacher, w, atol=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(optimizers.named().keys() - {"noisy_sgd", *NEED_THE_LOSS}))
def test_every_name_takes_optaxs_own_steps(name):
    assert_retraces_optax(name)


def test_a_schedule_that_must_see_lr_gets_each_cells_own():
    def warmed_up(lr):
        return optax.sgd(optax.warmup_cosine_decay_schedule(0, lr, 3, 10))

    assert_retraces_optax(warmed_up, lrs=(0.05, 0.2))


@pytest.mark.parametrize("name", NEED_THE_LOSS)
def test_an_optimiser_that_needs_the_loss_is_refused(name):
    for optimizer in name, getattr(optax, name), getattr(optax, name)():
        with pytest.raises(relutail.InputError, match=r"needs the loss.*Choose another"):
            make_cell(optimizer=optimizer)


@pytest.mark.slow
def test_the_remedy_for_lbfgs_runs():
    assert_retraces_optax(lambda lr: optax.lbfgs(lr, linesearch=None))


def test_any_other_failure_is_named():
    with pytest.raises(relutail.InputError, match=r"cannot take a step.*noise_multiplier"):
        make_cell(optimizer=optax.contrib.dpsgd)


def test_each_replica_adds_noise_of_its_own():
    """No gate opens on these inputs, so the first step is noise of variance 0.01 η²."""
    size = {"d": 2, "b": 1, "replicas": 2000, "steps": 1, "lr": 1}
    size["inputs"] = lambda key, shape: -jnp.ones(shape)
    samples = [
        raw_sample(replicas)
        for replicas in run(
            [make_cell(optimizer="noisy_sgd", seed=s, **size) for s in (0, 1)], True
        )
    ]
    one, other = ((s["last"] + s["teacher"] - 1).values.ravel() / 0.1 for s in samples)
    assert abs(one.var() - 1) < 4 * np.sqrt(2 / one.size)
    assert abs(np.mean(one * other)) < 4 / np.sqrt(one.size)
