"""Labels in JSON, however a tool has nested them."""

import json

import pytest
from layouts import build, listed

from tppr import TpprError

FILES = "images/a.jpg images/b.jpg images/c.jpg images/d.jpg"
ROWS = [("a", "cat"), ("b", "dog"), ("c", "cat"), ("d", "dog")]
ALL, SPLIT = ("cat=a dog=b cat=c dog=d", ""), ("cat=a dog=b", "cat=c dog=d")


def each(record):
    return [record(name, label, place) for place, (name, label) in enumerate(ROWS)]


def split_of(place):
    return "training" if place < 2 else "test"


LAYOUTS = {
    "a map of files": ({f"{name}.jpg": label for name, label in ROWS}, ALL),
    "a map of records": ({f"{n}.jpg": {"width": 9, "class": label} for n, label in ROWS}, ALL),
    "ids and a list": (
        {"classes": ["cat", "dog"], "labels": {"a": 0, "b": 1, "c": 0, "d": 1}},
        ALL,
    ),
    "ids from 1": ({"names": ["cat", "dog"], "labels": {"a": 1, "b": 2, "c": 1, "d": 2}}, ALL),
    "pairs": (each(lambda n, label, _: [f"{n}.jpg", label]), ALL),
    "wrapped pairs": (
        {
            "label2id": {"cat": 7, "dog": 3},
            "labels": each(lambda n, c, _: [f"{n}.jpg", 7 if c == "cat" else 3]),
        },
        ALL,
    ),
    "files by class": ({"cat": ["a.jpg", "c.jpg"], "dog": ["b.jpg", "d.jpg"]}, ALL),
    "files by split and class": (
        {
            "train": {"cat": ["a.jpg"], "dog": ["b.jpg"]},
            "test": {"cat": ["c.jpg"], "dog": ["d.jpg"]},
        },
        SPLIT,
    ),
    "records by split": (
        {
            s: [{"file": f"{n}.jpg", "label": c} for n, c in rows]
            for s, rows in [("train", ROWS[:2]), ("val", ROWS[2:])]
        },
        SPLIT,
    ),
    "wrapped, under a title": (
        {"label": "Pets", "rows": each(lambda n, c, _: {"file": f"{n}.jpg", "species": c})},
        ALL,
    ),
    "groups": (
        [
            {"label": "cat", "images": ["a.jpg", "c.jpg"]},
            {"label": "dog", "images": ["b.jpg", "d.jpg"]},
        ],
        ALL,
    ),
    "columns": (
        {
            "path": {str(p): f"{n}.jpg" for p, (n, _) in enumerate(ROWS)},
            "label": {str(p): c for p, (_, c) in enumerate(ROWS)},
        },
        ALL,
    ),
    "columns and data": (
        {
            "columns": ["path", "label"],
            "index": [0, 1, 2, 3],
            "data": each(lambda n, c, _: [f"{n}.jpg", c]),
        },
        ALL,
    ),
    "a cloud's import": (
        each(
            lambda n, label, place: {
                "imageGcsUri": f"gs://bucket/x/{n}.jpg",
                "classificationAnnotation": {"displayName": label},
                "dataItemResourceLabels": {"example.org/ml_use": split_of(place)},
            }
        ),
        SPLIT,
    ),
    "a cloud's manifest": (
        each(
            lambda n, label, place: {
                "source-ref": f"s3://bucket/{n}.jpg",
                "job": int(label == "dog"),
                "job-metadata": {
                    "class-name": label,
                    "confidence": 0.9 - place / 10,
                    "job-name": "pets",
                    "human-annotated": "yes",
                    "creation-date": f"2026-01-0{place + 1}T10:00",
                },
            }
        ),
        ALL,
    ),
    "tables that refer to each other": (
        {
            "info": {"version": "1"},
            "licenses": [{"id": 1, "name": "none"}, {"id": 5, "name": "other"}],
            "images": each(
                lambda n, _, place: {
                    "id": place + 1,
                    "file_name": f"{n}.jpg",
                    "width": 9,
                    "license": 1,
                }
            ),
            "annotations": each(
                lambda _, c, place: {
                    "id": 9 - place,
                    "image_id": place + 1,
                    "category_id": 5 if c == "dog" else 1,
                    "area": 2.5,
                }
            ),
            "categories": [{"id": 1, "name": "cat"}, {"id": 5, "name": "dog"}],
        },
        ALL,
    ),
    "items and nested categories": (
        {
            "categories": {
                "label": {"labels": [{"name": "cat", "parent": ""}, {"name": "dog", "parent": ""}]}
            },
            "items": each(
                lambda n, c, place: {
                    "id": n,
                    "annotations": [
                        {"id": 0, "type": "label", "group": 0, "label_id": int(c == "dog")}
                    ],
                    "image": {"path": f"{n}.jpg"},
                }
            ),
        },
        ALL,
    ),
    "answers, with a model's beside them": (
        each(
            lambda n, label, place: {
                "data_row": {"id": f"x{place}", "external_id": f"{n}.jpg"},
                "projects": {
                    "p1": {
                        "name": "pets",
                        "labels": [
                            {
                                "id": f"y{place}",
                                "label_details": {"created_by": f"person {place // 2}"},
                                "annotations": {
                                    "classifications": [
                                        {
                                            "name": "kind",
                                            "radio_answer": {"name": label, "value": label.upper()},
                                        }
                                    ]
                                },
                            }
                        ],
                    }
                },
                "predictions": [{"label": "dog"}],
            }
        ),
        ALL,
    ),
    "attributes under keys": (
        {
            "_settings": {"zoom": 1},
            "_metadata": {
                f"{n}.jpg123": {
                    "filename": f"{n}.jpg",
                    "size": 123,
                    "regions": [],
                    "file_attributes": {"class": c},
                }
                for n, c in ROWS
            },
        },
        ALL,
    ),
}


