"""The user's loss, parameters and data, checked and made ready to train."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relutail.adapters import jax_trace
from relutail.adapters.data import failed_on_a_batch, is_from_torch, is_torch_data_set
from relutail.adapters.jax_loss import Bound, bind
from relutail.adapters.jax_model import as_arrays
from relutail.adapters.model import cause_of
from relutail.checks import InputError
from relutail.gate import optimizers
from relutail.replicas import plan, probe
from relutail.replicas.dynamics import Dynamics, Given, State, observe
from relutail.replicas.options import Run
from relutail.replicas.plan import Plan
from relutail.replicas.pool import Pool
from relutail.replicas.starts import Starts, params_of, starts_of

# A row is 32 random bits modulo their number, so their chances are equal to within 1 in 256.
_MOST_EXAMPLES = 2**24
_FROM_NUMPY = "draws from NumPy's or Python's generator, so every step would repeat one draw."


@dataclass(frozen=True)
class Setup:
    run: Run
    dynamics: Dynamics
    given: Given
    starts: Starts
    plan: Plan
    paths: list[str]
    examples: int | None  # None for a sampler
    probed: int  # examples
    sharp: np.ndarray  # the members of the pool that the probe holds for their sharpness
    make_pool: Callable[[], Pool]  # once, and only if it is needed
    coarse: bool  # whether the loss computes in coarser floats than the weights have
    loss_draws: bool  # whether it draws random numbers
    own_rules: bool  # whether the loss has custom rules of differentiation
    fingerprints: dict[str, str]  # of the user's code, by name

    @property
    def pool(self) -> Pool:
        return self.make_pool()

    @property
    def has_single_examples(self) -> bool:
        """Whether a batch is any b of a known list, each with a gradient of its own."""
        return self.examples is not None and self.pool.members_a_batch == self.run.b


def set_up(loss: Any, params: Any, data: Any, centre: Any, run: Run) -> Setup:
    """Call it under `devices.own_settings`."""
    first = params_of(params, run, 0)
    _refuse_torch(first, data)
    sampler = data if callable(data) else None
    arrays = None if sampler else as_arrays(data)
    examples = None if sampler else len(jax.tree.leaves(arrays)[0])
    if (examples or 0) > _MOST_EXAMPLES:
        raise InputError(
            f"data holds {examples:,} examples, and the limit is {_MOST_EXAMPLES:,}. Give fewer, "
            "or a sampler (key, b) -> batch."
        )
    batch, drawn_by = _traced_batch(sampler, arrays, run.b)
    bound = _bound(loss, first, batch, data, run.b)
    optimizer, memory, moved_by = _traced_optimizer(run, bound.trained)
    dynamics = Dynamics(run.b, sampler, optimizer, (id(sampler), drawn_by, moved_by))
    lr = np.float64(0 if run.lr is None or callable(run.lr) else run.lr)
    given = Given(bound.loss, arrays, None, None, jnp.asarray(lr), jnp.uint32(run.seed))

    state, shape = State(bound.trained, memory, {}), probe.shape_of(examples, run)
    step = jax.make_jaxpr(dynamics.step)(given, state, np.uint32(0), np.int32(0))
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*shape, *x.shape[1:]), x.dtype), batch)
    if sampler:  # its batch need not have the examples first
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((shape[0], *x.shape), x.dtype), batch)
    try:
        shares = np.zeros(shape[0], np.float32)
        look = jax.make_jaxpr(observe)(given._replace(probe=like, shares=shares), state)
    except Exception as error:  # the user's code may fail in any way
        raise InputError(
            f"The loss failed on the probe's {shape[0] * shape[1]:,} examples ({cause_of(error)}). "
            "If it takes only batches of b, set probe below the number of examples."
        ) from error
    made = plan.make_plan(run, state, step, look, shape[0] * shape[1])

    starts = starts_of(params, centre, bound, run)
    if starts.own and run.far_tail:
        raise InputError(
            "The far tail follows one model, and params gives each replica frozen arrays of its "
            "own, of which resampling would keep one by chance. Give all the same."
        )
    make_pool = cache(partial(probe.pool_of, dynamics, given, state, run, batch, made.step_bytes))
    if examples is not None and examples <= run.probe:
        watched = probe.whole(arrays, shape, run.seed)
    else:
        watched = probe.chosen(make_pool(), state, shape[0], run.seed)
    batches, shares = jax.device_put((watched.batches, np.float32(watched.shares)))
    return Setup(
        run,
        replace(dynamics, identity=(*dynamics.identity, optimizer and id(run.optimizer))),
        given._replace(probe=batches, shares=shares),
        starts,
        made,
        bound.paths,
        examples,
        probed=shape[0] * shape[1],
        sharp=watched.sharp,
        make_pool=make_pool,
        coarse=jax_trace.coarsest_epsilon(step) > float(np.finfo(np.float32).eps),
        loss_draws=any(jax_trace.draws(look.jaxpr, [True] * len(look.in_avals))),
        own_rules=bound.own_rules,
        fingerprints={
            "loss": bound.fingerprint,
            "rules": bound.gradient_fingerprint,
            "data": drawn_by,
            "optimizer": moved_by,
        },
    )


def digests(setup: Setup, own_centre: bool) -> dict[str, str]:
    """What tells this run's code and arrays from another's. It reads all the data."""
    starts, given = setup.starts, setup.given
    arrays = {
        "data": given.data,
        "start": (starts.weights, starts.own, given.loss.args),
        "centre": starts.centre if own_centre else None,
    }
    found = {}
    for name in "loss", "data", "start", "centre", "optimizer", "rules":
        digest = hashlib.sha256(setup.fingerprints.get(name, "").encode())
        for leaf in jax.tree.leaves(optimizers.without_keys(arrays.get(name))):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode() + np.asarray(leaf).tobytes())
        found[f"{name}_digest"] = digest.hexdigest()[:16]
    return found


def _refuse_torch(params: Any, data: Any) -> None:
    kinds = "torch.nn.Module", "torch.Tensor"
    if any(is_from_torch(leaf, *kinds) for leaf in jax.tree.leaves(params)):
        raise InputError(
            "model.simulate compiles its replicas with JAX, and params is from PyTorch. Use "
            "relutail.model.predict, which takes a torch.nn.Module, or write the loss in JAX."
        )
    if is_torch_data_set(data):
        raise InputError(
            "Give data as arrays with the examples first. For a PyTorch data set: "
            "data = jax.tree.map(np.asarray, default_collate(list(dataset)))."
        )


def _traced_batch(sampler: Callable | None, arrays: Any, b: int) -> tuple[Any, str]:
    """A batch's shapes, and the sampler's fingerprint."""
    if sampler is None:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((b, *x.shape[1:]), x.dtype), arrays), ""

    def trace() -> tuple[Any, Any]:  # a new function each time, or JAX would reuse its trace
        draw = jax.make_jaxpr(lambda k: jax.tree.map(jnp.asarray, sampler(k, b)), return_shape=True)
        return draw(jax.random.key(0, impl="threefry2x32"))

    try:
        (first, batch), (second, _) = trace(), trace()
    except Exception as error:  # the user's code may fail in any way
        raise InputError(
            "As a function, data is a sampler (key, b) -> batch that JAX can trace, and it failed "
            f"({cause_of(error)}). Draw with jax.random, or give arrays."
        ) from error
    if not jax.tree.leaves(batch):
        raise InputError("The sampler gave no arrays. It must return a batch.")
    if jax_trace.fingerprint(first) != jax_trace.fingerprint(second):
        raise InputError(f"The sampler {_FROM_NUMPY} Draw with jax.random, from its key.")
    return batch, jax_trace.identity(first)


def _bound(loss: Any, params: Any, batch: Any, data: Any, b: int) -> Bound:
    try:
        bound = bind(loss, params, batch)
    except InputError:
        raise
    except Exception as error:  # the user's code may fail in any way
        raise failed_on_a_batch(error, b, data) from error
    if not bound.repeatable:
        raise InputError(f"The loss {_FROM_NUMPY} Give it a third argument, for a JAX key.")
    for path, leaf in zip(bound.paths, jax.tree.leaves(bound.trained), strict=True):
        if leaf.dtype.itemsize < 4:
            raise InputError(
                f"{path} is {leaf.dtype}, whose round-off would swallow the steps. Hold the "
                "weights in float32; the loss may still cast them down."
            )
    return bound


def _traced_optimizer(run: Run, weights: Any) -> tuple[Callable | None, Any, str]:
    """The optimiser as a function of `Given.lr`, its state's shapes, and its fingerprint."""
    if run.optimizer == "sgd" and not callable(run.lr):
        return None, (), ""

    def traced(make: Callable) -> tuple[Callable, Any, str]:
        def step(weights: Any, lr: jax.Array) -> Any:
            return optimizers.trial_step(make(lr), weights)

        program, (_, memory) = jax.make_jaxpr(step, return_shape=True)(weights, jnp.asarray(0.0))
        return make, memory, jax_trace.identity(program)

    if isinstance(run.lr, float):
        try:  # with lr as data, one program serves every step size
            return traced(partial(optimizers.build, run.optimizer))
        except Exception:  # some schedules must see the number; any other fault is told below
            pass
    try:
        return traced(lambda _: optimizers.build(run.optimizer, run.lr))
    except InputError:
        raise
    except Exception as error:  # the user's code may fail in any way
        raise optimizers.refusal(run.optimizer, error, "the weights and their gradient") from error
