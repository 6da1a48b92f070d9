"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

EXTRAS = {  # as in pyproject.toml
    "onnx": ("onnxslim",),
    "openvino": ("openvino",),
    "int8": ("openvino", "nncf"),
    "evolve": ("optuna",),
    "slurm": ("submitit",),
    "timm": ("timm",),
}
OUT_OF_MEMORY = re.compile(
    r"(?i)out of memory|(not enough|insufficient) memory|(can't|cannot|failed to) allocate|ALLOC(ATION)?_FAILED"
    r"|bad[ _]alloc"
)
MEMORY_REMEDIES = {"batch_size": "lower --batch-size", "imgsz": "lower --imgsz", "cache": "use --cache none"}


class IoULabError(ValueError):
    """Bad input: the message says where it is and what to do."""

    def __init__(self, message: str) -> None:
        # A camera's address may turn up as a mistyped flag, path or list entry.
        super().__init__(
            re.sub(r"(?i)(?:https?|rt[sm]ps?):/\S*[@?=]\S*", lambda found: without_secrets(found[0]), message)
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """From a worker process it arrives as its message: subclasses are built from other arguments."""
        return IoULabError, (str(self),)


class SettingError(IoULabError):
    """A bad setting. Whoever knows its origin (a file's line, a flag) puts that before `problem`."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key
        self.problem = problem


def without_secrets(address: str) -> str:
    """The scheme, the host and any file name. Cameras take passwords before the host, in the path and in the query."""
    scheme, _, rest = address.partition(":")
    host = r"/*((?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?)"
    if "@" in rest and re.match(host + "[/?#]", rest):  # which part is the host is anyone's guess
        return f"{scheme}://..."
    match = re.match(host + r"(?:[^?#]*(/[\w.-]+\.\w{2,4})(?:[?#]|$))?", rest.rpartition("@")[2])
    return f"{scheme}://{match[1]}{match[2] or ''}" if match else f"{scheme}://..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' naming the nearest known word, or nothing when none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def check_format(path: object, version: int, known: int, written_by: object) -> None:
    if version > known:
        raise IoULabError(f"{path} was written by IoULab {written_by}, a later release. Upgrade to open it.")


def reraise(error: Exception) -> None:
    """For a callback that is given errors."""
    raise error


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of a package that only some users install."""
    try:
        yield
    except ModuleNotFoundError as error:
        packages = " ".join(EXTRAS[extra])
        raise IoULabError(f"{error.name} is not installed, and this needs it. Run: pip install {packages}") from None


@contextmanager
def memory_advice(options: object) -> Iterator[None]:
    """Turn each library's way of running out of memory into one error, which names the flags that `options` has."""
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
