"""--device 0,1: starting this command again, once per device, as the ranks of one run.

The ranks meet through a file. torchrun's own launcher needs a TCP store that torch's Windows builds cannot start.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from ioulab.errors import IoULabError
from ioulab.system.devices import several_devices
from ioulab.training.ddp import STORE_VARIABLE

POLL_SECONDS = 0.1
GRACE_SECONDS = 10  # for a rank to say why it stops


def launch_ranks(devices: str) -> None:
    """Start the ranks and wait for them. If one fails, the others are stopped."""
    world_size = len(several_devices(devices))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ranks = [_start_rank(rank, world_size, Path(folder, "store")) for rank in range(world_size)]
        try:
            failed = _first_failure(ranks)
        except KeyboardInterrupt as interruption:
            number = int(interruption.args[0] if interruption.args else signal.SIGINT)
            if sys.platform != "win32":  # there, Ctrl-C has reached the ranks already
                for process in ranks:
                    process.send_signal(number)
            raise SystemExit(128 + number) from None
        finally:
            _stop(ranks)
    if failed is None:
        return
    if ranks[failed].returncode < 0:
        raise IoULabError(f"rank {failed} was ended by {signal.Signals(-ranks[failed].returncode).name}.")
    raise SystemExit(1)  # the rank has printed its own error


def _start_rank(rank: int, world_size: int, store: Path) -> subprocess.Popen[bytes]:
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
        STORE_VARIABLE: store,
    }
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    # In a session of its own, a rank gets Ctrl-C once: from this process.
    return subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=environment, start_new_session=True)


def _first_failure(ranks: Sequence[subprocess.Popen[bytes]]) -> int | None:
    """Wait until a rank fails, and return its number; or return None once all have ended well."""
    while True:
        codes = [process.poll() for process in ranks]
        if failures := [(code, rank) for rank, code in enumerate(codes) if code]:
            return min(failures)[1]  # a signal's code is negative, and is the cause of the others
        if None not in codes:
            return None
        time.sleep(POLL_SECONDS)


def _stop(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for process in ranks:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
