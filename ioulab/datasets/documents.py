"""Reading JSON and XML label files, and looking at the start of a file to tell its format."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ioulab.datasets.paths import read_bytes, read_text
from ioulab.errors import IoULabError

JsonObject = dict[str, Any]
LABEL_BYTE_LIMIT = 64_000_000  # of a file that labels one image
ANNOTATION_BYTE_LIMIT = 4_000_000_000  # of a file that labels many
SNIFFED_BYTES = 1 << 16
SNIFFED_ROWS = 200
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding=["']([\w-]+)""")


def file_start(path: Path | str) -> str:
    """Return the start of a file as text. This never fails, as a stray file must not stop a dataset."""
    start = b""
    with suppress(OSError), Path(path).open("rb") as file:
        start = file.read(SNIFFED_BYTES)
    text = start.replace(b"\0", b"").decode(errors="ignore")  # UTF-16 has zeros between its letters
    return text.lstrip("\ufeff").lstrip().replace("\r\n", "\n").replace("\r", "\n")


def first_rows(text: str) -> list[str]:
    """Return the first lines that are neither blank nor comments."""
    lines = (match[0].strip() for match in re.finditer(r"[^\n]+", text))
    return list(islice((line for line in lines if line and not line.startswith("#")), SNIFFED_ROWS))


def most_rows_match(pattern: re.Pattern[str], text: str) -> bool:
    """Tell whether more than half of the text's first rows match. A faulty row must not hide a file's format."""
    rows = first_rows(text)
    return 2 * sum(bool(pattern.fullmatch(row)) for row in rows) > len(rows)


def read_json(path: Path, byte_limit: int, object_hook: Callable[[JsonObject], JsonObject] | None = None) -> Any:
    """Return what a JSON file holds."""
    text = read_text(path, byte_limit)
    try:
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise IoULabError(
            f"{path}, line {error.lineno}: not valid JSON: {error.msg} at column {error.colno}."
        ) from None
    except (RecursionError, ValueError):
        raise IoULabError(f"{path} is nested far deeper, or has far longer numbers, than a label file does.") from None


@contextmanager
def expecting_layout(location: object, layout: str) -> Iterator[None]:
    """Report it as bad input if the block meets a JSON value that is missing or has another type than it should."""
    try:
        yield
    except IoULabError:  # it is a ValueError too
        raise
    except (LookupError, TypeError, AttributeError, ValueError):
        raise IoULabError(f"{location} is not laid out as expected. {layout}.") from None


def read_xml(path: Path, byte_limit: int) -> ElementTree.Element:
    """Return the top element of an XML file, in the encoding that the file declares."""
    content = read_bytes(path, byte_limit)
    declared = DECLARED_ENCODING.match(content)
    try:
        # The parser knows no encoding with several bytes to a letter, such as GBK, except Unicode's.
        return ElementTree.fromstring(content.decode(declared[1].decode()) if declared else content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise IoULabError(f"{path} is not well-formed XML: {error}. Correct it, and save it as UTF-8.") from None
