import pytest
import torch
from torch import nn

from gmdist.sampling.modules.inputs import as_module_inputs
from gmdist.sampling.modules.observe import Watch, observe


def small():
    return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Linear(6, 2))


@pytest.mark.parametrize("loss", [None, lambda output: output.square().mean()])
def test_a_batch_of_modules_is_observed_as_each_is_alone(loss):
    torch.manual_seed(0)
    modules, inputs, watch = (
        [small() for _ in range(4)],
        as_module_inputs(torch.randn(5, 3)),
        Watch(("1", "*"), loss=loss),
    )
    parameters, buffers = torch.func.stack_module_state(modules)
    with torch.no_grad():
        together = torch.func.vmap(lambda state: observe(modules[0], inputs, watch, state))(parameters | buffers)
        alone = [observe(each, inputs, watch) for each in modules]
    assert list(together) == list(alone[0]) and len(together) == (10 if loss else 5)
    for name, values in together.items():
        torch.testing.assert_close(values, torch.stack([each[name] for each in alone]))
