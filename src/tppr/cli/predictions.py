"""Predictions as lines of text. One row for each image and class."""

from rich.cells import cell_len, set_cell_size

import tppr
from tppr.cli.display import print_result
from tppr.core.text import csv_text, printable, to_cell


def print_predictions(predictions: "list[tppr.Prediction]", style: str) -> None:
    if style == "table":
        _print_columns(predictions)
    elif style == "csv":
        _print_csv(predictions)
    else:
        print_result([prediction.as_json() for prediction in predictions], style)


def _print_columns(predictions: "list[tppr.Prediction]") -> None:
    """A rich table of ten thousand rows takes seconds and cuts long paths."""
    labels = [printable(_label(found)) for found in predictions]
    width, rejects = max(map(cell_len, {"label", *labels})), predictions[0].reject is not None
    print(f"{'label':<{width}}  score  {'defect score  ' * rejects}path")
    for label, found in zip(labels, predictions, strict=True):
        verdict = ""
        if rejects:
            verdict = f"{found.defect_score:5.2f} {'reject' if found.reject else 'pass':6}  "
        notes = "  (unlike all that were taught)" * (found.known is False)
        notes += f"  → {printable(found.heat_map)}" if found.heat_map else ""
        label = set_cell_size(label, width)
        print(f"{label}  {found.score:.3f}  {verdict}{printable(found.path)}{notes}")


def _label(found: "tppr.Prediction") -> str:
    """Of several labels, the likeliest one's row shows them all."""
    if found.labels is None or found.label in found.labels[1:]:
        return found.label
    return "; ".join(found.labels) if found.label in found.labels else f"not {found.label}"


def _print_csv(predictions: "list[tppr.Prediction]") -> None:
    headers = [name for name, value in predictions[0].as_json().items() if value is not None]
    rows = [[_cell(getattr(found, name)) for name in headers] for found in predictions]
    print(csv_text(headers, rows), end="")


def _cell(value: object) -> object:
    if isinstance(value, list | tuple):
        value = ";".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return to_cell(value) if isinstance(value, str) else value
