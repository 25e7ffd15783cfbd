import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kenian_kernels.gpu import cuda_launch
from tests.kernels.problem import Backend

# Triton reads TRITON_INTERPRET at import, so test_triton.py sets it in a subprocess.
if os.environ.get("TRITON_INTERPRET") == "1":
    FUSED_BACKENDS = ["triton-interpreted"]
else:
    GPU_BACKENDS = [pytest.param(b, marks=pytest.mark.gpu) for b in ("triton-gpu", "cuda-gpu")]
    FUSED_BACKENDS = ["cpu", "cuda-emulated", *GPU_BACKENDS]


@pytest.fixture(scope="session")
def nvcc():
    return shutil.which("nvcc") or pytest.skip("needs nvcc")


@pytest.fixture(scope="session")
def emulated_library(nvcc, tmp_path_factory):
    target = tmp_path_factory.mktemp("cuda") / "emulated.so"
    header = Path(__file__).with_name("emulated_cuda.h")
    host_flags = "-fPIC,-ffp-contract=off,-fsanitize=alignment,-fsanitize-undefined-trap-on-error"
    flags = ["-x", "c++", "-std=c++17", "--shared", f"-Xcompiler={host_flags}", "-include", header]
    subprocess.run([nvcc, *flags, cuda_launch.SOURCE, "-o", target], check=True)
    return cuda_launch.load_library(target)


@pytest.fixture(params=FUSED_BACKENDS)
def backend(request, monkeypatch):
    """Return each fused back end: native, emulated or interpreted."""
    name, _, mode = request.param.partition("-")
    if name == "cuda":
        request.getfixturevalue("nvcc")
    if mode == "emulated":
        library = request.getfixturevalue("emulated_library")
        monkeypatch.setattr(cuda_launch, "get_library", lambda device: library)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    return Backend(name, "cuda" if mode == "gpu" else "cpu")
