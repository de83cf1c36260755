"""The result of `model.simulate`."""

from relutail.results.kind import Kind
from relutail.results.model_simulate import figure, record, summary

KIND = Kind(
    fields=(*record.FIELDS, *(f"layer_{name}" for name in record.LAYER_FIELDS), "layer"),
    rows=record.rows,
    document=record.document,
    summary=summary.summary,
    drawing=figure.drawing,
    options=record.options,
    dimensions=("layer", "step", "survival_point", "replica", "coordinate"),
)
