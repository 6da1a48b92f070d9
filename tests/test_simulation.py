from pathlib import Path

import pytest
import torch
from conftest import forget_plugins, table
from PIL import Image

from ioulab.simulation.regression import regression_errors, start_points

MEAN_ERRORS = {  # at steps 0, 20, 50, 100 and 200
    "iou": (3.878, 3.673, 3.535, 3.475, 3.436),
    "giou": (3.878, 2.359, 1.128, 0.344, 0.017),
    "diou": (3.878, 2.967, 1.664, 0.417, 0.031),
    "ciou": (3.878, 2.820, 1.452, 0.287, 0.004),
    "eiou": (3.878, 2.370, 1.164, 0.211, 0.002),
}


@pytest.mark.slow
def test_the_classic_five_give_the_known_errors(cli):
    assert cli("simulate").code == 0
    rows = table("runs/simulate/exp/errors.csv")
    for name, expected in MEAN_ERRORS.items():
        assert [float(rows[step][name]) for step in (0, 20, 50, 100, 200)] == pytest.approx(expected, abs=0.002)
    with Image.open("runs/simulate/exp/regression.gif") as animation:
        assert animation.n_frames > 30


def test_many_points_keep_their_order():
    points = start_points(130)
    assert torch.allclose(
        regression_errors("diou", points, 10)[:, -3:], regression_errors("diou", points[-3:], 10), atol=1e-5
    )


@pytest.mark.slow
def test_plugins_mixes_and_losses_with_state(cli):
    Path("mine.py").write_text(
        "import ioulab\n@ioulab.register_box_loss\ndef mine(a, b): return ioulab.box_loss(a, b, 'diou')"
    )
    losses = ["mine", "diou", "0.5*ciou+0.5*nwd", "wiou3"]
    outcome = cli("simulate", "--plugin", "mine.py", "--box-loss", *losses, "--points", 5, "--steps", 20)
    forget_plugins()
    first, *_, last = table("runs/simulate/exp/errors.csv")
    assert outcome.code == 0
    assert last["mine"] == last["diou"]
    assert all(float(last[name]) < float(first[name]) for name in list(last)[1:])
