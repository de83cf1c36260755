"""Step columns: which one, restarts, other orders, several runs, and rows without a value."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relutail import InputError


def csv(**columns):
    return pd.DataFrame(columns).to_csv(index=False)


@pytest.mark.parametrize(
    "name",
    ["step", "Step", "global_step", "_step", "ITER", "iteration", "trainer/global_step", "epoch"],
)
def test_a_step_column_is_not_data(read, name):
    text = csv(**{name: [10, 20, 30]}, loss=[3.5, 1.5, 2.5])
    found = read(text)
    assert (found.values.tolist(), found.steps.tolist()) == ([3.5, 1.5, 2.5], [10, 20, 30])
    assert found.remarks == ("Read 'loss', the only column that can be the data.",)
    assert read(text, vectors=True).values.tolist() == [[3.5], [1.5], [2.5]]


def test_the_best_step_column_is_used(read):
    columns = {"epoch": [1, 2, 3], "_step": [4, 5, 6], "_runtime": [0.1, 0.2, 0.3], "x": 0.5}
    assert read(csv(**columns)).steps.tolist() == [4, 5, 6]
    assert read(csv(**columns, global_step=[7, 8, 9])).steps.tolist() == [7, 8, 9]
    assert read(csv(**columns, global_step=[7, None, 9])).steps.tolist() == [4, 5, 6]
    found = read(csv(epoch=[1, 1, 2], x=[4, 5, 6]))
    assert (found.values.tolist(), found.steps) == ([4, 5, 6], None)


def test_a_column_named_like_a_step_may_be_asked_for_or_be_all_there_is(read):
    assert read(csv(step=[5, 2, 5], x=0.5), column="step").values.tolist() == [5, 2, 5]
    assert read(csv(solver="a", iteration=[5, 2, 9, 5])).values.tolist() == [5, 2, 9, 5]


@pytest.mark.parametrize(
    "text", ['step,x\n900,4\n"1,000",5', "step;x\n900;4\n1.000;5", "step=900 x=4\nstep=1,000 x=5"]
)
def test_a_mark_in_a_step_is_for_thousands(read, text):
    assert read(text).steps.tolist() == [900, 1000]


def test_a_faulty_step_column_does_not_stop_the_reading(read):
    found = read("step,x\n1,4\n2,5\n3,6\nlast,7\n", column="x")
    assert (found.values.tolist(), found.steps) == ([4, 5, 6, 7], None)
    assert "'step' is missing or unclear" in found.remarks[0]


def test_a_chart_exported_from_wandb(read):
    header = ",".join(
        f'"run-1 - {key}{end}"' for key in ("_step", "loss") for end in ("", "__MIN", "__MAX")
    )
    text = f'"trainer/global_step",{header}\n"10","0","0","0","2.5","2.5","2.5"\n'
    for options in {}, {"column": "loss"}:
        found = read(text + '"20","1","1","1","1.5","1.5","1.5"', **options)
        assert (found.values.tolist(), found.steps.tolist()) == ([2.5, 1.5], [10, 20])
        assert (found.column, len(found.remarks)) == ("run-1 - loss", 1)
    assert "averages" in read(text + '"20","2","1","3","1.5","1","9"').remarks[1]


def test_the_end_of_a_name_must_fit_one_column(read):
    with pytest.raises(InputError, match=r"'train/loss', 'eval/loss'\. Give the whole name"):
        read("step,train/loss,eval/loss\n1,2,3\n", column="loss")


def test_a_restart_is_named_and_the_later_run_wins(read):
    found = read(csv(step=[*range(6), *range(3, 8)], x=[1] * 6 + [2] * 5), column="x")
    assert (found.values.tolist(), found.steps.tolist()) == ([1] * 3 + [2] * 5, list(range(8)))
    assert found.lines.tolist() == [2, 3, 4, 8, 9, 10, 11, 12]
    (remark,) = found.remarks
    assert "once, going back from step 5 to 3" in remark and "3 of 11" in remark


def test_a_restart_may_write_the_header_again(read):
    found = read(csv(step=range(6), x=1) + csv(step=range(4, 8), x=2))
    assert (found.values.tolist(), found.lines[-1]) == ([1] * 4 + [2] * 4, 12)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(21, 60)), max_size=5))
def test_any_restarts_leave_each_steps_last_value(read, restarts):
    steps = list(range(50))
    for back, length in restarts:
        steps += range(steps[-1] - back, steps[-1] - back + length)
    last = {step: row for row, step in enumerate(steps)}
    found = read("".join(f"step={step} x={row}\n" for row, step in enumerate(steps)))
    assert list(zip(found.steps, found.values, strict=True)) == sorted(last.items())


STEPS = np.arange(100)


@pytest.mark.parametrize(
    ("steps", "remark"),
    [
        (STEPS[::-1], "reversed"),
        (np.random.default_rng(0).permutation(100), "sorted"),
        (STEPS.repeat(4), "repeat both a step and its value were left out: 300"),
    ],
)
def test_other_orders_and_copies_lose_nothing(read, steps, remark):
    found = read(csv(step=steps, x=steps + 0.5), column="x")
    assert (found.values.tolist(), found.steps.tolist()) == ((STEPS + 0.5).tolist(), STEPS.tolist())
    assert remark in found.remarks[0]


def test_a_restart_in_an_export_that_is_newest_first(read):
    steps, x = [*range(20), *range(15, 30)], [1] * 20 + [2] * 15
    assert read(csv(step=steps[::-1], x=x[::-1])).values.tolist() == [1] * 15 + [2] * 15


@pytest.mark.parametrize(
    ("columns", "remark"),
    [
        ({"step": STEPS.repeat(2)}, "several values a step"),
        ({"step": np.tile(STEPS[:50], 4)}, "several values a step"),
        ({"step": np.tile(STEPS, 2), "seed": np.repeat([1, 2], 100)}, "2 values of 'seed'"),
        ({"step": STEPS.repeat(2), "run": ["a", "b"] * 100}, "2 values of 'run'"),
        ({"step": np.tile(STEPS, 2), "epoch": np.repeat([1, 2], 100)}, "again in each epoch"),
    ],
)
def test_several_runs_are_not_taken_for_restarts(read, columns, remark):
    found = read(csv(**columns, x=np.arange(200)), column="x")
    assert (found.values.tolist(), found.steps) == (list(range(200)), None)
    assert remark in found.remarks[0]


def test_different_quantities_in_one_column_are_refused(read):
    with pytest.raises(InputError, match="named in 'tag': 'loss', 'lr'"):
        read(csv(step=STEPS.repeat(2), tag=["loss", "lr"] * 100, value=np.arange(200)))


@pytest.mark.parametrize(
    ("cells", "values", "blank"),
    [
        ("1,,2,", [1, 2], 2),
        (",1,NA,2", [1, 2], 2),
        ("1,nan,,2,inf", [1, np.nan, 2, np.inf], 1),
        ("1,2,", [1, 2, np.nan], 0),
        ("1,,2,,", [1, 2, np.nan, np.nan], 1),
    ],
)
def test_unlogged_rows_are_left_out_but_a_divergence_is_not(read, cells, values, blank):
    found = read("step,x\n" + "".join(f"{at},{x}\n" for at, x in enumerate(cells.split(","))))
    np.testing.assert_array_equal(found.values, values)
    assert (found.blank, len(found.steps), len(found.lines)) == (blank, len(values), len(values))


def test_a_column_first_logged_late_is_listed_and_read(read):
    text = csv(step=range(700), loss=0.5, val=[None] * 699 + [2.5])
    assert read(text, column="val").steps.tolist() == [699]
    with pytest.raises(InputError, match="'loss', 'val'"):
        read(text)
