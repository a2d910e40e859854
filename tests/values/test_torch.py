"""Real PyTorch, on the CPU."""

import importlib.util

import pytest

from tests.support.environments import unavailable

TRAINING = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 600), nn.Dropout(0.5), nn.Linear(600, 1))
    def forward(self, x):
        return self.layers(x)

def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        schedule.step()

@torch.no_grad()
def weights():
    return torch.cat([p.flatten() for p in model.parameters()]).tolist(), torch.is_grad_enabled()

model = Net()
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
"""


@pytest.fixture(autouse=True)
def _torch():
    if not importlib.util.find_spec("torch"):
        unavailable("needs torch")


def test_training_resumes_exactly_where_it_stopped(here, tmp_path):
    here.run(TRAINING, "train(2)")
    assert here.save(tmp_path).skipped == {}
    at_save = here["weights()"]
    here.run("train(3)")
    uninterrupted = here["weights()"]

    assert here.reset().load(tmp_path).skipped == {}
    here.run("train(3)")
    assert here["weights()"] == uninterrupted != at_save


def test_a_model_travels_with_its_class(here):
    here.run(TRAINING, "model.eval()")
    output = "model(torch.ones(4)).item()"
    expected, parcel = here[output], here.pack("model")
    here.reset().unpack("model", parcel)
    here.run("import torch")
    assert here[output] == expected
    assert here["type(model) is Net, len(Net().layers)"] == [True, 3]


def test_tensors_keep_their_kind_and_their_shared_memory(here):
    here.run("""
        import torch
        base = torch.arange(400_000.0)
        x = [
            base, base[5:9:2], torch.ones(2, dtype=torch.bfloat16), torch.empty(0),
            torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(1)),
            torch.eye(2).to_sparse(), torch.tensor(1j).conj(), torch.empty(2, device="meta"),
        ]
    """)
    expected, parcel = here["repr(x)"], here.pack("x").read_bytes()
    assert here.pack("x").read_bytes() == parcel
    here.unpack("y", here.pack("x"))
    assert here["repr(y)"] == expected
    here.run("y[0][5] = -1")
    assert here["y[1].tolist(), x[1].tolist()"] == [[-1, 7], [5, 7]]


def test_a_device_that_is_not_here_becomes_one_that_is(here):
    here.run("import torch\ndevice = torch.device('cuda:99')")
    here.unpack("device", here.pack("device"))
    assert here["torch.ones(1).to(device).item()"] == 1


def test_a_tensor_from_a_tpu_arrives_on_a_device_that_is_here(here):
    # Without torch_xla, only the device is pretended. How such a tensor pickles is PyTorch's own.
    here.run("""
        import torch

        class OnTpu(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), options=None):
                if any(arguments[0] is tensor for tensor in x if arguments):
                    if function == torch.Tensor.device.__get__:
                        return torch.device("xla:0")
                    if function is torch.Tensor.cpu:
                        return arguments[0].clone()
                return function(*arguments, **options or {})

        x = [torch.ones(2, dtype=torch.bfloat16), torch.ones(2, requires_grad=True)]
        expected, tpu = repr(x), OnTpu().__enter__()
    """)
    try:
        parcel = here.pack("x")
    finally:
        here.run("tpu.__exit__(None, None, None)")
    assert b"_rebuild_device_tensor" in parcel.read_bytes()
    here.unpack("y", parcel)
    assert here["repr(y)"] == here["expected"]
