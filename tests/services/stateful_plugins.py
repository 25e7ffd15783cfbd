"""Sources of plug-ins that change their process, crash it or fill it, by file name."""

_HEADER = """
import ctypes, os, time
import torch
from kenian.optim import AdamW
from kenian_workers import register_optimizer, register_training
"""

_BODIES = {
    "float64.py": """
torch.set_default_dtype(torch.float64)

@register_optimizer("float64")
def build(model, lr=1e-3):
    return AdamW(model.parameters(), lr=lr)
""",
    "patching.py": """
@register_optimizer("patching")
def build(model, lr=1e-3, factor=1.0):
    if factor != 1:
        forward = torch.nn.Linear.forward
        torch.nn.Linear.forward = lambda layer, inputs: factor * forward(layer, inputs)
    return AdamW(model.parameters(), lr=lr)
""",
    "counting.py": """
call_count = 0

@register_training("counting", steps=2)
def train(trial):
    global call_count
    call_count += 1
    model = torch.nn.Linear(2, 1)
    optimizer = trial.build_optimizer(model)
    for _ in range(trial.steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return {"validation": call_count, "test": call_count + trial.seed % 2 / 10}
""",
    "faulty.py": """
leaked = []

def read_null_pointer():
    ctypes.string_at(0)

@register_training("faulty", steps=1)
def train(trial, action="none"):
    model = torch.nn.Linear(2, 1)
    optimizer = trial.build_optimizer(model)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    if action == "segfault":
        read_null_pointer()
    elif action == "exit":
        os._exit(7)
    elif action == "crash once" and not (marker := trial.checkpoint_directory / "saved").exists():
        marker.touch()
        os._exit(1)
    elif action == "print":
        print("first line")
        os.write(2, b"x" * (2 << 20))
        print("last line")
    elif action == "leak" and optimizer.param_groups[0]["lr"] == 0.02:
        leaked.append(b"x" * (300 << 20))
    elif action == "load":
        rows = torch.utils.data.DataLoader(range(4), num_workers=2, persistent_workers=True)
        leaked.append(rows)
        assert sum(rows) == 6
        assert torch.multiprocessing.get_start_method() == "fork"
    return {"validation": os.getpid(), "test": os.getpid() + trial.seed % 2 / 10}
""",
    "importing.py": """
from pathlib import Path

factor = float(Path(__file__).with_name("factor.txt").read_text())
with open(__file__ + ".imports", "a") as file:
    print(os.getpid(), file=file)

@register_optimizer("importing")
def build(model, lr=1e-3):
    return torch.optim.AdamW(model.parameters(), lr=lr * factor)
""",
    "sharing.py": """
import mmap

shared = mmap.mmap(-1, 1)

@register_optimizer("sharing")
def build(model, lr=1e-3, should_write=False):
    shared[0] |= should_write
    return AdamW(model.parameters(), lr=lr / (1 + shared[0]))
""",
    "edited.py": """
import edited_factor

@register_optimizer("edited")
def build(model, lr=1e-3, delay_file=""):
    import edited_offset

    class Delayed(AdamW):
        def step(self, closure=None):
            while os.path.exists(delay_file):
                with open(delay_file + ".pids", "a") as file:
                    print(os.getpid(), file=file)
                time.sleep(0.1)
            return super().step(closure)

    return Delayed(model.parameters(), lr=lr * edited_factor.VALUE * edited_offset.VALUE)
""",
}


def write_plugins(directory):
    """Write the plug-ins and their modules. Return the options that load them."""
    for name in ("edited_factor.py", "edited_offset.py"):
        (directory / name).write_text("VALUE = 1\n")
    (directory / "factor.txt").write_text("1")
    for name, body in _BODIES.items():
        (directory / name).write_text(_HEADER + body)
    return {name.removesuffix(".py"): ("--plugin", directory / name) for name in _BODIES}
