"""`relutail simulate` and the three sweeps."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from relutail.cli import hosts
from relutail.cli.gate_options import Command, gate_options, parse
from relutail.cli.options import Json, Out, Overwrite
from relutail.cli.output import progress, warn

_BOTH = "sgd, linear-update or both, as a list. [default: both]"


@gate_options()
def simulate(
    samples: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Also write the raw sample.")
    ] = None,
    out: Out = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
    slurm: hosts.Slurm = False,
    coordinator: hosts.Coordinator = None,
    processes: hosts.Processes = None,
    process_id: hosts.ProcessId = None,
    **options: Any,
) -> None:
    """Train one cell of replicas and measure its tail."""
    with hosts.joined(slurm, coordinator, processes, process_id):
        _run("simulate", parse(options), samples, out, as_json, overwrite)


def _sweep_command(name: str, summary: str, **helps: str) -> Command:
    @gate_options(**helps)
    def command(
        out: Out = None,
        as_json: Json = False,
        overwrite: Overwrite = False,
        slurm: hosts.Slurm = False,
        coordinator: hosts.Coordinator = None,
        processes: hosts.Processes = None,
        process_id: hosts.ProcessId = None,
        **options: Any,
    ) -> None:
        with hosts.joined(slurm, coordinator, processes, process_id):
            _run(name, parse(options), None, out, as_json, overwrite)

    command.__doc__ = f"{summary}\n\n--d, --b, --lr and --algorithm take lists, as in --d 10,100."
    return command


sweep = _sweep_command("sweep", "Run every combination of d, b, step size and algorithm.")
sweep_dim = _sweep_command(
    "sweep-dim",
    "Sweep the dimension, as the paper does.",
    d="Dimensions. [default: 10,20,50,100,200,400,700,1000; mixture: 2,4,8,20,50,100]",
    lr="Step size η. [default: 0.005; mixture: 0.001]",
    algorithm=_BOTH,
)
sweep_batch = _sweep_command(
    "sweep-batch",
    "Sweep the batch size, as the paper does.",
    d="Dimension. [default: 100; mixture: 8]",
    b="Batch sizes. [default: 4,8,16,32,64,128,256,450,700; mixture: up to 128]",
    algorithm=_BOTH,
)


def _run(
    command: str,
    options: dict[str, Any],
    samples: Path | None,
    out: Path | None,
    as_json: bool,
    overwrite: bool,
) -> None:
    from relutail import devices
    from relutail.cli.report import open_folder, publish
    from relutail.gate.sweeps import paper_sweep
    from relutail.study import Study
    from relutail.tables.gate import warnings_of

    options = paper_sweep(command, options) if command.startswith("sweep-") else options
    study = Study(options, command == "simulate", samples or False)
    if not devices.is_leader():
        study.run(None, None, overwrite)
        return
    first = study.cells[0]
    fixed = {"simulate": ("d", "b"), "sweep-dim": ("b",), "sweep-batch": ("d",)}.get(command, ())
    name = "-".join([command, first.task, *(f"{key}{getattr(first, key)}" for key in fixed)])
    with open_folder(out, name, "gate", study.identity, overwrite) as folder:
        if folder.previous is not None:
            saved = int(folder.previous["finished"].sum())
            warn(f"Carrying on from {folder.path}; cells already saved: {saved:,}.")
        with progress(command) as report:
            result = study.run(folder, report, overwrite)
        everything = study.everything()
        publish(result, folder, as_json, saved=everything)
    if others := int(everything["finished"].sum()) - len(study.cells):
        warn(f"Those files also keep the folder's earlier cells: {others:,}.")
    if warnings := warnings_of(result):
        warn("\n".join(warnings) if as_json else "Some rows have a warning: see the notes.")
