"""The cache of compiled programs, after a kill."""

import os
import subprocess
import sys

import pytest

# As a command does, with one small program in place of a sweep.
PROGRAM = """
from relutail.cli.cache import keep_compiled_programs
keep_compiled_programs()
import jax, numpy
def double(x):
    return 2 * x
print(jax.jit(double)(numpy.ones({size})).sum())
"""


@pytest.fixture
def compile_in(tmp_path):
    def run(size=3, **more):
        settings = {"HOME": str(tmp_path), "XDG_CACHE_HOME": "", "JAX_COMPILATION_CACHE_DIR": ""}
        settings |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"} | more
        environment = {name: value for name, value in (os.environ | settings).items() if value}
        arguments = [sys.executable, "-c", PROGRAM.format(size=size)]
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
        assert float(done.stdout) == 2 * size and "cache" not in done.stderr, done.stderr
        return sorted(tmp_path.rglob("jit_double-*-cache"))

    return run


@pytest.mark.slow
@pytest.mark.parametrize("moved", [False, True], ids=["our folder", "the user's"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_an_entry_that_was_cut_short_is_written_afresh(compile_in, tmp_path, moved, share):
    where = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "own")} if moved else {}
    (entry,) = compile_in(**where)
    whole = entry.read_bytes()
    entry.write_bytes(whole[: int(share * len(whole))])
    assert compile_in(**where) == [entry]
    assert entry.stat().st_size > 0.9 * len(whole)


@pytest.mark.slow
def test_an_entry_with_no_time_of_use_does_not_keep_others_out(compile_in):
    (entry,) = compile_in()
    entry.with_name(entry.name.replace("-cache", "-atime")).unlink()
    assert set(compile_in(size=4)) - {entry}
