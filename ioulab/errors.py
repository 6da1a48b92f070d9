"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

ADDRESS_WITH_SECRETS = re.compile(r"(?i)(?:https?|rt[sm]ps?):/\S*[@?=]\S*")
OUT_OF_MEMORY = re.compile(
    r"(?i)out of memory|(not enough|insufficient) memory|(can't|cannot|failed to) allocate|ALLOC(ATION)?_FAILED"
    r"|bad[ _]alloc"
)
MEMORY_REMEDIES = {"batch_size": "lower --batch-size", "imgsz": "lower --imgsz", "cache": "use --cache none"}


class IoULabError(ValueError):
    """Reports bad input. The message says where the fault is and what to do."""

    def __init__(self, message: str) -> None:
        # A camera's address, with its password, may turn up in any message: as a mistyped flag, path or list entry.
        super().__init__(ADDRESS_WITH_SECRETS.sub(lambda match: without_secrets(match[0]), message))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickle the error as a plain IoULabError, because subclasses take other arguments."""
        return IoULabError, (str(self),)


class SettingError(IoULabError):
    """Reports a bad setting. The code that knows the setting's file line or flag puts that before `problem`."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key
        self.problem = problem


def without_secrets(address: str) -> str:
    """Return only the address's scheme, host and file name.

    Cameras take passwords before the host, in the path and in the query.
    """
    scheme, _, rest = address.partition(":")
    host_pattern = r"/*(?P<host>(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?)"
    file_pattern = r"(?:[^?#]*(?P<file>/[\w.-]+\.\w{2,4})(?:[?#]|$))?"
    is_host_ambiguous = "@" in rest and re.match(host_pattern + "[/?#]", rest)  # it may be before or after the @
    match = re.match(host_pattern + file_pattern, rest.rpartition("@")[2])
    if is_host_ambiguous or match is None:
        return f"{scheme}://..."
    return f"{scheme}://{match['host']}{match['file'] or ''}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ' Did you mean ...?' with the nearest known word, or an empty string if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def check_format(path: object, version: int, known: int, written_by: object) -> None:
    """Refuse a file whose format version is newer than the `known` one."""
    if version > known:
        raise IoULabError(f"{path} was written by IoULab {written_by}, a later release. Upgrade to open it.")


def reraise(error: Exception) -> None:
    """Raise the error. This is for libraries that pass their errors to a callback."""
    raise error


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import of an optional package into an error that says what to install.

    `extra` is a name under optional-dependencies in pyproject.toml. Their packages import under their pip names.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise IoULabError(
            f"{package} is not installed. This feature needs it, from IoULab's '{extra}' extra. "
            f"Run: pip install {package}"
        ) from None


@contextmanager
def memory_advice(options: object) -> Iterator[None]:
    """Turn any library's out-of-memory error into one of ours, which names the flags of `options` that can help."""
    try:
        yield
    except IoULabError:
        raise
    except Exception as error:
        if not (isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error))):
            raise
        remedies = [remedy for key, remedy in MEMORY_REMEDIES.items() if hasattr(options, key)]
        advice = ", or ".join([*remedies, "close other programs"])
        raise IoULabError(f"out of memory. To go on, {advice}.") from None
