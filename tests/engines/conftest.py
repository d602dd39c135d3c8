import pytest
import torch

from stlgym.stl import tensors

torch.set_num_threads(1)
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["numba", "torch", pytest.param("cuda", marks=NO_GPU)])
def device(request, monkeypatch):
    """The device for a test's tensors. As "torch", CPU tensors take the engine that a GPU runs."""
    if request.param == "torch":
        monkeypatch.setattr(tensors, "uses_numba", lambda device: False)
    return "cuda" if request.param == "cuda" else "cpu"
