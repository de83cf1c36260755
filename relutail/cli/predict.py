"""`relutail predict`."""

import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from relutail.cli.gate_options import LISTS, gate_options, parse
from relutail.cli.options import Json, Out, Overwrite
from relutail.cli.output import Footnotes, number, print_table, progress, say

if TYPE_CHECKING:
    import xarray as xr


@gate_options(
    [*LISTS, "task", "noise", "teacher_norm", "theta", "inputs", "momentum", "seed"],
    task="noisy or regression. [default: noisy]",
)
def predict(
    method: Annotated[str, Option(metavar="NAME", help="auto, quadrature or particles.")] = "auto",
    out: Out = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Predict the tail index from theory.

    --d, --b, --lr and --algorithm take lists, as in --lr 0.5,0.6.
    """
    from relutail.cli.report import open_folder, publish
    from relutail.forecast import Request

    request = Request(parse(options), method)
    first = request.cells[0]
    name = f"predict-{first.task}-d{first.d}-b{first.b}"
    with open_folder(out, name, "predict", request.config, overwrite) as folder:
        with progress("predict") as report:
            result = request.label(request.run(report))
        publish(result, folder, as_json)


def display(result: "xr.Dataset") -> None:
    from relutail.tables.predict import rows

    everything, notes = rows(result), Footnotes()
    for algorithm in dict.fromkeys(row["algorithm"] for row in everything):
        say(f"Task {everything[0]['task']}, {algorithm}")
        print_table(
            ["d", "b", "lr", "alpha", "Lyapunov", "alpha = 2\nat lr", "diverges\nat lr", "notes"],
            [
                [
                    *(f"{row[name]:.10g}" for name in ("d", "b", "lr")),
                    _alpha(row),
                    number(row["lyapunov"], ".3g"),
                    *(_step_size(row, name) for name in ("lr_infinite_variance", "lr_diverges")),
                    notes.marks(row["notes"]),
                ]
                for row in everything
                if row["algorithm"] == algorithm
            ],
        )
        say()
    notes.print()


def _alpha(row: dict[str, Any]) -> str:
    if math.isfinite(row["alpha_above"]):
        return f"above {row['alpha_above']:g}"
    if math.isfinite(row["alpha_error"]):
        return f"{row['alpha']:.3f} ± {row['alpha_error']:.3f}"
    return "diverges" if row["lyapunov"] >= 0 else number(row["alpha"], ".4f")


def _step_size(row: dict[str, Any], name: str) -> str:
    """To the digits that its standard error leaves."""
    relative = row[f"{name}_error"] / row[name]
    digits = min(6, 1 + int(-math.log10(relative))) if 0 < relative < 1 else 6
    return number(row[name], f".{digits}g")
