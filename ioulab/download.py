"""Downloading a file that the user has named."""

import http.client
import os
import re
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from ioulab.concurrency import byte_progress
from ioulab.errors import IoULabError, first_line
from ioulab.files import replacing

MIRROR_VARIABLE = "IOULAB_MIRROR"
TIMEOUT_SECONDS = 30
BYTE_LIMIT = 64 * 10**9


def download(address: str, path: Path) -> None:
    """`path` appears whole or not at all. With a mirror set, the file of the same name is taken from there."""
    if mirror := os.environ.get(MIRROR_VARIABLE):
        address = f"{mirror.rstrip('/')}/{address.rpartition('/')[2]}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, draft.open("wb") as file:
        for chunk in _chunks(address, path):
            file.write(chunk)


def _chunks(address: str, path: Path) -> Iterator[bytes]:
    try:
        with urllib.request.urlopen(address, timeout=TIMEOUT_SECONDS) as response:
            promised, received = response.length, 0
            with byte_progress(path.name, promised) as bar:
                while chunk := response.read(1 << 20):
                    received += len(chunk)
                    if max(received, promised or 0) > BYTE_LIMIT:
                        raise OSError(f"it is larger than the limit of {BYTE_LIMIT:,} bytes")
                    bar.update(len(chunk))
                    yield chunk
            if promised not in (None, received):
                raise OSError("the connection closed early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        shown = re.sub(r"//[^/]*@", "//", address)
        raise IoULabError(f"cannot download {shown}: {first_line(error)}. Try again, or save it as {path}.") from None
