"""Rows from JSON Lines, JSON (COCO's included), Parquet and plain text."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from k3lab.datamodules.convert.columns import text_rank
from k3lab.datamodules.convert.conversations import is_structured
from k3lab.datamodules.convert.media import looks_like_media
from k3lab.datamodules.convert.rows import Row
from k3lab.datamodules.convert.text import TextFile, kind_of
from k3lab.datamodules.errors import DataError
from k3lab.datamodules.skipped import Skip

MAX_JSON_CHARACTERS = 1 << 30
DOCUMENT_CHARACTERS = 1 << 16
_PARQUET_BATCH_ROWS = 64


def read_prose(file: TextFile) -> Iterator[Row]:
    """One document, or for a long file several, cut between paragraphs where there are any."""
    lines: list[str] = []
    size, first, number = 0, 1, 1
    for line in file.lines(DOCUMENT_CHARACTERS):
        if line.strip() and size >= DOCUMENT_CHARACTERS * (4 if lines and lines[-1].strip() else 1):
            yield Row(f"{file.path} line {first}", {"text": "".join(lines)})
            lines, size, first = [], 0, number
        lines.append(line)
        size += len(line)
        number += line.endswith("\n")
    yield Row(f"{file.path} line {first}", {"text": "".join(lines)})


def read_json(file: TextFile) -> Iterator[Row | Skip]:
    """Either extension is used for either form, so the content decides."""
    head = list(islice((line for line in file.lines(MAX_JSON_CHARACTERS >> 2) if line.strip()), 2))
    first = _parse(head[0]) if len(head) == 2 else None
    by_name = kind_of(file.path) != "json" and len(head) == 2 and not _opens_document(head[0])
    if isinstance(first, dict) or by_name:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                yield _row(f"{file.path} line {number}", _parse(line.rstrip().removesuffix(",")))
    elif head:
        del head
        document = _parse(file.read(MAX_JSON_CHARACTERS))
        if isinstance(document, Exception):
            raise DataError(f"{file.path} is not valid JSON: {document}")
        yield from _rows_of_document(file.path, document)


def _opens_document(line: str) -> bool:
    return line.strip() == "{" or (line.lstrip().startswith("[") and not line.rstrip().endswith("]"))


def _parse(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        return error
    except RecursionError:
        return ValueError("it is nested too deeply")


def _row(where: str, value: Any) -> Row | Skip:
    match value:
        case dict():
            return Row(where, value)
        case str():
            return Row(where, {"text": value})
        case [{"role": _}, *_]:
            return Row(where, {"messages": value})
        case json.JSONDecodeError():
            return Skip(where, f"it is not valid JSON: {value.msg} at column {value.colno}")
        case Exception():
            return Skip(where, f"it is not valid JSON: {value}")
    return Skip(where, f"it is not a JSON object: {str(value)[:60]!r}")


def _rows_of_document(path: Path, document: Any) -> Iterator[Row | Skip]:
    match document:
        case {"images": list(images), "annotations": list(annotations)}:
            yield from _read_coco(path, images, annotations)
        case dict() if document and all(map(looks_like_media, document)):
            for name, value in document.items():
                fields = value if isinstance(value, dict) else {"caption": value}
                yield Row(f"{path} entry {name}", {**fields, "image": name})
        case dict() if not is_structured(document) and all(text_rank(name) is None for name in document):
            lists = [value for value in document.values() if isinstance(value, list) and value]
            tables = [value for value in lists if isinstance(value[0], dict)]
            yield from _rows_of_document(path, tables[0] if len(tables) == 1 else [document])
        case list() if not (document and isinstance(document[0], dict) and "role" in document[0]):
            yield from (_row(f"{path} entry {number}", value) for number, value in enumerate(document, 1))
        case _:
            yield _row(str(path), document)


def _read_coco(path: Path, images: list[Any], annotations: list[Any]) -> Iterator[Row | Skip]:
    if not any(isinstance(annotation, dict) and "caption" in annotation for annotation in annotations):
        raise DataError(f"{path} is a COCO file without captions; those are in captions_*.json")
    names = {str(image.get("id")): image.get("file_name") for image in images if isinstance(image, dict)}
    uncaptioned = dict(names)
    for number, annotation in enumerate(annotations, 1):
        where = f"{path} annotation {number}"
        image_id = str(annotation.get("image_id")) if isinstance(annotation, dict) else None
        if image_id is not None and names.get(image_id):
            uncaptioned.pop(image_id, None)
            yield Row(where, {"image": names[image_id], "caption": annotation.get("caption")})
        else:
            yield Skip(where, f"its image_id {image_id!r} has no file_name among the images")
    yield from (Skip(f"{path} image {image_id}", f"{name!r} has no caption") for image_id, name in uncaptioned.items())


def read_parquet(path: Path) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"reading {path} needs pyarrow: pip install 'k3lab[parquet]'") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(_PARQUET_BATCH_ROWS)
            for number, fields in enumerate((fields for batch in batches for fields in batch.to_pylist()), 1):
                yield Row(f"{path} row {number}", fields)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from None
