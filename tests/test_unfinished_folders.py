"""Folders that release 0.2.0 left half finished carry on, to the numbers that it would have given.

It was stopped half way through each command in `unbroken.json`, which also holds the rows that it
printed when left to finish. It ran momentum and Adam on the direct engine.
"""

import json
import shutil
from pathlib import Path

import pytest

import relutail
from relutail.gate import runner

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
RELEASE = Path(__file__).parent / "fixtures" / "release-0.2.0"
RUNS = json.loads((RELEASE / "unbroken.json").read_text("utf-8"))
MOMENTUM = RUNS["momentum"]["command"]


def left_by_the_release(name):
    folder = Path("results", RUNS[name]["folder"])
    return Path(shutil.copytree(RELEASE / folder, folder))


def engine_of(outcome):
    return outcome.document["rows"][0]["engine"]


@pytest.mark.parametrize(
    "name",
    ["plain", "momentum", *(pytest.param(n, marks=pytest.mark.slow) for n in ("adam", "mixed"))],
)
def test_the_same_command_finds_its_folder_and_its_checkpoint(name, command, monkeypatch):
    folder, resumed, run = left_by_the_release(name), [], runner.run

    def spy(cells, with_samples, advanced, snapshots, paused):
        resumed.extend(snapshots)
        return run(cells, with_samples, advanced, snapshots, paused)

    monkeypatch.setattr(runner, "run", spy)
    for _ in range(2):  # the second time it is finished, and is only read
        rows = command(f"{RUNS[name]['command']} --json").document["rows"]
        for row, old in zip(rows, RUNS[name]["rows"], strict=True):
            assert row["engine"] == old["engine"]
            for field in old.keys() - {"engine"}:
                assert row[field] == pytest.approx(old[field], rel=1e-3), field
    assert len(resumed) == 1
    assert list(Path("results").iterdir()) == [folder] and not list(folder.glob("checkpoint*"))


@pytest.mark.slow
def test_python_carries_on_in_such_a_folder_until_told_to_start_afresh(command):
    options = {"task": "noisy", "lr": 0.05, "replicas": 16, "steps": 400, "seed": 3, "b": 4}
    options |= {"optimizer": "adam", "out": left_by_the_release("adam")}
    assert relutail.sweep(**options, d=[3, 5, 6]).engine.values.ravel().tolist() == ["direct"] * 3
    assert relutail.sweep(**options, d=[2]).engine.item() == "direct"
    assert relutail.sweep(**options, d=[2], overwrite=True).engine.item() == "projected"


@pytest.mark.slow
def test_a_run_that_asked_for_the_direct_engine_does_not_stand_in_for_autos(command):
    assert engine_of(command(f"{MOMENTUM} --engine direct --json")) == "direct"
    assert engine_of(command(f"{MOMENTUM} --json")) == "reduced"
