"""A gate result: records of cells into one labelled Dataset, and back out as rows."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from relutail.files.results import config_of

AXES = ("algorithm", "lr", "b", "d")
WARNING = "Warning: "  # opens each note that makes a row's numbers unsafe to use
NULL = " is null."  # ends each note on a field that the task never has
Key = tuple[str, float, int, int]

# Each variable's description, and what it holds when it is undefined.
_VARIABLES: dict[str, tuple[str, Any]] = {
    "engine": ("engine", ""),
    "alpha": ("block-sum α", np.nan),
    "alpha_low": ("lower end of its 95% interval", np.nan),
    "alpha_high": ("upper end of its 95% interval", np.nan),
    "alpha_centred": ("block-sum α of the centred sample", np.nan),
    "drift": ("‖mean X‖² / mean ‖X‖²", np.nan),
    "log10_error": ("log₁₀ of the median last ‖w − w*‖", np.nan),
    "diverged": ("replicas that diverged", 0),
    "verdict": ("whether there is a power tail", ""),
    "reason": ("reason for the verdict", ""),
    "alpha_tail": ("measured tail index", np.nan),
    "alpha_tail_low": ("lower end of its 95% interval", np.nan),
    "alpha_tail_high": ("upper end of its 95% interval", np.nan),
    "alpha_theory": ("predicted tail index", np.nan),
    "weight_norm": ("median last ‖w‖, in the mixture", np.nan),
    "regression_risk": ("median last regression risk, in the mixture", np.nan),
    "classification_error": ("median last classification error, in the mixture", np.nan),
    "device": ("device", ""),
    "notes": ("notes, one a line", ""),
}


class Record(NamedTuple):
    """One finished cell."""

    values: dict[str, Any]
    curve: dict[str, np.ndarray]  # `step`, and what was measured at each


def assemble(records: dict[Key, Record]) -> xr.Dataset:
    """The smallest grid that holds the records. `finished` marks the cells that have one."""
    axes: list[list[Any]] = [
        sorted({key[i] for key in records}, reverse=i == 0) for i in range(len(AXES))
    ]
    shape = tuple(map(len, axes))
    arrays = {
        name: np.full(shape, blank, object if blank == "" else None)
        for name, (_, blank) in _VARIABLES.items()
    }
    example = next(iter(records.values())).curve
    step = example["step"]
    curves = {name: np.full((*shape, len(step)), np.nan) for name in example if name != "step"}
    finished = np.zeros(shape, bool)
    for key, (values, curve) in records.items():
        place = tuple(axis.index(value) for axis, value in zip(axes, key, strict=True))
        finished[place] = True
        for name, value in (values | {"notes": "\n".join(values["notes"])}).items():
            if name in arrays and value is not None:
                arrays[name][place] = value
        for name, array in curves.items():
            array[place] = curve[name]
    return xr.Dataset(
        {name: (AXES, array, {"long_name": _VARIABLES[name][0]}) for name, array in arrays.items()}
        | {f"curve_{name}": ((*AXES, "step"), array, {}) for name, array in curves.items()}
        | {"finished": (AXES, finished, {})},
        dict(zip(AXES, axes, strict=True)) | {"step": step},
    )


def records_of(result: xr.Dataset) -> dict[Key, Record]:
    """The finished cells of a result, or of any selection from one."""
    grid = result.drop_dims(["replica", "coordinate"], errors="ignore")
    grid = grid.expand_dims([axis for axis in AXES if axis not in grid.dims]).transpose(*AXES, ...)
    arrays = {str(name): grid[name].values for name in grid.variables}
    records = {}
    for place in map(tuple, np.argwhere(arrays["finished"])):
        key = tuple(arrays[axis].item(i) for axis, i in zip(AXES, place, strict=True))
        values = {name: arrays[name].item(place) for name in _VARIABLES}
        curve = {name[6:]: arrays[name][place] for name in arrays if name.startswith("curve_")}
        notes = values["notes"].splitlines()
        records[key] = Record(values | {"notes": notes}, {"step": arrays["step"]} | curve)
    return records


def rows(result: xr.Dataset) -> list[dict[str, Any]]:
    task = config_of(result)["task"]
    return [
        {"task": task, "algorithm": algorithm, "engine": None, "d": d, "b": b, "lr": lr} | values
        for (algorithm, lr, b, d), (values, _) in records_of(result).items()
    ]


def document(result: xr.Dataset) -> dict[str, Any]:
    found: dict[str, Any] = {"rows": rows(result)}
    if result["finished"].ndim == 0:
        (record,) = records_of(result).values()
        found["curve"] = {name: values.tolist() for name, values in record.curve.items()}
    return found


def warnings_of(result: xr.Dataset) -> list[str]:
    notes = (note for text in result["notes"].values.ravel() for note in text.splitlines())
    return list(dict.fromkeys(note for note in notes if note.startswith(WARNING)))
