"""Logs from their real writers: see written/README.md."""

import os
from pathlib import Path

import numpy as np
import pytest

from relutail import InputError
from relutail.readers import files

WRITTEN = Path(__file__).parent / "written"
VALUES = [0.5 + i / 8 for i in range(12)]


def read(name, **options):
    if (WRITTEN / name).is_dir():
        pytest.importorskip("tensorboard")
    return files.read(str(WRITTEN / name), **options)


@pytest.mark.parametrize(
    ("name", "column", "steps", "blank"),
    [
        ("torch-old", "train/grad_norm", range(0, 120, 10), 0),
        ("torch-new", "train/grad_norm", range(0, 120, 10), 0),
        ("tensorboardx", "train/grad_norm", range(0, 120, 10), 0),
        ("tensorflow", "train/grad_norm", range(0, 120, 10), 0),
        ("lightning", "grad_norm", range(12), 0),
        ("metrics.csv", "grad_norm", range(12), 7),
        ("trainer_state.json", "grad_norm", range(1, 13), 4),
        ("trainer.txt", "grad_norm", np.arange(1, 13) / 4, 4),
    ],
)
def test_logs_give_their_values_and_steps(name, column, steps, blank):
    found = read(name, column=column)
    assert (found.values.tolist(), found.steps.tolist()) == (VALUES, list(steps))
    assert (found.column, found.blank, found.remarks) == (column, blank, ())
    with pytest.raises(InputError, match=f"There is no .* 'gradient'.*'{column}'"):
        read(name, column="gradient")


@pytest.mark.parametrize("name", ["torch-old", "torch-new", "tensorflow"])
def test_text_and_histograms_are_not_offered(name):
    with pytest.raises(InputError, match=r"2 numeric tags: 'train/grad_norm', 'lr'\. Choose"):
        read(name)


def test_keras_three_logs_agree():
    losses = read("keras.csv", column="loss")
    assert losses.steps.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(read("keras.txt", column="loss").values, losses.values, atol=1e-4)
    np.testing.assert_allclose(read("keras/train", column="epoch_loss").values, losses.values)
    with pytest.raises(InputError, match="2 logs: 'train', 'validation'"):
        read("keras", column="epoch_loss")


@pytest.mark.parametrize(
    "name", ["write.csv", "write2.csv", "table.txt", "unquoted.txt", "tabs.txt"]
)
def test_the_row_names_of_r_are_not_data(name):
    found = read(f"r/{name}", column="loss")
    assert (found.values.tolist(), found.steps) == (VALUES, None)
    assert read(f"r/{name}", vectors=True).values[0].tolist() == [0.5, 12, 2.5]


@pytest.mark.parametrize("name", ["one.txt", "one-unquoted.txt", "vector.csv"])
def test_one_column_from_r_needs_no_option(name):
    assert read(f"r/{name}").values.tolist() == VALUES


@pytest.fixture
def logs():
    folder = Path(os.environ.get("RELUTAIL_TEST_DATA", "missing")) / "logs"
    if not folder.is_dir():
        pytest.skip("RELUTAIL_TEST_DATA has no logs/")
    return folder


def test_the_log_of_gpt2(logs):
    found = files.read(str(logs / "gpt2.log"), "norm")
    lines = (logs / "gpt2.log").read_text().splitlines()
    assert found.values.tolist() == [float(lines[at - 1].split("norm:")[1]) for at in found.lines]
    assert (found.steps.tolist(), found.blank, found.remarks) == (list(range(19_560)), 80, ())
    with pytest.raises(InputError, match="4 numeric keys: 'tel', 'trl', 'lr', 'norm'"):
        files.read(str(logs / "gpt2.log"))


def test_a_trainers_state_with_evaluation_rows(logs):
    found = files.read(str(logs / "trainer_state.json"), "grad_norm")
    assert len(found.values) == len(found.steps) == 30
    assert np.isfinite(found.values).all() and not found.remarks
