"""The pretend device keeps CUDA's rules, so that a test which passes on it means something."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tests.pretend_cuda import environment, pretend_cuda, reset


@pytest.mark.parametrize("inference", [False, True])
def test_counts(inference):
    with pretend_cuda() as used, torch.inference_mode(inference):
        assert torch.cuda.is_available() and not used.has_context and find_spec("triton") is None
        x = torch.tensor(np.ones((5, 4, 3)), device="cuda")
        y = (x.reshape(20, 3).T * 2).sum()
        assert x.is_cuda and y.device == torch.device("cuda:0") and y.item() == 120 and x.cpu().numpy().sum() == 60
        assert (used.launches, used.uploads, used.downloads, used.synchronisations) == (2, 1, 1, 1)
        reset()
        torch.linalg.qr(x)
        assert used.launches == 5 and used.contexts == {0}
        assert x[x > 0].is_cuda and x[torch.arange(2)].is_cuda and x[[0, 1]].is_cuda
        assert (used.synchronisations, used.uploads) == (1, 2)
    assert not torch.cuda.is_available()


def test_it_refuses_what_cuda_refuses():
    with pretend_cuda(2, memory=1000):
        x = torch.ones(3, device="cuda")
        for wrong in (
            lambda: x + torch.ones(3),
            lambda: x + x.to("cuda:1"),
            lambda: x.to("cuda:2"),
            lambda: torch.ones(3)[x.long()],
            lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
            lambda: torch.rand(3, generator=torch.Generator("cuda")),
            lambda: torch.ones(1000, device="cuda"),
        ):
            with pytest.raises(RuntimeError):
                wrong()
        for wrong in (x.numpy, lambda: np.asarray(x), lambda: x * np.ones(3)):
            with pytest.raises(TypeError):
                wrong()
        assert (x + torch.tensor(1.0)).is_cuda


def test_modules_copies_and_threads():
    with pretend_cuda() as used:
        module = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.Linear(3, 1)).to("cuda")
        with torch.random.fork_rng([0]):
            x = torch.randn(4, 2, 3, device="cuda")
        module(x).sum().backward()
        assert all(each.is_cuda and each.grad.is_cuda for each in module.parameters()) and used.tf32_launches == 2
        assert copy.deepcopy(x).is_cuda and pickle.loads(pickle.dumps(x)).is_cuda and torch.vmap(torch.sin)(x).is_cuda
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: (x + 1).is_cuda).result()


@pytest.mark.cluster
@pytest.mark.parametrize("triton", [False, True])
def test_another_process(triton):
    if triton:
        pytest.importorskip("triton")
    code = f"""
import gmdist, torch
from tests.pretend_cuda import usage
assert torch.cuda.device_count() == 2 and not usage().has_context
gmdist.sample(gmdist.Network(width=4, depth=1, weights="uniform"), 8, device="cuda")
assert usage().contexts == {{2}} and ("layer_kernel" in usage().operations) == {triton}, usage()
"""
    env = os.environ | environment(4, triton=triton) | {"CUDA_VISIBLE_DEVICES": "2,0"}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)
