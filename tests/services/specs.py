"""Small specs that run in about a second."""


def create_benchmark(baseline="adamw", candidate="kenian", *, steps=30, workload=None, **fields):
    """Return a benchmark spec. An arm given as an optimizer name gets a fixed `lr` of 0.01."""

    def create_arm(arm):
        return {"optimizer": arm, "params": {"lr": 0.01}} if isinstance(arm, str) else arm

    return {
        "kind": "benchmark",
        "workload": {"name": "friedman-mlp", "steps": steps, "evaluations": 2} | (workload or {}),
        "baseline": create_arm(baseline),
        "candidates": [create_arm(candidate)],
        "seeds": 3,
        "cache": False,
    } | fields


def create_slow_benchmark(seconds, **fields):
    """Return a spec of two trials, one per worker, that each sleep for about `seconds`."""
    return create_benchmark("sleeper", "sleeper", steps=int(100 * seconds), seeds=1, **fields)


def create_delayed_arm(delay_file):
    """Create `delay_file`, and return an arm that takes 0.1 s per step until it is deleted."""
    delay_file.touch()
    return {"optimizer": "waiter", "params": {"lr": 0.01, "delay_file": str(delay_file)}}


def get_losses(result):
    return [(c.baseline_values, c.candidate_values) for c in result.comparisons]
