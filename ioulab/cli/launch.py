"""--device 0,1: this command again, once per device, under torchrun's own launcher."""

import logging
import os
import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from ioulab.devices import several_devices
from ioulab.errors import IoULabError


def launch_ranks(devices: str) -> None:
    count = len(several_devices(devices))
    loopback = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, count, run_id=f"ioulab-{os.getpid()}", max_restarts=0, **loopback)  # type: ignore[arg-type]
    logging.disable(logging.ERROR)  # the launcher's own: the ranks speak for themselves
    try:
        elastic_launch(config, sys.executable)(*sys.orig_argv[1:])
    except SignalException as stop:
        raise SystemExit(128 + stop.sigval) from None
    except ChildFailedError as failure:
        rank, first = failure.get_first_failure()
        if first.exitcode < 0:
            raise IoULabError(f"rank {rank} was ended by {first.signal_name()}.") from None
        raise SystemExit(1) from None
    finally:
        logging.disable(logging.NOTSET)
