"""Reading arms from --arms and --vary."""

import json
from pathlib import Path

import numpy as np
import pytest

from ioulab.cli.flags import flags_for, parse_flags
from ioulab.config.options.training import CompareOptions
from ioulab.errors import IoULabError
from ioulab.study.arm_reader import read_arms

ABLATION = """# the first is the baseline
baseline: {cfg: yolo11n.yaml}
+CA: {cfg: yolo11n-ca.yaml}
+WIoU: {cfg: yolo11n.yaml, box_loss: wiou3}
+both:
  cfg: yolo11n-ca.yaml
  box_loss: wiou3
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def options_of(*words):
    return parse_flags(CompareOptions, words, "compare", "")


def arms_of(*words):
    return [arm.to_dict() for arm in read_arms(options_of(*words))]


def test_factors_are_crossed_and_each_model_gets_its_family():
    words = ("--vary", "cfg=yolov5n.yaml,yolo11n.yaml", "--vary", "box_loss=ciou,eiou")
    arms = read_arms(options_of(*words))
    assert [(arm.name, arm.options["cfg"], arm.hyp.loss.label) for arm in arms] == [
        ("yolov5n/ciou", "yolov5n.yaml", "v5 ciou"),
        ("yolov5n/eiou", "yolov5n.yaml", "v5 eiou"),
        ("yolo11n/ciou", "yolo11n.yaml", "v8 ciou"),
        ("yolo11n/eiou", "yolo11n.yaml", "v8 eiou"),
    ]
    assert options_of(*flags_for(options_of(*words))) == options_of(*words)
    from_python = CompareOptions(vary={"cfg": [Path("yolov5n.yaml"), "yolo11n.yaml"], "box_loss": ("ciou", "eiou")})
    assert from_python == options_of(*words)


@pytest.mark.parametrize(
    "words",
    [
        ("img=160,320", "fraction=0.5,1"),
        ("imgsz=160", "320", "--vary", "fraction=0.5,", "1"),  # as PowerShell passes a list, and with a space
        ("img-size=160\N{FULLWIDTH COMMA}320", "fraction = 0.5, 1"),
    ],
)
def test_vary_as_people_type_it(words):
    assert arms_of("--vary", *words) == arms_of("--vary", "imgsz=160,320", "--vary", "fraction=0.5,1")


def test_none_is_a_value_and_lists_of_layers_come_from_python():
    arms = read_arms(CompareOptions(vary={"freeze": [None, 3, [0, 2]], "tile": [0, 128]}, freeze=(5,)))
    assert [arm.options["freeze"] for arm in arms[::2]] == [[], [3], [0, 2]]
    assert arms[0].applied_to(CompareOptions(freeze=(5,))).freeze == ()


def test_a_file_and_a_dict_give_the_same_arms_and_files_are_found_beside_it():
    Path("paper").mkdir()
    Path("paper/arms.yaml").write_text(ABLATION + "own: {hyp: own.yaml, epochs: 3}\nplain:\n")
    Path("paper/own.yaml").write_text("lr0: 0.003")
    arms = arms_of("--arms", "paper/arms.yaml")
    assert [arm["name"] for arm in arms] == ["baseline", "+CA", "+WIoU", "+both", "own", "plain"]
    assert arms[4:] == [
        {"name": "own", "hyp": {"lr0": 0.003}, "options": {"epochs": 3}},
        {"name": "plain", "hyp": {}, "options": {}},
    ]
    rows = {"baseline": {"cfg": Path("yolo11n.yaml")}, "+CA": {"cfg": "yolo11n-ca.yaml"}}
    assert [arm.to_dict() for arm in read_arms(CompareOptions(arms=rows))] == arms[:2]


def test_an_arm_takes_anothers_changes_with_a_merge_key():
    Path("arms.yaml").write_text("a: &a {epochs: 3, lr0: 0.01}\nb: {<<: *a, lr0: 0.02}")
    assert arms_of("--arms", "arms.yaml")[1] == {"name": "b", "hyp": {"lr0": 0.02}, "options": {"epochs": 3}}


def test_numpy_numbers_can_be_stored():
    options = CompareOptions(arms={"a": {"lr0": np.float32(0.02), "epochs": np.int64(3)}})
    assert json.dumps(options.to_dict())
    assert read_arms(options)[0].to_dict() == {"name": "a", "hyp": {"lr0": 0.02}, "options": {"epochs": 3}}


def test_a_shared_hyp_file_loses_only_what_an_arm_does_not_read():
    Path("hyp.yaml").write_text("box_loss: nwd\nnwd_pixels: 20\nlr0: 0.03\nmosaic: 0.5")
    arms = arms_of("--hyp", "hyp.yaml", "--vary", "box_loss=nwd,ciou", "optimizer=Muon,SGD")
    assert [arm["hyp"].get("nwd_pixels") for arm in arms] == [20, 20, None, None]
    assert {arm["hyp"]["mosaic"] for arm in arms} == {0.5}


def test_an_arm_that_names_its_family_is_not_held_to_the_models():
    Path("hyp.yaml").write_text("obj_pw: 2")
    arms = arms_of("--cfg", "yolo11n.yaml", "--hyp", "hyp.yaml", "--loss", "v5", "--box-loss", "iou")
    assert arms[0]["hyp"] == {"loss": "v5", "box_loss": "iou", "obj_pw": 2}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["imgsz"], "write a key and its values"),
        (["imgsz=320"], "two different values"),
        (["imgsz=320,320"], "two different values"),
        (["imgsz=320,big"], "--vary: imgsz: expected a whole number"),
        (["fraction=0.5,50"], "--vary: fraction: must be above 0 and at most 1"),
        (["imgz=1,2"], "unknown key. Did you mean 'imgsz'"),
        (["batch=8,16"], "same for all arms.*--batch-size"),
        (["data=a,b"], "same for all arms"),
        (["box_loss=ciou,xiou"], "--vary: box_loss: unknown box loss"),
        (["box=0.1,0.2", "--tune-gain"], "--tune-gain chooses"),
        (["loss=v4,v5", "--loss", "v4"], "replaces --loss"),
        (["nwd_pixels=6,12"], "would change nothing"),
        (["img=64,96", "imgsz=64,96"], "given twice"),
        (["box_loss=iou,giou", "--box-loss", "ciou"], "box_loss: the arms set it already"),
        (
            [f"{key}=0.1,0.2,0.3,0.4,0.5" for key in ("lr0", "box", "cls")],
            "at most 100 arms, and this one would have 125",
        ),
    ],
)
def test_a_wrong_vary_is_refused(words, message):
    with pytest.raises(IoULabError, match=message):
        arms_of("--vary", *words)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b: {imgsz: x}", "line 2: b: imgsz: expected a whole number"),
        ("b: {box_los: iou}", "line 2: b: box_los: unknown key. Did you mean 'box_loss'"),
        ("b: {imgsz:640}", "line 2: b: .*a space after the colon"),
        ("b: {nwd_pixels: 3}", "line 2: b: nwd_pixels: is not part of"),
        ("b: {seed: 3}", "line 2: b: seed is the same for all arms"),
        ("b: {cfg: [a, b]}", "line 2: b: cfg: expected a file's name"),
        ("b: {cfg: yolo11x-gone.yaml}", "line 2: b: .*not found"),
        ("b: {cfg: yolo11n.yaml, box: 0.05}", "line 2: b: box: 0.05 suits loss v5"),
        ("b: eiou", "line 2: b: expected an arm's name and its changes"),
        ("a: {epochs: 2}", "line 2: 'a' is given twice"),
    ],
)
def test_a_wrong_arms_file_is_refused_with_its_line(line, message):
    Path("arms.yaml").write_text(f"a: {{}}\n{line}\n")
    with pytest.raises(IoULabError, match=f"arms.yaml, {message}"):
        arms_of("--arms", "arms.yaml")
