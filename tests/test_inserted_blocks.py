"""The blocks that users insert, each against its paper's formula."""

from pathlib import Path

import pytest
import torch
from conftest import forget_plugins
from test_export import QUICK
from tiny_networks import INSERTED_BLOCKS, random_checkpoint, tiny_anchor_free_yaml
from torch.nn import functional

import ioulab
from ioulab.checkpoints.checkpoint import load_checkpoint
from ioulab.models.attention import ECA, EMA, CoordAtt, SimAM
from ioulab.models.blocks import PConv
from ioulab.models.neck_blocks import BiFPN, BiFPNConcat, DySample
from ioulab.models.registry import BLOCKS

FEATURES = torch.randn(2, 16, 3, 5, generator=torch.Generator().manual_seed(0))


def test_eca_gates_by_neighbouring_channels():
    assert [ECA(channels).excite.kernel_size[0] for channels in (16, 64, 128, 1024, 2048)] == [3, 3, 5, 5, 7]
    block = ECA(16)
    block.excite.weight.data = torch.tensor([[[0.0, 0, 2]]])
    next_means = functional.pad(FEATURES.mean((2, 3))[:, 1:], (0, 1))
    torch.testing.assert_close(block(FEATURES), FEATURES * (2 * next_means).sigmoid()[..., None, None])


def test_coordinate_attention_gates_rows_and_columns():
    block = CoordAtt(16).eval()
    rows = block.excite_rows(block.squeeze(FEATURES.mean(3, keepdim=True))).sigmoid()
    columns = block.excite_columns(block.squeeze(FEATURES.mean(2, keepdim=True))).sigmoid()
    torch.testing.assert_close(block(FEATURES), FEATURES * rows * columns)


def test_simam_gates_by_the_inverse_of_the_least_energy():
    variance, mean = torch.var_mean(FEATURES, (2, 3), correction=0, keepdim=True)
    energy = 4 * (variance + 1e-4) / ((FEATURES - mean) ** 2 + 2 * variance + 2e-4)
    torch.testing.assert_close(SimAM(16)(FEATURES), FEATURES * (1 / energy).sigmoid())


def test_ema_crosses_its_two_branches_within_each_group():
    block = EMA(16, groups=4)
    group = FEATURES[1:, 4:8]
    gates = [block.excite(group.mean(axis, keepdim=True)).sigmoid() for axis in (2, 3)]
    branches = [block.norm(group * gates[0] * gates[1])[0], block.conv(group)[0]]
    logits = sum(
        torch.einsum("c,chw->hw", first.mean((1, 2)).softmax(0), second) for first, second in (branches, branches[::-1])
    )
    torch.testing.assert_close(block(FEATURES)[1:, 4:8], group * logits.sigmoid())


def test_a_partial_convolution_touches_a_quarter_of_the_channels():
    block = PConv(16)
    assert (block(FEATURES) == FEATURES).all(3).all(2).all(0).tolist() == [False] * 4 + [True] * 12
    assert sum(parameter.numel() for parameter in block.parameters()) == 4 * 4 * 9


def test_bifpn_weighs_its_inputs_by_normalised_weights():
    inputs = [FEATURES, FEATURES.square(), FEATURES.exp()]
    weighted = [maps * weight / 4.0001 for maps, weight in zip(inputs, (3, 1, 0), strict=True)]
    for block, expected in ((BiFPN([16] * 3), sum(weighted)), (BiFPNConcat([16] * 3), torch.cat(weighted, 1))):
        block.weights.data = torch.tensor([3.0, 1, -5])
        torch.testing.assert_close(block(inputs), expected)
    with pytest.raises(ValueError, match="equal channels"):
        BiFPN([16, 32])


@torch.no_grad()
def test_dysample_is_bilinear_until_a_group_moves_its_points():
    block = DySample(16)
    block.offsets.weight.zero_()
    block.offsets.bias.zero_()
    bilinear = functional.interpolate(FEATURES, scale_factor=2, mode="bilinear")
    torch.testing.assert_close(block(FEATURES), bilinear)
    block.offsets.bias[:4] = 4  # the first group looks one input pixel to the right
    torch.testing.assert_close(block(FEATURES)[:, :4, :, :-2], bilinear[:, :4, :, 2:])
    torch.testing.assert_close(block(FEATURES)[:, 4:], bilinear[:, 4:])


@pytest.mark.slow
def test_all_of_them_train_and_export(cli, quick):
    assert cli(*quick, "--cfg", tiny_anchor_free_yaml(*INSERTED_BLOCKS)).code == 0
    outcome = cli("export", "--include", "onnx", "openvino", "--dynamic", *QUICK)
    assert outcome.code == 0, outcome.err


def test_a_plugins_block_keeps_its_name_and_is_never_mixed_up_with_the_built_in_one(cli, monkeypatch):
    built_in = BLOCKS["SimAM"]
    cfg = tiny_anchor_free_yaml([-1, 1, "SimAM", []])
    with_built_in = random_checkpoint(cfg).rename("built_in.pt")
    monkeypatch.setitem(BLOCKS, "SimAM", built_in)  # so that it is put back
    Path("mine.py").write_text("import ioulab, torch\n@ioulab.register_block\nclass SimAM(torch.nn.Identity): pass")
    with pytest.raises(ioulab.IoULabError, match=r"IoULab's own SimAM, and mine\.py"):
        ioulab.load(with_built_in, plugin="mine.py")
    with_plugin = random_checkpoint(cfg)
    assert load_checkpoint(with_plugin).network.plugin_blocks() == {"SimAM": "mine.py"}
    forget_plugins()
    BLOCKS["SimAM"] = built_in
    with pytest.raises(ioulab.IoULabError, match=r"add --plugin mine\.py"):
        load_checkpoint(with_plugin)
