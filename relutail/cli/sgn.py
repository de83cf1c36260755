"""`relutail sgn`: the gradient-noise study."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from relutail.checks import InputError
from relutail.cli.options import Json, Out, Overwrite, Seed, parse_list
from relutail.cli.output import number, print_table, progress, say, warn

if TYPE_CHECKING:
    import xarray as xr

    from relutail.files.folder import ResultFolder
    from relutail.sgn.studies import Study

_CHECKPOINT = "checkpoint.npz"
_TESTS = "shapiro_p", "anderson_accept"
_COLUMNS = "step", "loss", "acc.", "κ", "from b", "b", "SW p", "AD", "flat α"
_KEY = """
SW p, AD: the mean Shapiro-Wilk p-value, and the share of directions that
  Anderson-Darling accepts. The control line is true Gaussian data.
κ: one example's excess kurtosis. It predicts Gaussian noise from batch size
  "from b" up.
flat α: block sums of the flattened noise, and (of Gaussian noise with the same
  variances). Both fall below 2 when coordinates differ in scale."""


def sgn(
    model: Annotated[str, Option(help="fc3, lenet, alexnet, vgg16 or resnet18.")] = "lenet",
    batch_norm: Annotated[bool, Option(help="Put BatchNorm after each hidden layer.")] = False,
    dataset: Annotated[
        str, Option(help="mnist-5k, mnist, cifar10, or your own .npz with arrays x and y.")
    ] = "mnist-5k",
    data_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="The official mnist or cifar10 files. [default: download]"),
    ] = None,
    examples: Annotated[int | None, Option(metavar="N", help="Use only the first N.")] = None,
    b: Annotated[int, Option(help="The batch size for training.")] = 256,
    probe_b: Annotated[
        str, Option(metavar="LIST", help="The batch sizes whose noise is tested.")
    ] = "32,256,4096",
    lr: Annotated[float, Option(help="The step size η.")] = 0.01,
    steps: Annotated[int, Option(help="Training steps; 0 probes the start only.")] = 1000,
    every: Annotated[int, Option(help="Steps between probes.")] = 100,
    minibatches: Annotated[int, Option(help="Noise vectors in each test.")] = 1000,
    directions: Annotated[int, Option(help="Random directions tested.")] = 1000,
    method: Annotated[
        str,
        Option(
            help="per-example is fast, and freezes BatchNorm while probing. minibatch is the "
            "paper's literal protocol, with BatchNorm in training mode."
        ),
    ] = "per-example",
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Test whether a network's gradient noise is Gaussian."""
    sizes = parse_list("probe_b", probe_b, int)

    from relutail.cli.report import open_folder, publish
    from relutail.sgn.studies import Study

    study = Study(
        model=model,
        batch_norm=batch_norm,
        dataset=dataset,
        data_dir=data_dir,
        examples=examples,
        b=b,
        probe_b=sizes,
        lr=lr,
        steps=steps,
        every=every,
        minibatches=minibatches,
        directions=directions,
        method=method,
        seed=seed,
    )
    name = f"sgn-{model}{'-bn' if batch_norm else ''}-{Path(dataset).stem[:40]}-{steps}"
    with open_folder(out, name, "sgn", study.config, overwrite) as folder:
        result = _run(study, folder)
        publish(result, folder, as_json)
    if "diverged_at" in result.attrs:
        raise InputError(
            f"Training diverged at step {result.attrs['diverged_at']}; the probes before it are "
            f"saved. Try an lr below {lr:g}."
        )


def _run(study: "Study", folder: "ResultFolder") -> "xr.Dataset":
    """Run what is left of the study, saving each probe as it ends."""
    previous, checkpoint = folder.previous, b""
    if previous is not None and previous.step.size:
        last = int(previous.step[-1])
        if last > study.steps:
            raise InputError(
                f"{folder.path} already holds this run up to step {last}. See it with `relutail "
                "show`, choose another --out, or pass --overwrite to replace it."
            )
        warn(f"Carrying on: the probes up to step {last} are already in {folder.path}")
        if (folder.path / _CHECKPOINT).is_file():
            checkpoint = (folder.path / _CHECKPOINT).read_bytes()
    with progress("Training and probing") as report:
        for result in study.run(previous, checkpoint, report):
            folder.save(result)
            if state := study.checkpoint():
                folder.write(_CHECKPOINT, state)
    return result


def display(result: "xr.Dataset") -> None:
    from relutail.files.results import config_of
    from relutail.tables.sgn import heading, rows

    say("\n".join(heading(result)) + "\n")
    table = rows(result)
    if table:
        lines = [_cells(row, first=row["b"] == table[0]["b"]) for row in table]
        control = (float(result[f"control_{name}"].mean()) for name in _TESTS)
        lines.append(["control", *[""] * 5, *map(number, control), ""])
        print_table(_COLUMNS, lines)
        say(_KEY)
    for note in dict.fromkeys(note for row in table for note in row["notes"]):
        steps = list(dict.fromkeys(str(row["step"]) for row in table if note in row["notes"]))
        where = f"Step {', '.join(steps)}" if len(steps) < result.step.size else "Every step"
        say(f"{where}: {note}")
    last, planned = table[-1]["step"] if table else 0, config_of(result)["steps"]
    if "diverged_at" in result.attrs:
        say(f"Training diverged at step {result.attrs['diverged_at']}.")
    elif last < planned:
        say(f"Unfinished: step {last} of {planned}. The same command carries on.")


def _cells(row: dict[str, Any], first: bool) -> list[str]:
    """A line of the table. What a probe's batch sizes share is on the first of its lines."""
    shared = [
        str(row["step"]),
        number(row["loss"], ".3f" if row["loss"] < 100 else ".0f"),
        number(row["accuracy"]),
        number(row["kurtosis"], "z.1f"),
        number(row["gaussian_b"], "d"),
    ]
    return [
        *(shared if first else [""] * len(shared)),
        str(row["b"]),
        *(number(row[name]) for name in _TESTS),
        f"{number(row['flat_alpha'])} ({number(row['flat_alpha_control'])})",
    ]
