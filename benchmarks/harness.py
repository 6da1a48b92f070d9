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
from operator import attrgetter
from pathlib import Path

import matplotlib as mpl

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PEERS = ROOT / "build" / "peers"
SCRATCH = ROOT / "build" / "benchmark"
PEER_PACKAGES = ("yolov5==7.0.14", "ultralytics==8.4.190", "ultralytics-thop")
PEER_NEEDS = ("pandas", "seaborn", "scipy", "requests", "polars", "gitpython")
EPOCH_HEADER = "GPU_mem"  # in both peers' output
PROGRESS_LINE = r"^(image|video) \d+/\d+"
OWN_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(SCRATCH / "cache")}
SEEDS = 3
LEAN_FLAGS = ("--noval", "--noplots", "--device", "cpu")
Command = list[object]


@dataclass(frozen=True)
class Timing:
    """Holds what was measured of one command."""

    seconds: float
    peak_megabytes: float  # of its largest process
    lines: list[tuple[float, str]]  # its output, with when each line came

    def times_of(self, pattern: str) -> list[float]:
        """Return the time at which each line that matches the pattern was printed."""
        return [when for when, line in self.lines if re.search(pattern, line)]

    def per_second(self, pattern: str) -> float:
        """Return the matching lines per second, without the first tenth, which are the warm-up."""
        times = self.times_of(pattern)
        times = times[len(times) // 10 :]
        return (len(times) - 1) / (times[-1] - times[0])

    def seconds_per_image(self) -> float:
        """Return the time that detect takes for each image or frame, once it has warmed up."""
        return 1 / self.per_second(PROGRESS_LINE)

    def epoch_seconds(self) -> float:
        """Return a peer's fastest epoch, from the header that begins it to its last training batch."""
        batches = self.times_of(r"\d+/\d+ +[\d.]+G ")
        spans = pairwise([*self.times_of(EPOCH_HEADER), self.seconds])
        return min(max(when for when in batches if when < end) - start for start, end in spans)


def install_peers() -> None:
    """Install the peers in a folder of their own. They share our torch."""
    if not PEERS.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "--no-deps", "--target", str(PEERS), *PEER_PACKAGES], check=True)
        subprocess.run([*pip, *PEER_NEEDS], check=True)


def fresh_scratch() -> None:
    """Empty the scratch folder, and give the peers the font that they would otherwise download."""
    shutil.rmtree(SCRATCH, ignore_errors=True)
    (SCRATCH / "config").mkdir(parents=True)
    shutil.copy(Path(mpl.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), SCRATCH / "config" / "Arial.ttf")


def ours(job: str, *flags: object) -> Command:
    """Return the command that runs one of IoULab's scripts."""
    return [sys.executable, ROOT / f"{job}.py", *flags]


def yolov5(*words: object) -> Command:
    """Return the command that runs a job or a script with YOLOv5."""
    return with_peers(HERE / "run_yolov5.py", *words)


def ultralytics(mode: str, **settings: object) -> Command:
    """Return the command that runs Ultralytics in that mode."""
    return with_peers(HERE / "run_ultralytics.py", mode, *(f"{key}={value}" for key, value in settings.items()))


def with_peers(script: Path, *words: object) -> Command:
    """Return a command that can import the peers. It has no network, as they download, install and send analytics."""
    settings = ["YOLO_OFFLINE=true", "YOLO_AUTOINSTALL=false", "YOLOv5_AUTOINSTALL=false", f"PYTHONPATH={PEERS}:{ROOT}"]
    settings += ["ORT_DISABLE_TELEMETRY=1", "OPENVINO_TELEMETRY_OPTOUT=1"]  # or they would wait for the network
    settings += [f"{name}_CONFIG_DIR={SCRATCH / 'config'}" for name in ("YOLO", "YOLOV5")]
    unshare = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-n", "--map-root-user"]
    return [*unshare, "env", *settings, sys.executable, script, *words]


def output_flags(name: str) -> Command:
    """Return the flags that send a job's files to SCRATCH/runs/name."""
    return ["--project", SCRATCH / "runs", "--name", name, "--exist-ok"]


def timed(command: Command, expected_code: int = 0) -> Timing:
    """Run the command in the scratch folder and measure it. Any other exit code stops the benchmark."""
    environment = os.environ | OWN_ENVIRONMENT
    words = list(map(str, command))
    start = time.perf_counter()
    with subprocess.Popen(
        words, cwd=SCRATCH, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout is not None
        lines = [(time.perf_counter() - start, line) for line in process.stdout]
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected_code:
        last_lines = "".join(line for _, line in lines[-30:])
        raise SystemExit(f"{' '.join(words)} failed:\n{last_lines}")
    return Timing(time.perf_counter() - start, usage.ru_maxrss / 1024, lines)


def in_turn(commands: Sequence[Command], repeats: int) -> list[list[Timing]]:
    """Return each command's timings. The commands take turns, so any drift of the machine affects them alike."""
    rounds = [[timed(command) for command in commands] for _ in range(repeats)]
    return [list(timings) for timings in zip(*rounds, strict=True)]


def fastest(variants: Sequence[list[Timing]], cost: Callable[[Timing], float] = attrgetter("seconds")) -> list[Timing]:
    """Return the timings of the variant whose total cost is lowest."""
    return min(variants, key=lambda timings: sum(map(cost, timings)))


def spread(values: Sequence[float], decimals: int = 1) -> str:
    """Format the mean, with the range if there are several values."""
    mean = f"{statistics.mean(values):.{decimals}f}"
    return f"{mean} ({min(values):.{decimals}f} to {max(values):.{decimals}f})" if len(values) > 1 else mean


def ratios(peer: list[Timing], mine: list[Timing], cost: Callable[[Timing], float] = attrgetter("seconds")) -> str:
    """Format how many times faster we are than the peer, repeat by repeat."""
    return spread([cost(theirs) / cost(own) for theirs, own in zip(peer, mine, strict=True)])


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table at once, as the next row may take minutes."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_tables(command: Command) -> None:
    """Run a script that prints a Markdown table, and print that without the peer's own output."""
    table = "".join(line for _, line in timed(command).lines if line.startswith("|"))
    print(f"\n{table}", end="")
