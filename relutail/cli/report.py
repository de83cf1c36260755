"""The end of every command: run its job in its folder, and print the result."""

import re
from functools import partial
from pathlib import Path

import xarray as xr

from relutail import jobs
from relutail.cli.output import print_table, say, warn
from relutail.options import Saving
from relutail.results import views
from relutail.results.kind import Table


def default_folder(job: jobs.Job, name: str) -> Path:
    """One that only this job is named after."""
    readable = re.sub(r"[^\w.]+", "-", name).strip("-.")[:80]
    return Path("results", f"{readable}-{jobs.digest(job.identity)[:6]}")


def run_and_print(
    job: jobs.Job, name: str, out: Path | None, overwrite: bool, as_json: bool
) -> xr.Dataset:
    out = out or default_folder(job, name)
    show = partial(print_result, as_json=as_json)
    result = jobs.run(job, Saving(out=out, overwrite=overwrite), lambda n: warn(str(n)), show)
    warn(f"Saved result.nc, table.csv and figure.png in {out}")
    return result


def print_result(result: xr.Dataset, as_json: bool) -> None:
    if as_json:
        print(views.to_json(result), flush=True)
        return
    for part in views.summary(result):
        print_table(*part) if isinstance(part, Table) else say(part)
