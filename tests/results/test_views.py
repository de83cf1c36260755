"""Tables and figures of whole results, and of what users make of them with xarray."""

import json
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import relutail
from relutail.results import views

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = {"b": 2, "replicas": 16, "steps": 12}
BOTH = ["sgd", "linear-update"]


@pytest.fixture(scope="module")
def seeds():
    return relutail.sweep(d=[3, 9, 27], algorithm=BOTH, seed=[0, 1, 2], **TINY)


def drawn(result, panel):
    (ax,) = relutail.plot(result, panel).axes
    return ax, {line.get_label(): line for line in ax.lines}


def band(ax):
    """The lowest and highest points of the first band, at each x."""
    x, y = ax.collections[0].get_paths()[0].vertices.T
    return np.array([[y[x == at].min(), y[x == at].max()] for at in np.unique(x)]).T


@pytest.mark.parametrize("field", ["alpha", "alpha_centred"])
def test_a_panel_draws_its_own_field(seeds, field):
    one = seeds.sel(seed=1)
    ax, lines = drawn(one, field)
    for algorithm, label in zip(
        BOTH, ("sgd", "linear-update\n(the paper's Algorithm 1)"), strict=True
    ):
        assert lines[label].get_xdata().tolist() == [3, 9, 27]
        expected = one[field].sel(algorithm=algorithm).values.ravel()
        np.testing.assert_array_equal(lines[label].get_ydata(), expected)
    if field == "alpha":
        ends = [one[name].values[0].ravel() for name in ("alpha_low", "alpha_high")]
        np.testing.assert_array_equal(band(ax), ends)


def test_the_convergence_panel_draws_every_cells_curve(seeds):
    ax, _ = drawn(seeds, "log10_error")
    curves = [segment[:, 1] for segment in ax.collections[0].get_segments()]
    np.testing.assert_array_equal(curves, seeds.curve_log10_error.values.reshape(18, -1))


def test_one_cell_shows_its_alpha(seeds):
    cell = seeds.sel(algorithm="sgd", d=9, seed=2)
    ax, _ = drawn(cell, "alpha")
    assert ax.lines[0].get_ydata()[0] == cell.alpha.item()
    assert "d = 9" in ax.figure.get_suptitle() and "seed = 2" in ax.figure.get_suptitle()


def test_seeds_make_a_mean_and_a_range(seeds):
    ax, lines = drawn(seeds, "alpha")
    alpha = seeds.alpha.sel(algorithm="sgd").squeeze()
    np.testing.assert_allclose(lines["sgd"].get_ydata(), alpha.mean("seed"))
    np.testing.assert_array_equal(band(ax), [alpha.min("seed"), alpha.max("seed")])
    assert "3 seeds" in ax.get_title()


@pytest.mark.parametrize("kind", ["gate", "simulate", "estimate", "predict", "sgn"])
def test_every_panel_goes_into_the_users_axes_and_leaves_their_style(kind):
    result = relutail.load(FIXTURES / f"{kind}-v1")
    with pytest.raises(relutail.InputError, match="panel must be one of") as refusal:
        relutail.plot(result, "nothing")
    panels = str(refusal.value).split("one of ")[1].split(";")[0].split(", ")
    style = {"axes.prop_cycle": mpl.cycler(color=["#123456", "#654321"]), "axes.titlesize": 17}
    with mpl.rc_context(style):
        before = dict(mpl.rcParams)
        axes = Figure().subplots(len(panels))
        for panel, ax in zip(panels, axes, strict=True):
            assert relutail.plot(result, panel=panel, ax=ax) is ax
            assert ax.has_data() and ax.spines["top"].get_visible()
            assert ax.title.get_fontsize() == 17
        for ax in axes[0], relutail.plot(result).axes[0]:
            assert ax.lines[0].get_color() == "#123456"
        assert dict(mpl.rcParams) == before
    assert axes[0].figure.get_suptitle() == ""


