import pytest
import torch

from ioulab.system.devices import why_unusable

CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def problem_with(monkeypatch):
    def ask(architectures, capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _device: "test GPU")
        return why_unusable(torch.device("cuda"))

    return ask


@pytest.mark.parametrize(
    ("architectures", "capability"),
    [
        (CU126, (7, 5)),
        (CU126, (8, 9)),  # an RTX 40 runs sm_86
        (CU130, (12, 0)),
        (CU130, (13, 0)),  # from PTX
        (["sm_80", "compute_80"], (12, 0)),
        (["sm_90a"], (9, 0)),
        (["gfx90a", "gfx1100"], (11, 0)),  # ROCm
    ],
)
def test_a_gpu_with_a_usable_kernel_is_accepted(problem_with, architectures, capability):
    assert problem_with(architectures, capability) is None


@pytest.mark.parametrize(
    ("architectures", "capability", "advice"),
    [
        (CU126, (12, 0), "a newer CUDA"),  # an RTX 50
        (CU126, (10, 0), "a newer CUDA"),
        (CU130, (6, 0), "an older CUDA"),
        (CU130, (7, 0), "an older CUDA"),  # sm_75 has its major version, but a higher minor one
    ],
)
def test_a_gpu_with_no_kernel_gets_advice_in_the_right_direction(problem_with, architectures, capability, advice):
    problem = problem_with(architectures, capability)
    assert "no kernels for the test GPU" in problem
    assert advice in problem
