"""`relutail estimate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from relutail.cli.options import Json, Out, Overwrite
from relutail.cli.output import print_table, say, warn

if TYPE_CHECKING:
    import xarray as xr


def estimate(
    file: Annotated[
        str, Argument(metavar="FILE", help="Text, CSV, TSV, .npy or .npz; - for standard input.")
    ],
    column: Annotated[
        str | None,
        Option(metavar="NAME", help="A column's name or position from 1, or an array of an .npz."),
    ] = None,
    method: Annotated[
        str,
        Option(
            metavar="NAME",
            help="auto, hill, reduced-bias, moment, gpd, discrete, stable or block-sum.",
        ),
    ] = "auto",
    k: Annotated[
        int | None, Option(help="How many of the largest values to use. [default: automatic]")
    ] = None,
    tail: Annotated[
        str, Option(metavar="SIDE", help="For signed data: both, right or left.")
    ] = "both",
    vectors: Annotated[
        bool, Option("--vectors", help="Each row of the table is a vector; measure its norm.")
    ] = False,
    decimal: Annotated[
        str | None, Option(metavar="MARK", help="The decimal mark, . or , where it is ambiguous.")
    ] = None,
    out: Out = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Find your data's tail index, and whether it is a power law."""
    from relutail.files import data
    from relutail.files.data_numbers import quoted
    from relutail.tails import estimation

    estimation.check_options(method, k, tail)
    found = data.read(file, column, decimal, vectors)
    if found.column is not None and column is None:
        warn(f"Read {quoted(found.column)}, the only numbers in the file.")
    for remark in found.remarks:
        warn(remark)
    tail_index = estimation.estimate(found.values, method, k, tail)

    from relutail.cli.report import open_folder, publish
    from relutail.files.results import config_of

    result = tail_index.to_dataset()
    name = "estimate-" + ("stdin" if file == "-" else Path(file).stem)
    with open_folder(out, name, "estimate", config_of(result), overwrite) as folder:
        publish(result, folder, as_json)


def display(result: "xr.Dataset") -> None:
    from relutail.tables.estimate import document
    from relutail.tails.wording import describe, headline

    found = document(result)
    for line in (headline(found), found["reason"], *found["notes"]):
        say(line)
    fits = found["estimates"]
    if all(fit["alpha"] is None for fit in fits.values()):
        return
    say()
    if found["verdict"] != "power-law":
        say("What each method reads if a power tail is assumed:")
    print_table(
        ("method", "α", "95% interval", "k"), [(name, *describe(fit)) for name, fit in fits.items()]
    )
    say()
    for name, fit in fits.items():
        if fit["note"] and fit["note"] not in found["notes"]:
            say(f"{name}: {fit['note']}")
    say("stable and block-sum hold for stable laws only. Only auto allows for bias.")
