"""Kenian and its rivals against tuned AdamW, through the service: one job for each workload.

The default rule was fixed on the first three workloads, on other seeds, before the rest had run.
"""

import argparse
import tempfile
from pathlib import Path

from kenian.stats import compare_family
from kenian_client import Client
from kenian_schemas.results import Comparison
from kenian_workers.data.bundled import load_python_reference

SEEDS = list(range(8000, 8008))
ARMS = {
    "default": {"optimizer": "kenian", "params": {"correction_cap": None}},
    "tuned cap": {"optimizer": "kenian"},
    "published": {"optimizer": "kenian", "params": {"gate": "none", "correction_cap": None}},
    "snr": {"optimizer": "kenian", "params": {"gate": "snr", "correction_cap": None}},
    "random signs": {"optimizer": "random-signs"},
    "SAM": {"optimizer": "sam"},
    "LookSAM": {"optimizer": "looksam"},
    "penalty": {"search": {"trace_penalty": {"low": 1e-5, "high": 1e-2, "log": True}}},
    "layer-adaptive": {"optimizer": "layer-adaptive"},
}
DEFAULT_ARMS = ["default", "tuned cap", "published", "SAM", "LookSAM"]
IMAGES = {"name": "small-images"}
GPT = {"name": "text-gpt", "context": 16, "width": 32, "depth": 1, "heads": 2, "batch_size": 16}
# The workload, where its decays start, and its arms.
DEVELOPMENT = {
    "Friedman MLP": ({"name": "friedman-mlp"}, 1, ["default", "tuned cap", "published", "snr"]),
    "digits MLP": (
        {"name": "digits-mlp", "steps": 200},
        1,
        [*DEFAULT_ARMS, "snr", "penalty", "layer-adaptive"],
    ),
    "noisy CNN": (IMAGES | {"label_noise": 0.3}, 4, DEFAULT_ARMS),
}
HELD_OUT = {
    "noisy ViT": (
        IMAGES | {"source": "digits", "model": "vit", "label_noise": 0.2},
        4,
        [*DEFAULT_ARMS, "random signs"],
    ),
    "fine-tuning": (
        IMAGES | {"source": "garments", "model": "pretrained", "steps": 120},
        4,
        [*DEFAULT_ARMS, "random signs"],
    ),
    "large-batch CNN": (
        IMAGES | {"source": "photos", "train_size": 256, "batch_size": 128, "steps": 80},
        4,
        DEFAULT_ARMS,
    ),
    "one-pass GPT": (GPT | {"steps": 100}, 1, ["default", "published", "snr"]),
}


def fix_betas(arm: dict) -> dict:
    """Keep the default betas, since ten trials are too few to search them. The rivals have none."""
    if arm.get("optimizer") in ("looksam", "random-signs"):
        return arm
    return arm | {"params": {"betas": [0.9, 0.999]} | arm.get("params", {})}


def build_spec(label: str, workload: dict, decay: float, arms: list[str], text: Path) -> dict:
    data = {"data": str(text)} if workload["name"] == "text-gpt" else {}
    return {
        "kind": "benchmark",
        "workload": workload | data | {"label": label, "evaluations": 2},
        "baseline": fix_betas(
            {"search": {"weight_decay": {"low": 0, "high": decay, "bounded": False}}}
        ),
        "candidates": [fix_betas(ARMS[arm]) | {"label": arm} for arm in arms],
        "seeds": SEEDS,
        "tuning": {"trials": 10, "widenings": 1, "shared": False},
        "flatness": True,
    }


def format_effects(compared: dict[tuple[str, str], Comparison]) -> dict[tuple[str, str], str]:
    """`better` must survive Holm's correction across an arm's workloads. `worse` need not."""
    cells = {}
    for arm in ARMS:
        row = {key: c for key, c in compared.items() if key[1] == arm}
        family = compare_family([(c.baseline_values, c.candidate_values) for c in row.values()])
        for (key, c), corrected in zip(row.items(), family, strict=True):
            text = "diverged"
            if c.ties == len(SEEDS):
                text = "tie"
            elif corrected.interval:
                half_width = (corrected.interval[1] - c.mean_difference) / c.baseline_mean
                text = f"{100 * c.relative_difference:+.1f} ± {100 * half_width:.1f}"
            if corrected.p_value < 0.05 and c.losses >= c.wins:
                text = f"_{text}_"
            cells[key] = f"**{text}**" if corrected.verdict == "better" else text
    return cells


def print_table(title: str, cells: dict[tuple[str, str], str]) -> None:
    labels = [*dict.fromkeys(label for label, _ in cells)]
    labels.sort(key=[*DEVELOPMENT, *HELD_OUT].index)
    print(f"\n{title}\n\n| | {' | '.join(labels)} |\n|{'---|' * (1 + len(labels))}")
    for arm in ARMS:
        if any(row := [cells.get((label, arm), "").replace("-", "−") for label in labels]):
            print(f"| {arm} | {' | '.join(row)} |", flush=True)


def print_report(compared: dict[tuple[str, str], Comparison]) -> None:
    groups = ({k: c for k, c in compared.items() if k[0] in g} for g in (DEVELOPMENT, HELD_OUT))
    print_table(
        "Test loss against AdamW's, in percent",
        {k: v for g in groups for k, v in format_effects(g).items()},
    )
    traces = {key: c.flatness["trace"].relative_difference for key, c in compared.items()}
    print_table(
        "The Hessian's trace against AdamW's",
        {k: f"{v:+.0%}" for k, v in traces.items() if v is not None},
    )
    times = {
        key: c.candidate_costs.train_seconds / c.baseline_costs.train_seconds
        for key, c in compared.items()
        if c.times_compare
    }
    print_table("Training time over AdamW's", {key: f"{ratio:.2f}" for key, ratio in times.items()})


def main() -> None:
    workloads = DEVELOPMENT | HELD_OUT
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    plugins = [Path(__file__).with_name(name) for name in ("workloads.py", "rivals.py")]
    labels, compared = parser.parse_args().workloads, {}
    with tempfile.TemporaryDirectory() as directory, Client.embedded(plugins) as client:
        text = Path(directory, "text.txt")
        text.write_text(load_python_reference()[:60_000], encoding="utf-8")
        for label in labels:
            result = client.run(build_spec(label, *workloads[label], text))
            compared |= {(label, c.candidate): c for c in result.comparisons}
    print_report(compared)


if __name__ == "__main__":
    main()
