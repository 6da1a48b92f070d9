"""Running and timing whole commands, ours and the peers'. Linux only."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import matplotlib as mpl

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PEERS, SCRATCH = ROOT / "build" / "peers", ROOT / "build" / "benchmark"
PEER_PACKAGES = ("yolov5==7.0.14", "ultralytics==8.4.190", "ultralytics-thop")
PEER_NEEDS = ("pandas", "seaborn", "scipy", "requests", "polars", "gitpython")
EPOCH_HEADER = "GPU_mem"  # in both peers' output
PROGRESS_LINE = r"^(image|video) \d+/\d+"
OWN_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(SCRATCH / "cache")}
Command = list[object]


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_megabytes: float  # of its largest process
    lines: list[tuple[float, str]]  # its output, with when each line came

    def times_of(self, pattern: str) -> list[float]:
        return [when for when, line in self.lines if re.search(pattern, line)]

    def per_second(self, pattern: str) -> float:
        """The rate of matching lines, once the first tenth have warmed things up."""
        times = self.times_of(pattern)
        times = times[len(times) // 10 :]
        return (len(times) - 1) / (times[-1] - times[0])

    def epoch_seconds(self) -> float:
        """A peer's fastest epoch, from the header that begins it to its last training batch."""
        batches = self.times_of(r"\d+/\d+ +[\d.]+G ")
        spans = pairwise([*self.times_of(EPOCH_HEADER), self.seconds])
        return min(max(when for when in batches if when < end) - start for start, end in spans)


def install_peers() -> None:
    """Apart from our dependencies, though sharing our torch."""
    if not PEERS.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "--no-deps", "--target", str(PEERS), *PEER_PACKAGES], check=True)
        subprocess.run([*pip, *PEER_NEEDS], check=True)


def fresh_scratch() -> None:
    shutil.rmtree(SCRATCH, ignore_errors=True)
    (SCRATCH / "config").mkdir(parents=True)
    shutil.copy(Path(mpl.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), SCRATCH / "config" / "Arial.ttf")


def ours(job: str, *flags: object) -> Command:
    return [sys.executable, ROOT / f"{job}.py", *flags]


def yolov5(*words: object) -> Command:
    return _peer("run_yolov5.py", *words)


def ultralytics(mode: str, **settings: object) -> Command:
    return _peer("run_ultralytics.py", mode, *(f"{key}={value}" for key, value in settings.items()))


def _peer(script: str, *words: object) -> Command:
    """With no network: left alone, the peers download, install and send analytics."""
    settings = ["YOLO_OFFLINE=true", "YOLO_AUTOINSTALL=false", "YOLOv5_AUTOINSTALL=false", f"PYTHONPATH={PEERS}:{ROOT}"]
    settings += ["ORT_DISABLE_TELEMETRY=1", "OPENVINO_TELEMETRY_OPTOUT=1"]  # or they would wait for the network
    settings += [f"{name}_CONFIG_DIR={SCRATCH / 'config'}" for name in ("YOLO", "YOLOV5")]
    unshare = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-n", "--map-root-user"]
    return [*unshare, "env", *settings, sys.executable, HERE / script, *words]


def into(name: str) -> Command:
    """The flags that send a job's files to SCRATCH/runs/name."""
    return ["--project", SCRATCH / "runs", "--name", name, "--exist-ok"]


def timed(command: Command, expected_code: int = 0) -> Timing:
    start, environment = time.perf_counter(), os.environ | OWN_ENVIRONMENT
    words = list(map(str, command))
    with subprocess.Popen(
        words, cwd=SCRATCH, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected_code:
        raise SystemExit(f"{' '.join(words)} failed:\n{''.join(line for _, line in lines[-30:])}")
    return Timing(time.perf_counter() - start, usage.ru_maxrss / 1024, lines)


def in_turn(commands: Sequence[Command], repeats: int) -> list[list[Timing]]:
    """Each command's timings. Taking turns spreads any drift of the machine over all of them."""
    return [list(timings) for timings in zip(*([timed(one) for one in commands] for _ in range(repeats)), strict=True)]


def spread(values: Sequence[float], places: int = 1) -> str:
    """The mean, with the range where there is one."""
    mean = f"{statistics.mean(values):.{places}f}"
    return f"{mean} ({min(values):.{places}f} to {max(values):.{places}f})" if len(values) > 1 else mean


def ratios(peer: list[Timing], mine: list[Timing], cost: Callable[[Timing], float] = lambda one: one.seconds) -> str:
    return spread([cost(theirs) / cost(own) for theirs, own in zip(peer, mine, strict=True)])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")
