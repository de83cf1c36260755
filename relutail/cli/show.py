"""`relutail show`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from relutail.checks import InputError
from relutail.cli.options import Json, Overwrite
from relutail.cli.output import warn


def show(
    result: Annotated[Path, Argument(metavar="RESULT", help="A result.nc, or its folder.")],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Copy the result, table and figure to this folder."),
    ] = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Show a saved result again, computing nothing."""
    from relutail.cli.report import print_result, run_and_print
    from relutail.jobs import Copy
    from relutail.results.folder import write_whole
    from relutail.results.format import RESULT_FILE
    from relutail.results.style import to_png
    from relutail.results.views import as_stored, plot

    saved = as_stored(result)
    if out is not None:
        run_and_print(Copy(saved), "", out, overwrite, as_json)
        return
    print_result(saved, as_json)
    file = result / RESULT_FILE if result.is_dir() else result
    figure = file.with_name("figure.png") if file.name == RESULT_FILE else file.with_suffix(".png")
    if file.name != RESULT_FILE and figure.exists() and not overwrite:
        warn(f"{figure} is already there, and was kept. Pass --overwrite to draw the figure in it.")
        return
    try:
        write_whole(figure, lambda stream: stream.write(to_png(plot(saved))))
        warn(f"The figure is {figure}")
    except InputError:
        warn(f"Cannot write {figure}. Pass --out to put the figure elsewhere.")
