"""The end of every command: save the result with its table and figure, and print it."""

import hashlib
import json
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import xarray as xr

from relutail import tables
from relutail.cli.output import warn
from relutail.files.folder import ResultFolder
from relutail.outputs import save_all


def open_folder(
    out: Path | None, name: str, kind: str, config: dict[str, Any], overwrite: bool
) -> ResultFolder:
    """The folder `out`, or by default one that only this configuration is named after."""
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:6]
    readable = re.sub(r"[^\w.]+", "-", name).strip("-.")[:80]
    return ResultFolder(out or Path("results", f"{readable}-{digest}"), kind, config, overwrite)


def publish(
    result: xr.Dataset, folder: ResultFolder, as_json: bool, saved: xr.Dataset | None = None
) -> None:
    """Print `result` and save it, or instead `saved` where the folder holds more than was asked."""
    try:
        save_all(result if saved is None else saved, folder)
    finally:  # a full disk must not also cost the user the sight of the numbers
        print_result(result, as_json)
    warn(f"Saved result.nc, table.csv and figure.png in {folder.path}")


def print_result(result: xr.Dataset, as_json: bool) -> None:
    if as_json:
        print(tables.to_json(result))
    else:
        import_module(f"relutail.cli.{result.attrs['kind']}").display(result)
