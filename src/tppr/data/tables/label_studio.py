"""A task of Label Studio's full JSON export, as the flat record of its short exports."""

from collections.abc import Iterator
from typing import Any


def is_task(record: dict[str, Any]) -> bool:
    return isinstance(record.get("data"), dict) and "annotations" in record


def flatten(task: dict[str, Any]) -> dict[str, Any]:
    """The task's data, and a list of choices for each question. Predictions are no labels."""
    answers: dict[str, list[Any]] = {}
    for annotation in _records(task["annotations"]):
        if not annotation.get("was_cancelled"):
            for result in _records(annotation.get("result")):
                value = result.get("value")
                if isinstance(value, dict) and isinstance(value.get("choices"), list):
                    question = str(result.get("from_name", "choice"))
                    answers.setdefault(question, []).extend(value["choices"])
    # What was uploaded with the image may hold an older label, which must not stand in.
    data = {
        f"data.{key}" if key.casefold() in ("label", "class", "category") else key: value
        for key, value in task["data"].items()
    }
    return data | answers


def _records(values: object) -> Iterator[dict[str, Any]]:
    return (
        (value for value in values if isinstance(value, dict))
        if isinstance(values, list)
        else iter(())
    )
