"""The result of `simulate` and the sweeps."""

from relutail.results.gate import cells, figure, summary
from relutail.results.kind import Kind

KIND = Kind(
    fields=(*cells.FIELDS, "finished"),
    rows=cells.rows,
    document=cells.document,
    summary=summary.summary,
    drawing=figure.drawing,
    options=cells.options,
    upgrade=cells.upgrade,
    unpack=cells.unpack,
)
