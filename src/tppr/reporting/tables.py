"""Results as tables for a terminal."""

from rich import box
from rich.filesize import decimal
from rich.table import Table

from tppr.progress import clock
from tppr.storage.results import Results


def run_summary(results: Results) -> Table:
    forgetting = "n/a" if results.forgetting is None else f"{results.forgetting:.2f}"
    rows = {
        "Final accuracy (%)": f"{results.final_accuracy:.2f}",
        "Mean accuracy (%)": f"{results.mean_accuracy:.2f}",
        "Forgetting (points)": forgetting,
        "Traffic up": decimal(results.bytes_up),
        "Traffic down": decimal(results.bytes_down),
        "Time": clock(results.seconds),
    }
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Method")
    table.add_column(results.method, justify="right")
    for row in rows.items():
        table.add_row(*row)
    return table
