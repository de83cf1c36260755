"""`relutail estimate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from relutail.cli.options import Json, Out, Overwrite
from relutail.cli.output import warn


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
    from relutail.api.estimate import estimate
    from relutail.readers import files
    from relutail.tails.estimation import check_options

    check_options(method, k, tail)
    found = files.read(file, column, decimal, vectors)
    for remark in found.remarks:
        warn(remark)
    tail_index = estimate(found.values, method, k, tail)

    from relutail.cli.report import run_and_print
    from relutail.jobs import Finished

    name = "estimate-" + ("stdin" if file == "-" else Path(file).stem)
    run_and_print(Finished(tail_index.to_dataset()), name, out, overwrite, as_json)
