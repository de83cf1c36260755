import jax
import pytest


@pytest.fixture
def quick_compilation():
    """For small arrays on a CPU, optimising the code takes longer than running it."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)
