"""Users' modules on the pretend card."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import gmdist
from gmdist import Network
from tests.literal import agreement, literal_outputs
from tests.pretend_cuda import pretend_cuda

TWO = [[1.0, -2.0], [0.5, 1.0]]
#: Torch's switches cannot all be set back from outside, so they are tried in a process of their own.
SWITCHES = """
import torch, gmdist
from torch import backends, nn
from tests.pretend_cuda import pretend_cuda

def read(setting):
    try:
        return setting()
    except RuntimeError:
        return "mixed"

def settings():
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    newer = backends, matmul, cudnn, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul
    older = torch.get_float32_matmul_precision, lambda: cudnn.allow_tf32, lambda: matmul.allow_tf32
    return [each.fp32_precision for each in newer], [read(each) for each in older]

def factory():
    seen.append(settings())
    return nn.Sequential(nn.Conv1d(1, 2, 2), nn.Flatten(), nn.Linear(4, 1))

for change in [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'none'; assert backends.cuda.matmul.fp32_precision == 'none'",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.allow_tf32 = False",
    "backends.cudnn.conv.fp32_precision = 'tf32'",
]:
    exec(change)
    before, seen = settings(), []
    with pretend_cuda() as used:
        gmdist.sample_module(factory, 2, inputs=torch.ones(1, 1, 3), device="cuda")
        try:
            gmdist.sample_module(lambda: 1 / 0, 2, inputs=torch.ones(1, 1, 3), device="cuda")
        except ZeroDivisionError:
            pass
    assert used.operations["convolution"] and not used.tf32_launches, change
    newer, older = seen[-1]  # the first calls only watch the factory, on the CPU
    assert newer[4] == "ieee" and ("mixed" in before[1] or "mixed" not in older), change
    assert settings() == before, (change, settings(), before)
"""


def test_modules_match_a_literal_network():
    def factory():
        return nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1))

    with pretend_cuda() as used:
        ours = gmdist.sample_module(factory, 320, inputs=TWO, device="cuda").output.values
    assert agreement(ours, literal_outputs(Network([3], init="pytorch"), 4000, TWO)) > 1e-4
    assert used.downloads <= 320 / 80 + 2 and used.synchronisations == 0


def test_dropout_on_the_card_that_was_named_follows_the_seed():
    def outputs(seed):
        return gmdist.sample_module(nn.Dropout, 3, inputs=torch.ones(1, 30), seed=seed, device="cuda:0").output.values

    with pretend_cuda(cards=2), torch.cuda.device(1):
        np.testing.assert_array_equal(outputs(0), outputs(0))
        assert (outputs(0) != outputs(1)).any()


def test_tf32_is_off_while_drawing():
    with pretend_cuda() as used:
        gmdist.sample_module(lambda: nn.Conv1d(1, 1, 2), 2, inputs=torch.ones(1, 1, 3), device="cuda")
    assert used.operations["convolution"] and not used.tf32_launches
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.cluster
def test_tf32_is_put_back_however_the_user_set_it():
    result = subprocess.run([sys.executable, "-c", SWITCHES], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
