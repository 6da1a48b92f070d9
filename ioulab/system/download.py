"""Downloading a file that the user has named."""

import http.client
import os
import urllib.parse
import urllib.request
from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path

from ioulab.errors import IoULabError, first_line, without_secrets
from ioulab.system.concurrency import progress
from ioulab.system.files import replacing

MIRROR_VARIABLE = "IOULAB_MIRROR"
TIMEOUT_SECONDS = 30
BYTE_LIMIT = 64 * 10**9


def mirrored(address: str) -> str:
    """Return the address of the same file name on the user's mirror, or the address itself if no mirror is set."""
    mirror = os.environ.get(MIRROR_VARIABLE)
    return f"{mirror.rstrip('/')}/{address.rpartition('/')[2]}" if mirror else address


def download(address: str, path: Path) -> None:
    """Download the address to `path`, which appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, draft.open("wb") as file:
        for chunk in _chunks(address, path):
            file.write(chunk)


def _request(address: str) -> urllib.request.Request:
    """Build the request with any login in a header, as urllib would take `user:password@host` for a host name."""
    parts = urllib.parse.urlsplit(address)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host, path=urllib.parse.quote(parts.path, "/%")).geturl())
    if login:
        credentials = b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    return request


def _chunks(address: str, path: Path) -> Iterator[bytes]:
    try:
        with urllib.request.urlopen(_request(address), timeout=TIMEOUT_SECONDS) as response:
            promised = response.length
            received = 0
            with progress(range(0), path.name, promised, "B", unit_scale=True) as bar:
                while chunk := response.read(1 << 20):
                    received += len(chunk)
                    if max(received, promised or 0) > BYTE_LIMIT:
                        raise OSError(f"it is larger than the limit of {BYTE_LIMIT:,} bytes")
                    bar.update(len(chunk))
                    yield chunk
            if promised not in (None, received):
                raise OSError("the connection closed early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, ValueError | http.client.InvalidURL):  # their messages quote the address's password
            reason = "it is not a valid address"
        else:
            reason = first_line(error)
        raise IoULabError(
            f"cannot download {without_secrets(address)}: {reason}. Try again, or save it as {path}."
        ) from None
