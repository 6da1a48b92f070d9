import ast
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

import ioulab
from ioulab import IoULabError
from ioulab.cli.commands import COMMANDS
from ioulab.cli.flags import parse_flags
from ioulab.config.hyp import build_hyp, read_hyp
from ioulab.config.options.training import TrainOptions

CLEAN = "loss: v4\nbox_loss: eiou\nlr0: 0.001\n"
SCRATCH_LOW = (
    "lr0 0.01, lrf 0.01, momentum 0.937, weight_decay 0.0005, warmup_epochs 3, warmup_momentum 0.8, "
    "warmup_bias_lr 0.1, box 0.05, cls 0.5, cls_pw 1, obj 1, obj_pw 1, iou_t 0.2, anchor_t 4, fl_gamma 0, hsv_h 0.015, "
    "hsv_s 0.7, hsv_v 0.4, degrees 0, translate 0.1, scale 0.5, shear 0, perspective 0, flipud 0, fliplr 0.5, "
    "mosaic 1, mixup 0, copy_paste 0"
)
BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 8)}]\n" for old, new in zip("abcdefghi", "bcdefghij", strict=True)
)


def read(tmp_path, content, **flags):
    (tmp_path / "hyp.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_hyp(tmp_path / "hyp.yaml", flags)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0"),
        "---\n# mine\nloss: V4  # why\nbox_loss: 'EIoU'\nlr0: 1e-3",
        '{"loss": "v4", "box_loss": "eiou", "lr0": 0.001}',
    ],
)
def test_a_hyp_file_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("loss: v5\nbox_los: eiou", r"line 2: box_los: unknown hyp key\. Did you mean 'box_loss'"),
        ("box_loss: eiuo", r"line 1: box_loss: .*Did you mean 'eiou'"),
        ("loss: v7", "one of v3, v4, v5, v8"),
        ("loss: v3\nbox_loss: eiou", "line 2: box_loss: applies under loss v4 or v5"),
        ("xy_loss: mse", "applies under loss v3"),
        ("inner_ratio: 0.8", "not part of the v5 ciou loss"),
        ("lr0: 0,01", "expected a number such as 0.5"),
        ("lr0: .nan", "expected a number"),
        ("lr0:", "needs a value"),
        ("mosaic: 2", "at most 1"),
        ("box: 1\nbox: 2", "line 2: 'box' is given twice"),
        ("box_loss:eiou", "space after the colon"),
        ("box_loss = eiou", "line 1"),
        ("loss: v5\n\tbox: 1", "line 2"),
        ("# café\n".encode("cp1252"), "Save it as UTF-8"),
        ("box: " + "[" * 5000, "limits|nesting depth"),
        ("box: &a [*a]", "limits"),
        (BOMB, "limits"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_hyp_file_is_named_with_its_cause(tmp_path, content, message):
    with pytest.raises(IoULabError, match=r"hyp\.yaml.*" + message):
        read(tmp_path, content)


def test_yolov5s_file_means_its_recipe(tmp_path):
    hyp = read(tmp_path, "\n".join(pair.replace(" ", ": ") for pair in SCRATCH_LOW.split(", ")))
    assert hyp.to_dict() == read_hyp(Path("data/hyps/hyp.scratch-low.yaml"), {}).to_dict()
    assert (hyp.recipe.optimizer, hyp.loss.obj_target) == ("SGD", "score")
    assert "recipe: yolov5" in hyp.notes[0]
    assert "copy_paste is skipped" in build_hyp({"copy_paste": 0.1}).notes[0]


def test_what_the_user_wrote_wins(tmp_path):
    assert read(tmp_path, "recipe: yolov5\nloss: v3\nobj: 2").loss.to_dict().items() >= {"obj": 2, "box": 1}.items()
    assert read(tmp_path, "optimizer: SGD", optimizer="AdamW").recipe.lr0 == 0.002
    assert read(tmp_path, "optimizer: Muon\nlr0: 0.02\nadamw_lr0: 0.01", optimizer="SGD").recipe.lr0 == 0.01
    assert read(tmp_path, "lr0: 0.3", optimizer="AdamW").recipe.lr0 == 0.3


def test_yolov5s_flags_and_their_short_forms():
    options = parse_flags(
        TrainOptions, ["--img", "320", "--batch", "-1", "--epoch=3", "--weights", "", "--cache"], "", ""
    )
    assert options == TrainOptions(imgsz=320, batch_size=-1, epochs=3, cache="ram")


def test_bad_flags(refused):
    refused(["train", "--epochs", "0"], "--epochs", "at least 1")
    refused(["train", "--hpy", "x"], "Did you mean '--hyp'")
    refused(["trian"], "Did you mean 'train'")
    refused(["convert", "somewhere", "--out", "x"], "--to")
    for name, command in COMMANDS.items():
        for flag, advice in command.options.REFUSED.items():
            refused([name, flag], flag, advice)


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (["--help"], "Each command has its own --help"),
        *(([name, "--help"], "--help") for name in COMMANDS),
        (["train", "--hyp", "typo.yaml"], "Did you mean 'box_loss'"),
        (["compare", "--hyp", "hyp.ciou.yaml", "typo.yaml"], "Did you mean 'box_loss'"),
    ],
    ids=str,
)
def test_help_and_hyp_mistakes_do_not_wait_for_torch(tmp_path, arguments, answer):
    (tmp_path / "typo.yaml").write_text("box_los: eiou")
    script = (
        f"import atexit, sys; sys.path.insert(0, {str(ROOT)!r});"
        "atexit.register(lambda: print({'torch', 'cv2', 'numpy', 'tabulate'} & set(sys.modules)));"
        f"from ioulab.cli.main import main; main({arguments})"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert answer in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout.endswith("set()\n")


def test_type_checkers_see_the_same_public_names_as_python():
    tree = ast.parse(Path(ioulab.__file__).read_text(encoding="utf-8"))
    declared = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    assert declared == set(ioulab.__all__)
