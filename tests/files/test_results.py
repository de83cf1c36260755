import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import relutail
from relutail import tables
from relutail.files.folder import ResultFolder
from relutail.files.results import KINDS, encode, stamp

FIXTURES = Path(__file__).parents[1] / "fixtures"


def result(values=(1.5, np.nan), seed=0):
    dataset = xr.Dataset({"alpha": ("cell", np.array(values, float)), "notes": "α is ‖fine‖"})
    return stamp(dataset, "gate", {"seed": seed}, "cpu")


def assert_holds(document, promised):
    """A later release may add fields, but keeps each with its value."""
    if isinstance(promised, dict):
        for name, value in promised.items():
            assert_holds(document[name], value)
    elif isinstance(promised, list):
        for item, value in zip(document, promised, strict=True):
            assert_holds(item, value)
    else:
        assert document == promised


@settings(max_examples=20)
@given(st.lists(st.floats(), min_size=1, max_size=5))
def test_results_come_back_whole(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("saved") / "result.nc"
    path.write_bytes(encode(result(values)))
    xr.testing.assert_identical(relutail.load(path), result(values))


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("*-v1")), ids=lambda path: path.name)
def test_results_of_format_1_open_whole(folder):
    """These files are a promise to users. Never write them again."""
    saved = relutail.load(folder)
    stored = xr.load_dataset(folder / "result.nc", engine="h5netcdf")
    xr.testing.assert_equal(saved[list(stored)], stored)
    promised = json.loads((folder / "document.json").read_text("utf-8"))
    assert_holds(json.loads(tables.to_json(saved)), promised)
    assert len(tables.to_csv(saved).splitlines()) > 1
    assert relutail.plot(saved).axes


def test_every_kind_has_a_fixture():
    assert {relutail.load(folder).attrs["kind"] for folder in FIXTURES.glob("*-v1")} == set(KINDS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"d,b\n1,2\n", "not a relutail result"),
        (lambda data: data.replace(np.float64(1.5).tobytes(), bytes(8)), "checksum"),
        (lambda data: encode(result().assign_attrs(format_version=2)), "Upgrade relutail"),
        (lambda data: encode(result().drop_attrs()), "not a relutail result"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, damage, cause):
    (tmp_path / "result.nc").write_bytes(damage(encode(result())))
    with pytest.raises(relutail.InputError, match=cause):
        relutail.load(tmp_path)


def test_another_runs_result_is_kept_unless_overwritten(tmp_path):
    with ResultFolder(tmp_path, "gate", {"seed": 0}) as folder:
        folder.save(result())
    with (
        pytest.raises(relutail.InputError, match="seed is 0 there, 1 here"),
        ResultFolder(tmp_path, "gate", {"seed": 1}),
    ):
        pass
    with ResultFolder(tmp_path, "gate", {"seed": 0}) as folder:
        xr.testing.assert_identical(folder.previous, result())
    with ResultFolder(tmp_path, "gate", {"seed": 1}, overwrite=True) as folder:
        assert folder.previous is None


def test_a_full_disk_leaves_the_last_result(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with ResultFolder(tmp_path, "gate", {"seed": 0}) as folder:
        folder.save(result())
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(relutail.InputError, match="No space left"):
            folder.save(result([7.0]))
    xr.testing.assert_identical(relutail.load(tmp_path), result())
    assert not list(tmp_path.glob("*.partial"))
