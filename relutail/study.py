"""Cells into one labelled result, saving each as it ends and computing only those not yet saved."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import xarray as xr

from relutail import devices
from relutail.checks import InputError, is_list
from relutail.files.folder import ResultFolder
from relutail.files.results import stamp
from relutail.files.samples import check_samples_file, write_samples
from relutail.gate import plan, runner
from relutail.gate.cell import Cell
from relutail.gate.replicas import check_memory
from relutail.gate.sweeps import SWEPT, make_cells
from relutail.measure.row import measure
from relutail.measure.samples import raw_sample
from relutail.tables.gate import Key, Record, assemble, records_of

Progress = Callable[[float, float], None]


class Study:
    """A checked request for a sweep, or for a `single` cell and perhaps its `samples`."""

    def __init__(self, options: dict[str, Any], single: bool, samples: bool | Path = False) -> None:
        for name in SWEPT:
            if single and is_list(options.get(name)):
                raise InputError(f"simulate takes one value of {name}. Use sweep for several.")
        self.cells, self.single, self.samples = make_cells(options), single, samples
        for cell in self.cells:
            check_memory(cell, bool(samples))
        settings = {field.name: getattr(self.cells[0], field.name) for field in fields(Cell)}
        self._has_code = callable(settings["inputs"]) or settings["optimizer"] is not None
        # What two runs must share to share a folder. Sweeps may differ in their swept values.
        self.identity = {"command": "simulate" if single else "sweep"} | {
            name: value if isinstance(value, str | int | float | None) else "custom"
            for name, value in settings.items()
            if single or name not in SWEPT
        }
        self._saved: dict[Key, Record] = {}

    def run(
        self, folder: ResultFolder | None, progress: Progress | None, overwrite: bool
    ) -> xr.Dataset:
        """The result for the cells that were asked for."""
        if isinstance(self.samples, Path) and devices.is_leader():
            check_samples_file(self.samples, self.identity, overwrite)
        self._resume(folder)
        missing = self._missing()
        total, done, sample = sum(map(plan.work, missing)), 0.0, xr.Dataset()

        def advanced(work: float) -> None:
            nonlocal done
            done += work
            if progress:
                progress(done, total)

        for replicas in runner.run(missing, bool(self.samples), advanced):
            record = measure(replicas)
            record.values["device"] = devices.describe_devices()
            self._saved[_key(replicas.cell)] = record
            if folder:
                folder.save(self.everything())
            if self.samples:
                sample = raw_sample(replicas)
            del replicas  # it can fill the memory that the next cell needs
        if isinstance(self.samples, Path) and devices.is_leader():
            write_samples(self.samples, sample, self.identity)
        asked = {key: self._saved[key] for key in map(_key, self.cells)}
        result = self._label(asked)
        return result.assign(sample) if self.samples is True else result

    def everything(self) -> xr.Dataset:
        """The result to save: those cells, and any others that the folder held."""
        return self._label(self._saved)

    def _resume(self, folder: ResultFolder | None) -> None:
        if folder is not None and folder.previous is not None:
            if self._has_code:
                raise InputError(
                    f"{folder.path} holds a result, and there is no telling whether it used the "
                    "same sampler and optimizer. Choose another out, or pass overwrite=True."
                )
            self._saved = records_of(folder.previous)
        request = (self.identity, list(map(_key, self.cells)), bool(self.samples))
        leaders_request, self._saved = devices.from_leader((request, self._saved))
        if request != leaders_request:
            raise InputError("The processes were given different options. Give all the same.")

    def _missing(self) -> list[Cell]:
        return [cell for cell in self.cells if self.samples or _key(cell) not in self._saved]

    def _label(self, records: dict[Key, Record]) -> xr.Dataset:
        grid = assemble(records)
        config = {name: grid[name].values.tolist() for name in SWEPT} | self.identity
        device = "; ".join(dict.fromkeys(record.values["device"] for record in records.values()))
        return stamp(grid.squeeze(SWEPT) if self.single else grid, "gate", config, device)


def _key(cell: Cell) -> Key:
    return cell.algorithm, cell.lr, cell.b, cell.d
