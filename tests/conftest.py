import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from mtp_ops.ops import _capture, _cuda

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("MTP_OPS_TEST_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        assert _cuda.extension is not None, "there is a GPU, but the kernels are not built"


def _on_gpu(path):
    return pytest.param(path, marks=pytest.mark.cuda, id=f"cuda-{path}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", *map(_on_gpu, _cuda.PATHS)])
def op_device(request, monkeypatch):
    """The CPU, then the GPU with each path of the ops forced."""
    if request.param == "cpu":
        return "cpu"
    monkeypatch.setenv(_cuda.PATH_VARIABLE, request.param)
    return "cuda"


@pytest.fixture
def capturing(monkeypatch, device):
    """Loads a decoder whose passes are captured but not compiled; on the CPU, in imitation."""
    import checkpoints
    import simulated_graphs

    if device == "cpu":
        monkeypatch.setattr(_capture, "lane", lambda device: simulated_graphs.CALLING_LANE)

    def load(folder, drafts=3, **settings):
        decoder = checkpoints.load(folder, device, drafts, chunk=2048, **settings)
        decoder._engine().captures = True
        return decoder

    return load


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield
