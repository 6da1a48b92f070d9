"""What each arm's network costs: its parameters, its operations and its time on one image."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ioulab.checkpoints.checkpoint import Checkpoint
from ioulab.config.options.inference import DetectorOptions
from ioulab.datasets.records import Record
from ioulab.imaging.images import Pixels, read_image
from ioulab.inference.detector import Detector
from ioulab.models.flops import gflops
from ioulab.models.network import Network
from ioulab.study.run_task import RunTask
from ioulab.study.store import COSTS
from ioulab.system.concurrency import quietly
from ioulab.system.devices import describe_machine
from ioulab.system.files import write_json
from ioulab.training.spec import RunSpec, digest_of

WARM_UP_ROUNDS = 2
LEAST_ROUNDS = 3
MOST_ROUNDS = 30
SECONDS_PER_NETWORK = 2  # after which the timing ends early


@dataclass(frozen=True)
class Cost:
    """Holds what one network costs at one image size."""

    params: int
    gflops: float  # on a square input; with tiles, on one tile
    ms: float  # from an image in memory to its boxes
    machine: str  # on which `ms` was timed


def measure_costs(
    folder: Path,
    first_runs: Sequence[RunTask],
    weights: Sequence[Path | None],
    records: Sequence[Record],
    device: torch.device,
) -> list[Cost | None]:
    """Return each arm's cost, or None where no run of its network has left weights. Call this when no run goes on.

    The study's folder keeps the costs by the name of each arm's first run, which tells its data and its code. A new
    arm has all of them timed again, so that the times can be compared.
    """
    keys = [_cost_key(run.spec) for run in first_runs]
    names = [run.folder.name for run in first_runs]
    checkpoints = {key: path for key, path in reversed(list(zip(keys, weights, strict=True))) if path}
    costs = _stored_costs(folder / COSTS)
    timeable = {name: key for name, key in zip(names, keys, strict=True) if key in checkpoints}
    if not timeable.keys() <= costs.keys():
        by_key = _measure(checkpoints, read_image(_typical_record(records).path), device)
        costs = {name: by_key[key] for name, key in timeable.items()}
        write_json(folder / COSTS, {name: dataclasses.asdict(cost) for name, cost in costs.items()})
    return [costs.get(name) for name in names]


def unbeaten(aps: Sequence[float], latencies: Sequence[float]) -> list[bool]:
    """Tell for each arm whether no other is as good in both mAP and latency, and better in one."""
    points = list(zip(aps, latencies, strict=True))
    return [
        not any(other_ap >= ap and other_ms <= ms and (other_ap, other_ms) != (ap, ms) for other_ap, other_ms in points)
        for ap, ms in points
    ]


def _cost_key(spec: RunSpec) -> str:
    settings = spec.settings
    head = (spec.hyp.loss.family.head, spec.hyp.recipe.anchors)
    return digest_of(spec.model.document, head, settings.imgsz, settings.tile)


def _stored_costs(path: Path) -> dict[str, Cost]:
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # what is absent or damaged is measured
        return {key: Cost(**cost) for key, cost in json.loads(path.read_bytes()).items()}
    return {}


def _typical_record(records: Sequence[Record]) -> Record:
    """Return an image with the median number of objects, as the time of NMS grows with them."""
    return sorted(records, key=lambda record: len(record.boxes))[len(records) // 2]


def _measure(checkpoints: Mapping[str, Path], image: Pixels, device: torch.device) -> dict[str, Cost]:
    """Measure each checkpoint. Equal networks share one timing, so that noise shows no difference between them."""
    with quietly():
        detectors = {
            key: Detector(DetectorOptions(weights=path, device=str(device))) for key, path in checkpoints.items()
        }
    structures = {key: _structure(detector) for key, detector in detectors.items()}
    milliseconds = _time_in_turns({structures[key]: detector for key, detector in detectors.items()}, image)
    costs = {}
    for key, detector in detectors.items():
        network = _network_of(detector)
        operations = gflops(network, detector.model.meta.image_size)
        costs[key] = Cost(
            network.parameter_count(), operations, milliseconds[structures[key]], describe_machine(device)
        )
    return costs


def _network_of(detector: Detector) -> Network:
    checkpoint = detector.model.meta
    assert isinstance(checkpoint, Checkpoint)
    return checkpoint.network


def _structure(detector: Detector) -> str:
    network = _network_of(detector)
    return repr((network, [layer.sources for layer in network.spec.layers], detector.predictor.geometry))


def _time_in_turns(detectors: Mapping[str, Detector], image: Pixels) -> dict[str, float]:
    """Return each detector's median milliseconds. They take turns, so that a busy moment slows them all alike."""
    seconds: dict[str, list[float]] = {key: [] for key in detectors}
    deadline = time.perf_counter() + SECONDS_PER_NETWORK * len(detectors)
    for finished_rounds in range(WARM_UP_ROUNDS + MOST_ROUNDS):
        if finished_rounds >= WARM_UP_ROUNDS + LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for key, detector in detectors.items():
            start = time.perf_counter()
            detector(image)
            seconds[key].append(time.perf_counter() - start)
    return {key: float(f"{1000 * statistics.median(times[WARM_UP_ROUNDS:]):.3g}") for key, times in seconds.items()}
