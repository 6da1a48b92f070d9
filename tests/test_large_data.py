import dataclasses
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ioulab.datasets import label_formats, scan_cache
from ioulab.datasets.headers import read_header
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.loading import load_all_splits
from ioulab.datasets.records import fingerprint, object_rows
from ioulab.datasets.scan_report import ScanReport
from ioulab.imaging.images import read_size
from ioulab.imaging.letterbox import InputGeometry
from ioulab.system import machine


def scanned(data):
    dataset = load_all_splits(data, scan_report := ScanReport())
    records = [record for split in dataset.splits.values() for record in split]
    about = [(one.path, one.id, one.tail_crc) for one in records], dataset.category_ids
    return fingerprint(dataset), object_rows(records).tobytes(), about, scan_report.faults, scan_report.repairs


@pytest.mark.parametrize("seed", range(4))
def test_labels_read_in_bulk_equal_those_read_with_care(own_data, monkeypatch, seed):
    random, root = np.random.default_rng(seed), own_data.parent
    odd = [
        "0 0.5 0.5 0 0.1",
        "3 0.5 0.5 0.1 0.1",
        "1 0.9 0.9 0.3 0.3",
        "1 0.5 0.5 1.0004 1",
        "0 1.5 0.5 0.1 0.1",
        "0 0.5 0.5 0.1",
        "0 1.0001 0.5 0.0001 0.1",
        "1 0.5 0.5 1e-1 .1",
    ]
    for number in range(60):
        os.link(root / "images/train/train0000.jpg", root / f"images/train/{number}.jpg")
        rows = [
            f"{random.integers(3)} "
            + " ".join(f"{value:.6f}" for value in random.uniform(0.05, 0.45, 4) + np.array((0.25, 0.25, 0, 0)))
            for _ in range(random.integers(4))
        ]
        rows += [random.choice(odd + rows) for _ in range(random.random() < 0.5)]
        (root / f"labels/train/{number}.txt").write_bytes(
            (random.choice(["\n", "\r\n"]).join(rows) + "\n" * random.integers(2)).encode()
        )
    in_bulk = scanned(own_data)
    formats = [dataclasses.replace(label_format, read_in_bulk=None) for label_format in label_formats.PER_IMAGE_FORMATS]
    monkeypatch.setattr(label_formats, "PER_IMAGE_FORMATS", formats)
    assert in_bulk == scanned(own_data)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("extra", ["none", "progressive", "profile", "turned", "png"])
def test_the_quick_header_agrees_with_pillow(tmp_path, mode, extra):
    (exif := Image.Exif())[0x0112] = 6
    options = {
        "progressive": {"progressive": True},
        "profile": {"icc_profile": bytes(70_000)},
        "turned": {"exif": exif},
    }
    is_png = extra == "png" and mode != "CMYK"
    Image.new(mode, (301, 17)).save(buffer := io.BytesIO(), "PNG" if is_png else "JPEG", **options.get(extra, {}))
    (path := tmp_path / "a.JPG").write_bytes(buffer.getvalue())
    assert read_header(path).size == read_size(path) == ((17, 301) if extra == "turned" else (301, 17))


def test_exif_after_the_frame_marker_counts(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (40, 20)).save(buffer := io.BytesIO(), "JPEG")
    segment, content = exif.tobytes(), buffer.getvalue()
    late = b"\xff\xe1" + (len(segment) + 2).to_bytes(2, "big") + segment
    (path := tmp_path / "a.jpg").write_bytes(content.replace(b"\xff\xda", late + b"\xff\xda", 1))
    assert read_header(path).size == (20, 40)


@pytest.mark.parametrize("mirrored", [True, False])
def test_many_folders_are_each_listed_a_few_times(own_data, monkeypatch, mirrored):
    root, listed, listdir = own_data.parent, [], os.listdir
    for number in range(200):
        label = root / "labels" / (f"train/{number}" if mirrored else "") / f"{number}.txt"
        for path in (label, image := root / f"images/train/{number}/{number}.jpg"):
            path.parent.mkdir(exist_ok=True)
        os.link(root / "images/train/train0000.jpg", image)
        label.write_text("0 0.5 0.5 0.5 0.5")
    monkeypatch.setattr(os, "listdir", lambda folder: listed.extend(names := listdir(folder)) or names)
    assert sum(len(record.boxes) == 1 for record in load_all_splits(own_data, ScanReport()).splits["train"]) == 200
    assert len(listed) < 20 * 200


@pytest.fixture
def eager_cache(monkeypatch):
    monkeypatch.setattr(scan_cache, "LEAST_IMAGES", 1)
    monkeypatch.setattr(scan_cache, "LEAST_AGE_NANOSECONDS", 0)
    reads, load = [], scan_cache._load
    monkeypatch.setattr(scan_cache, "_load", lambda *arguments: reads.append(load(*arguments)) or reads[-1])
    return reads


@pytest.mark.parametrize("form", ["yolo", "coco"])
def test_a_cached_scan_is_the_same_and_follows_every_change(cli, own_data, eager_cache, monkeypatch, form):
    cli("convert", own_data, "--to", form, "--out", "data")
    data, images = Path("data"), sorted(Path("data").rglob("train*.jpg"))
    label = Path("data/labels/train/train0001.txt" if form == "yolo" else "data/annotations/instances_train.json")

    def edit_label():
        stat, text = label.stat(), label.read_text()
        if form == "coco":
            (document := json.loads(text))["annotations"][0]["bbox"][2] = 0
        label.write_text(
            json.dumps(document) if form == "coco" else "0 0.5 0.5 0 0.5\n1 0.5 0.5 0.5 0.5\n".ljust(len(text))
        )
        os.utime(label, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    changes = [edit_label, lambda: Image.open(images[0]).rotate(180).save(images[0]), images[2].unlink]
    for number, change in enumerate(changes):
        before = scanned(data)
        eager_cache.clear()
        assert scanned(data) == before
        assert len(eager_cache) == 2
        assert all(eager_cache)
        change()
        after = scanned(data)
        with monkeypatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(Path(f"fresh{number}").absolute()))
            assert before != after == scanned(data)


def test_a_damaged_or_unwritable_cache_costs_time_alone(own_data, eager_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    expected, files = scanned(own_data), list(tmp_path.rglob("*.npz"))
    assert len(files) == 2
    for path in files:
        path.write_bytes(path.read_bytes()[:300])
    assert scanned(own_data) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(own_data))
    assert scanned(own_data) == expected


def test_the_image_cache_keeps_what_fits(tiny_data):
    records, geometry = load_all_splits(tiny_data, ScanReport()).splits["train"], InputGeometry.square(64)
    whole = ImageCache(records, geometry)
    store = ImageCache(records, geometry, "ram", room=0.3 * whole.total_bytes)
    assert all(np.array_equal(*pair) for pair in zip(store.read(), whole.read(), strict=True))
    assert [store[index] is store[index] for index in range(16)] == [True] * 4 + [False] * 12


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 900,
                "job/memory.current": 700,
                "job/memory.stat": "anon 1\ninactive_file 300",
                "job/step/memory.max": "max",
                "job/step/memory.current": 1,
                "job/cpu.max": "50000 100000",
                "cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 700,
                "memory/memory.stat": "total_inactive_file 300",
                "cpu,cpuacct/cpu.cfs_quota_us": 100000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "GROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "cgroup")
    assert (machine.free_ram(), machine.cores.__wrapped__()) == (900 - 700 + 300, 1)
