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
    from relutail.cli.report import print_result, publish
    from relutail.files.folder import ResultFolder, write_whole
    from relutail.files.results import RESULT_FILE, config_of, load
    from relutail.plots import plot
    from relutail.plots.style import to_png

    saved = load(result)
    if out is not None:
        with ResultFolder(out, saved.attrs["kind"], config_of(saved), overwrite) as folder:
            if folder.previous is not None and not folder.previous.equals(saved):
                raise InputError(f"{out} holds another result. Pass --overwrite to replace it.")
            publish(saved, folder, as_json)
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
