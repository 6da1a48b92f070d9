import io
import tarfile
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT, serve, snapshot
from test_datasets import json_of, label_of, xml_of

from ioulab import IoULabError
from ioulab.datasets import named
from ioulab.datasets.loading import load_dataset

COMMIT = "d272fb14cdff6e473fafeeeba32aba5f560e9e43"


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content if isinstance(content, bytes) else content.encode()))
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, ".."
        archive.addfile(link)
    return buffer.getvalue()


def voc_files(root, name, **splits):
    files = {}
    for split, records in splits.items():
        files[f"{root}/ImageSets/Main/{split}.txt"] = "\n".join(one.path.stem for one in records)
        for one in records:
            files[f"{root}/JPEGImages/{one.path.name}"] = one.path.read_bytes()
            text = xml_of(one)
            for shape in ("ellipse", "rectangle", "triangle"):
                text = text.replace(shape, name)
            files[f"{root}/Annotations/{one.path.stem}.xml"] = text
    return files


@pytest.fixture
def archives(tiny_data, monkeypatch, tmp_path):
    """Small stand-ins, with the real archives' names and layouts."""
    monkeypatch.setenv("IOULAB_DATASETS", str(tmp_path / "home"))
    train, val = load_dataset(tiny_data, ("train", "val")).splits.values()
    return {
        f"{COMMIT}.zip": zipped(voc_files(f"BCCD_Dataset-{COMMIT}/BCCD", "WBC", train=train, val=val, test=val)),
        "VOCtrainval_06-Nov-2007.tar": tarred(voc_files("VOCdevkit/VOC2007", "cat", trainval=train[:6])),
        "VOCtrainval_11-May-2012.tar": tarred(voc_files("VOCdevkit/VOC2012", "dog", trainval=train[6:])),
        "VOCtest_06-Nov-2007.tar": tarred(voc_files("VOCdevkit/VOC2007", "cat", test=val)),
        "train2017.zip": zipped({f"train2017/{one.path.name}": one.path.read_bytes() for one in train}),
        "val2017.zip": zipped({f"val2017/{one.path.name}": one.path.read_bytes() for one in val}),
        "annotations_trainval2017.zip": zipped(
            {"annotations/instances_train2017.json": json_of(train), "annotations/instances_val2017.json": json_of(val)}
        ),
        "coco128.zip": zipped(
            {f"coco128/images/train2017/{one.path.name}": one.path.read_bytes() for one in train}
            | {f"coco128/labels/train2017/{one.path.stem}.txt": label_of(one) for one in train}
        ),
    }


@pytest.mark.parametrize(
    ("name", "classes", "val"), [("bccd", 3, 4), ("VOC", 20, 4), ("coco", 3, 4), ("coco128", 80, 16)]
)
def test_a_named_dataset_is_downloaded_once(archives, monkeypatch, tmp_path, name, classes, val):
    monkeypatch.setattr(named, "_verify", lambda archive, md5: None)  # the stand-ins have other checksums
    with serve(archives) as address:
        monkeypatch.setenv("IOULAB_MIRROR", address)
        load_dataset(Path(f"{name}.yaml"), ("val",))
    dataset = load_dataset(Path(f"data/{name}.yaml"), ("train", "val"))
    assert (len(dataset.names), len(dataset.splits["train"]), len(dataset.splits["val"])) == (classes, 16, val)
    assert [path.name for path in (tmp_path / "home").iterdir()] == [name]
    assert not any(path.is_symlink() for path in (tmp_path / "home").rglob("*"))


@pytest.mark.parametrize(
    ("name", "replaced", "message"),
    [
        ("VOC", {}, "checksum"),
        ("coco", {}, "closed early"),
        ("coco128", {"coco128.zip": b"<html>"}, "damaged"),
        ("coco128", {"coco128.zip": zipped({"fine.txt": "", "../../escaped.txt": ""})}, "outside its folder"),
        ("coco128", {"coco128.zip": zipped({"large.txt": "0" * 2000})}, "limits"),
    ],
    ids=["checksum", "cut", "damaged", "escape", "large"],
)
def test_a_bad_download_leaves_no_dataset(archives, monkeypatch, tmp_path, name, replaced, message):
    monkeypatch.setattr(named, "UNPACKED_LIMIT", 1000)
    with serve(archives | replaced, cut_short={"val2017.zip"}) as address:
        monkeypatch.setenv("IOULAB_MIRROR", address)
        with pytest.raises(IoULabError, match=message):
            load_dataset(Path(f"{name}.yaml"), ("val",))
    assert {Path(path).name for path in snapshot(tmp_path)} <= archives.keys()


def test_someones_own_yaml_downloads_nothing(archives, monkeypatch, tmp_path):
    (tmp_path / "coco128.yaml").write_text((ROOT / "data/coco128.yaml").read_text())
    with serve(archives) as address:
        monkeypatch.setenv("IOULAB_MIRROR", address)
        with pytest.raises(IoULabError, match="nothing at"):
            load_dataset(tmp_path / "coco128.yaml", ("val",))
