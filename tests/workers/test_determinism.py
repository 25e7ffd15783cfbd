import pytest
import torch

from kenian_workers.context import Context
from kenian_workers.reproducibility.determinism import run_on_device, use_tf32
from tests.workers.toys import register_plugin, register_toy, run_trials, strip_timing


@pytest.fixture(autouse=True)
def _restore_cudnn_flag():
    allow_tf32 = torch.backends.cudnn.allow_tf32
    yield
    torch.backends.cudnn.allow_tf32 = allow_tf32


def get_modes():
    return torch.get_deterministic_debug_mode(), torch.backends.cuda.flash_sdp_enabled()


def call_nondeterministic_kernel():
    torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    return get_modes()


def test_fused_attention_is_used_only_while_every_kernel_is_deterministic():
    assert run_on_device("cuda", get_modes) == (2, True)
    with pytest.warns(UserWarning, match="deterministic"):
        assert run_on_device("cuda", call_nondeterministic_kernel) == (1, False)
    assert get_modes() == (0, True)


def test_the_gpu_setup_leaves_the_tf32_flags_consistent():
    def read_flags():
        with torch.backends.cudnn.flags(enabled=False):  # as Wav2Vec2's loss does
            pass
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        return cudnn.allow_tf32, cudnn.conv.fp32_precision == "tf32", matmul.allow_tf32

    def read_flags_with_tf32():
        with use_tf32(True):
            tf32_flags = read_flags()
        return tf32_flags, read_flags()

    assert run_on_device("cuda", read_flags_with_tf32) == ((True,) * 3, (False,) * 3)


@pytest.mark.filterwarnings("ignore:put_")
@pytest.mark.usefixtures("registry")
@pytest.mark.parametrize("packed", [False, True])
def test_only_the_trial_that_needs_a_nondeterministic_kernel_records_the_fallback(packed):
    class NondeterministicSGD(torch.optim.SGD):
        def step(self):
            if self.defaults["momentum"]:
                call_nondeterministic_kernel()
            super().step()

    name = register_plugin(
        lambda model, momentum=0.0: NondeterministicSGD(model.parameters(), 0.1, momentum)
    )
    task = register_toy(), name, [(0, {}), (0, {"momentum": 0.5})], packed
    first, second = run_on_device("cuda", lambda: run_trials(*task, context=Context()))
    assert strip_timing(first) == strip_timing(run_trials(*task)[0])
    assert not second.diverged
    assert second.fallbacks == [
        "put_ has no deterministic implementation, so equal arms may not tie."
    ]
