"""`relutail estimate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from relutail.cli.options import Json, Out, Overwrite


def estimate(
    file: Annotated[
        str,
        Argument(
            metavar="FILE",
            help="A TensorBoard file or folder, CSV, JSON, JSON Lines, Parquet, key=value text, "
            ".npy or .npz; - for standard input.",
        ),
    ],
    column: Annotated[
        str | None,
        Option(metavar="NAME", help="A column, key, tag or array; or a position from 1."),
    ] = None,
    series: Annotated[
        bool | None,
        Option(
            help="The values are, or are not, in time order. [default: the data decide]",
            show_default=False,
        ),
    ] = None,
    skip: Annotated[int, Option(metavar="N", help="Leave out the first N values.")] = 0,
    counts: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of how often each value occurs.")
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
    encoding: Annotated[str, Option(metavar="NAME", help="Of a text file.")] = "utf-8",
    out: Out = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Find the tail index of your training log or sample, and whether it is a power law."""
    from relutail.api.estimate import of_data
    from relutail.readers import files
    from relutail.tails.estimation import check_options

    check_options(method, k, tail, series, skip)
    data = files.read(file, column, decimal, vectors, counts, encoding)
    tail_index = of_data(data, method, k, tail, series, skip)

    from relutail.cli.report import run_and_print
    from relutail.jobs import Finished

    name = "estimate-" + ("stdin" if file == "-" else Path(file).stem)
    run_and_print(Finished(tail_index.to_dataset()), name, out, overwrite, as_json)
