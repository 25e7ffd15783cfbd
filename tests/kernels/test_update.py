import numpy as np
import pytest
import torch
from torch.testing import assert_close

from kenian_kernels import Slot, Update, create_state_buffer, update
from kenian_kernels.cpu import launch
from tests.kernels.problem import Backend, Problem, assert_bitwise_equal, make_settings

CPU = Backend("cpu")
ADAMW = np.array([[make_settings(cap=0.0)]])

LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "replicas innermost": lambda t: t.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "non-dense": lambda t: t.repeat_interleave(2, dim=2)[:, :, ::2],
}


def make_slot(param):
    return Slot(param, create_state_buffer(param), create_state_buffer(param))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("changed_indices", [(0,), (1, 3), (4,), (0, 1, 2, 3, 4)])
def test_results_are_independent_of_strides(layout, changed_indices):
    def run_update(apply_layout):
        problem = Problem(CPU, [[make_settings(), make_settings(lr=0.5, clip=1.0)]], sizes=(12,))
        tensors = [t.view(2, 3, 4) for t in (*problem.slots[0][:4], problem.grads[0])]
        tensors = [apply_layout(t) if i in changed_indices else t for i, t in enumerate(tensors)]
        problem.slots, problem.grads = [Slot(*tensors[:4])], tensors[4:]
        return problem.run(2).get_tensors()

    assert_close(run_update(LAYOUTS[layout]), run_update(LAYOUTS["contiguous"]))


def test_a_broadcast_gradient_is_read_as_its_values():
    def run_update(grad):
        param = torch.ones(100)
        Update([make_slot(param)])([grad], [1], ADAMW)
        return param

    assert_bitwise_equal(
        run_update(torch.tensor(2.0).expand(100)), run_update(torch.full((100,), 2.0))
    )


def test_the_device_selects_the_back_end_and_a_tensor_subclass_uses_the_reference():
    class Tagged(torch.Tensor):
        pass

    assert Update([make_slot(torch.ones(3))]).backend == "cpu"
    tagged = make_slot(torch.ones(3).as_subclass(Tagged))
    assert Update([tagged]).backend == "torch"
    with pytest.raises(ValueError, match="plain tensors on one device"):
        Update([tagged], backend="cpu")


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_gpu_back_end_rejects_cpu_tensors(name):
    with pytest.raises(ValueError, match=f"{name} back end cannot update tensors on cpu"):
        Update([make_slot(torch.ones(3))], backend=name)


def test_is_current_detects_a_changed_address():
    param = torch.nn.Parameter(torch.ones(3))
    update = Update([make_slot(param)])
    assert update.is_current()
    param.data = torch.ones(3)
    assert not update.is_current()


def test_autograd_rejects_a_graph_from_before_the_step():
    param = torch.nn.Parameter(torch.ones(3))
    loss = (param * param).sum()
    Update([make_slot(param)])([torch.ones(3)], [1], ADAMW)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("grads", "settings", "message"),
    [
        ([torch.ones(1)], ADAMW, r"shape \(1,\) does not fit"),
        ([], ADAMW, r"len\(grads\) is 0"),
        ([torch.ones(3).to_sparse()], ADAMW, "sparse"),
        ([torch.ones(3)], ADAMW[:, :, :5], "settings have shape"),
        ([torch.ones(3)], np.array([[make_settings(cap=0.1)]]), "needs a slice_avg"),
    ],
)
def test_invalid_arguments_raise_before_any_write(grads, settings, message):
    slot = make_slot(torch.ones(3))
    with pytest.raises((ValueError, TypeError), match=message):
        Update([slot])(grads, [1], settings)
    assert slot.param.tolist() == [1, 1, 1]
    assert not slot.exp_avg.any()


def test_mismatched_tensors_raise():
    slot = make_slot(torch.ones(3))
    for state in (torch.zeros(2), torch.zeros(3, dtype=torch.float64)):
        with pytest.raises(ValueError, match="does not fit its parameter"):
            Update([slot._replace(exp_avg=state)])
    with pytest.raises(ValueError, match="replicas=2 does not match"):
        Update([slot], replicas=2)
    with pytest.raises(ValueError, match="backend must be one of"):
        Update([slot], backend="metal")
    with pytest.raises(TypeError, match="real floating-point"):
        create_state_buffer(torch.ones(3, dtype=torch.complex64))


def test_a_back_end_that_cannot_launch_is_skipped(monkeypatch):
    """`CpuUpdate` replaces both GPU back ends."""

    class WithoutCompiler(launch.CpuUpdate):
        def launch(self, *_):
            raise RuntimeError("Failed to find C compiler.")

    def choose_backend(**classes):
        for backend, name in classes.items():
            monkeypatch.setitem(update._BACKEND_CLASSES, backend, (launch.__name__, name))
        return update._find_gpu_backend.__wrapped__(torch.device("cpu"), torch.float32)

    monkeypatch.setattr(launch, "WithoutCompiler", WithoutCompiler, raising=False)
    assert choose_backend(triton="CpuUpdate") == "triton"
    assert choose_backend(triton="WithoutCompiler", cuda="CpuUpdate") == "cuda"
    with pytest.warns(RuntimeWarning, match="plain PyTorch.*triton: Failed to find C compiler"):
        assert choose_backend(cuda="WithoutCompiler") == "torch"


@pytest.mark.parametrize("name", ["cpu", "torch"])
@pytest.mark.parametrize("capturable", [False, True])
def test_each_execution_needs_its_own_staging(name, capturable):
    slot = make_slot(torch.zeros(3))
    update = Update([slot], 1, name, capturable)
    for _ in range(2):
        before = slot.param.clone()
        with pytest.raises(RuntimeError, match="not staged"):
            update.execute([torch.ones(3)])
        assert_bitwise_equal(slot.param, before)
        update([torch.ones(3)], [1], ADAMW)


def test_capture_raises_without_capturable_and_during_staging(monkeypatch):
    fused = Update([make_slot(torch.zeros(3))])
    fused.stage([1], ADAMW)
    monkeypatch.setattr(update, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="capturable=True"):
        fused.execute([torch.ones(3)])
    with pytest.raises(RuntimeError, match="stage outside"):
        fused.stage([1], ADAMW)
