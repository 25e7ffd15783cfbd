import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kenian_kernels.layout import Stage
from kenian_kernels.tables import FusedUpdate
from tests.kernels.problem import Backend, Problem, make_settings

triton = pytest.importorskip("triton", reason="Triton is built for Linux only")


@pytest.mark.slow
def test_the_interpreted_kernels_satisfy_the_contract():
    contract = Path(__file__).with_name("test_contract.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", contract],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_launch_compiles_for_the_gpu(capability, monkeypatch):
    """Use the real launcher, with a stub driver that only reports its target."""
    from triton.backends.compiler import GPUTarget

    from kenian_kernels.gpu.triton_kernels import run_stage
    from kenian_kernels.gpu.triton_launch import TRITON_TYPES, TritonUpdate

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
    )
    compiled, run = {}, run_stage.run

    def compile_only(*arguments, warmup, **options):
        compiled[arguments[-2:]] = run(*arguments, warmup=True, **options).asm

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(run_stage, "run", compile_only)
    monkeypatch.setattr(TritonUpdate, "__init__", FusedUpdate.__init__)
    Problem(
        Backend("triton"), [[make_settings(clip=1.0)]], sizes=[3] * 4, dtypes=list(TRITON_TYPES)
    ).run()

    assert len(compiled) == 3 * len(TRITON_TYPES) + 2
    for code in compiled.values():
        assert code["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{capability}" in code["ptx"]
        assert "atom." not in code["ptx"]
    for stage in (Stage.UPDATE_MOMENTS, Stage.APPLY_STEP):
        ptx = compiled[stage, TRITON_TYPES[torch.float32]]["ptx"]
        assert "ld.global.v4" in ptx  # the path for aligned chunks
        assert "ld.global.b32" in ptx  # the path for unaligned chunks