def in_order(splits):
    return tuple(sorted(split.split()) for split in splits)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("named", [True, False])
def test_the_files_and_their_classes_are_found(layout, named, tmp_path):
    document, expected = LAYOUTS[layout]
    build(tmp_path, [FILES, {"export.json": json.dumps(document)}])
    assert in_order(listed(tmp_path / "export.json" if named else tmp_path)) == in_order(expected)


def test_ids_as_pandas_writes_them_beside_a_gap_get_their_names(tmp_path):
    labels = {"a": 0.0, "b": 1.0, "c": float("nan"), "d": "n/a"}
    document = {"classes": ["cat", "dog"], "labels": labels}
    build(tmp_path, [FILES, {"export.json": json.dumps(document)}])
    assert listed(tmp_path) == ("cat=a dog=b", "")


def test_broken_json_is_named_where_nothing_else_gives_labels(tmp_path):
    build(tmp_path, [FILES, {"export.json": '// mine\n{"a.jpg": "cat"}'}])
    with pytest.raises(TpprError, match="not valid JSON in line 1"):
        listed(tmp_path)


def test_a_bare_list_of_files_names_no_class(tmp_path):
    build(tmp_path, [FILES, {"export.json": json.dumps({"files": FILES.split()})}])
    with pytest.raises(TpprError, match="label"):
        listed(tmp_path / "export.json")


def test_two_nested_questions_are_both_named_and_either_name_reads_right(tmp_path):
    records = each(
        lambda n, label, place: {
            "image": f"{n}.jpg",
            "labels": {"kind": label, "size": "SL"[place // 2]},
        }
    )
    build(tmp_path, [FILES, {"export.json": json.dumps(records)}])
    with pytest.raises(TpprError, match="label_column=NAME, with one of 'kind', 'size'"):
        listed(tmp_path)
    assert listed(tmp_path, label_column="kind") == ALL
    assert listed(tmp_path, label_column="size") == ("S=a S=b L=c L=d", "")


@pytest.mark.parametrize(
    "upload",
    [
        "/data/upload/3/9e3779b1-IMG_{}_1.jpg",
        "https://x.example/1712345678901_img-{}-1.JPG",
        "s3://b/IMG_{}1_aB3dE9x.jpg",
    ],
)
def test_a_renamed_upload_is_matched_only_if_one_file_fits(upload, tmp_path):
    records = each(lambda n, label, _: {"image": upload.format(n), "label": label})
    build(
        tmp_path, [{f"IMG {n} (1).jpg": n for n, _ in ROWS}, {"export.json": json.dumps(records)}]
    )
    assert listed(tmp_path) == ALL
    build(tmp_path, {"IMG (a) 1.jpg": "other"})
    with pytest.raises(TpprError, match="could be any of"):
        listed(tmp_path)
