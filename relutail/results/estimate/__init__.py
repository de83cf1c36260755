"""The result of `estimate`: its numbers for each method, and thinned curves for its figure."""

from relutail.results.estimate import figure, record, summary
from relutail.results.estimate.record import result_of
from relutail.results.format import config_of
from relutail.results.kind import Kind

__all__ = ["KIND", "result_of"]

KIND = Kind(
    fields=record.FIELDS,
    rows=record.rows,
    document=record.document,
    summary=summary.summary,
    drawing=figure.drawing,
    options=lambda result: {"tail": config_of(result)["tail"]},
    dimensions=record.DIMENSIONS,
    upgrade=record.upgrade,
)