def test_a_selection_keeps_its_own_numbers(seeds):
    for part in (
        seeds.sel(d=9),
        seeds.sel(d=[27, 3], seed=2).transpose(),
        seeds.squeeze(drop=True),
        seeds.isel(step=-1),
        seeds.where(seeds.alpha > seeds.alpha.median()),
    ):
        table = relutail.table(part)
        assert len(table) == part.alpha.count()
        for row in table.itertuples():
            assert row.alpha == seeds.alpha.sel(algorithm=row.algorithm, d=row.d, seed=row.seed)
        assert set(table.lr) == {0.005} and set(table.steps) == {12}
        assert "16 replicas" in relutail.plot(part).get_suptitle()
        assert f"{table.alpha[0]:.3f}" in views.to_html(part)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda grid: grid.mean("seed", keep_attrs=True), "as one does in a mean"),
        (lambda grid: grid.mean("seed", keep_attrs=False), "lost its attributes"),
        (lambda grid: grid[["alpha"]], "choice of variables"),
        (lambda grid: grid.alpha, "not a relutail result"),
        (lambda grid: grid.sel(d=9, drop=True), "which d each cell has"),
        (lambda grid: grid.isel(d=[]), "empty"),
        (lambda grid: grid.where(grid.alpha < 0), "empty"),
        (lambda grid: xr.concat([grid, grid], "run"), "assign_coords"),
    ],
)
def test_what_cannot_be_shown_rightly_is_refused(seeds, change, cause):
    for view in relutail.plot, relutail.table:
        with pytest.raises(relutail.InputError, match=cause):
            view(change(seeds))


def test_joined_runs_claim_nothing_from_the_first_runs_configuration():
    runs = [relutail.sweep(d=[3, 9], seed=s, **TINY | {"steps": s}) for s in (12, 13)]
    joined = xr.concat(
        [run.expand_dims(seed=[s]) for run, s in zip(runs, (12, 13), strict=True)],
        "seed",
        join="outer",
    )
    title = relutail.plot(joined).get_suptitle()
    assert title.startswith("Several results") and "steps" not in title
    table = relutail.table(joined)
    assert "steps" not in table
    assert table.query("seed == 13").alpha.tolist() == runs[1].alpha.values.ravel().tolist()


def test_runs_joined_at_the_same_labels_claim_nothing_either():
    runs = [relutail.sweep(d=[3, 9], **TINY | {"steps": steps}) for steps in (12, 13)]
    table = relutail.table(xr.concat(runs, "lr", join="outer"))
    assert "steps" not in table
    assert table.alpha.tolist() == [alpha for run in runs for alpha in run.alpha.values.ravel()]


def test_selections_from_the_other_kinds():
    study, theory, tail = (
        relutail.load(FIXTURES / f"{k}-v1") for k in ("sgn", "predict", "estimate")
    )
    (row,) = relutail.table(study.sel(step=500, b=32)).itertuples()
    assert (row.step, row.b, row.train_b) == (500, 32, 256)
    assert row.shapiro_p == study.shapiro_p.sel(step=500, b=32)
    assert relutail.table(theory.sel(lr=0.6)).alpha.item() == theory.alpha.sel(lr=0.6).item()
    assert relutail.table(tail.sel(estimator="hill")).k.item() == 200
    for whole, part in (study, {"step": 500, "b": 32}), (theory, {"lr": 0.6}), (tail, {}):
        assert relutail.plot(whole.sel(part)).axes
        with pytest.raises(relutail.InputError, match="joined along run"):
            relutail.plot(xr.concat([whole, whole], "run"))


def test_notes_carry_their_kind_and_those_of_format_1_get_theirs():
    run = relutail.load(FIXTURES / "simulate-v1")
    (row,) = json.loads(views.to_json(run))["rows"]
    assert row["note_kinds"] == ["warning", "remark", "absent", "absent"]
    assert row["notes"][0].startswith("Warning: The run has not converged")


def test_a_notebooks_table_escapes_text():
    run = relutail.load(FIXTURES / "simulate-v1")
    run["device"] = "<script>"
    assert "<script>" not in views.to_html(run) and "&lt;script&gt;" in views.to_html(run)
