"""`train.py` as a workload: `kenian run SPEC --plugin examples/nanogpt/plugin.py`."""

from kenian_workers import register_command

OPTIONS = ["--max_iters={steps}", "--seed={seed}", "--out_dir={checkpoint_directory}"]

register_command(
    "nanogpt", ["torchrun", "--nproc-per-node=2", "train.py", *OPTIONS], rates=[1e-2], steps=200
)
