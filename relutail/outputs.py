"""The three files that a finished run leaves in its folder."""

import xarray as xr

from relutail import tables
from relutail.files.folder import ResultFolder


def save_all(result: xr.Dataset, folder: ResultFolder) -> None:
    from relutail.plots import plot  # Matplotlib is slow to import, and many runs save nothing
    from relutail.plots.style import to_png

    folder.save(result)
    folder.write("table.csv", tables.to_csv(result).encode())
    folder.write("figure.png", to_png(plot(result)))
