"""Results as JSON documents and CSV tables. Each kind of result has a module of its name."""

import csv
import io
import json
import math
from importlib import import_module
from typing import Any

import xarray as xr


def to_json(result: xr.Dataset) -> str:
    """Strict JSON, with null for what is undefined."""
    document = import_module(f"{__name__}.{result.attrs['kind']}").document(result)
    return json.dumps(_defined(document), indent=2, allow_nan=False)


def to_csv(result: xr.Dataset) -> str:
    rows = _defined(import_module(f"{__name__}.{result.attrs['kind']}").rows(result))
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _csv_cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _defined(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _defined(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_defined(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_cell(value: Any) -> Any:
    value = " ".join(value) if isinstance(value, list) else value
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
