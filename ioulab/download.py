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


def mirrored(address: str) -> str:
    """With a mirror set, the file of the same name there."""
    mirror = os.environ.get(MIRROR_VARIABLE)
    return f"{mirror.rstrip('/')}/{address.rpartition('/')[2]}" if mirror else address


def without_secrets(address: str) -> str:
    """The scheme, the host and any file name. Cameras take passwords before the host, in the path and in the query."""
    scheme, _, rest = address.partition(":")
    host = r"/*((?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?)"
    if "@" in rest and re.match(host + "[/?#]", rest):  # which part is the host is anyone's guess
        return f"{scheme}://..."
    match = re.match(host + r"(?:[^?#]*(/[\w.-]+\.\w{2,4})(?:[?#]|$))?", rest.rpartition("@")[2])
    return f"{scheme}://{match[1]}{match[2] or ''}" if match else f"{scheme}://..."


def download(address: str, path: Path) -> None:
    """`path` appears whole or not at all."""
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
        # These two quote the address, password and all.
        reason = (
            "it is not a valid address" if isinstance(error, ValueError | http.client.InvalidURL) else first_line(error)
        )
        raise IoULabError(
            f"cannot download {without_secrets(address)}: {reason}. Try again, or save it as {path}."
        ) from None
