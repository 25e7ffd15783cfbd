"""How often the speed-up's interval covers the true value, where that is known.

AdamW with 1.5 times the steps has a speed-up of 1.5, and AdamW in other units has one of 1. Each
group has seeds of its own.
"""

import math
import random
import statistics

from local_jobs import LocalJob, build_parser, run_groups, run_jobs
from placebos import draw_units
from timing import print_table

FIRST_SEED, STEPS = 1_710_000, 40
WORKLOAD = {"name": "friedman-mlp", "steps": STEPS, "width": 32, "evaluations": 1}
EXPECTED = {"placebo": 1.0, "1.5 times the steps": 1.5}


def run_group(first_seed: int, device: str) -> list[dict]:
    spec = {
        "workload": WORKLOAD,
        "first_seed": first_seed,
        "seeds": 7,
        "tuning": {"shared": True},
        "candidates": [{"label": "placebo"}, {"label": "1.5 times the steps", "steps": 60}],
        "speedup": True,
    }
    (result,) = run_jobs(
        [LocalJob(spec, draw_units("all four", random.Random(first_seed)))], device
    )
    fields = {"candidate", "speedup", "speedup_interval"}
    return [comparison.model_dump(include=fields) for comparison in result.comparisons]


def main() -> None:
    parser = build_parser(__doc__, FIRST_SEED)
    parser.add_argument("--groups", type=int, default=40)
    options = parser.parse_args()
    groups = [(options.first_seed + 100 * n, options.device) for n in range(options.groups)]
    records, rows = [*run_groups(run_group, groups, options)], []
    for name, expected in EXPECTED.items():
        selected = [record for record in records if record["candidate"] == name]
        intervals = [record["speedup_interval"] or (None, None) for record in selected]
        ends = [(low or 0, high or math.inf) for low, high in intervals]
        low, high = (statistics.median(values) for values in zip(*ends, strict=True))
        median = statistics.median(record["speedup"] for record in selected if record["speedup"])
        covered = sum(low <= expected <= high for low, high in ends)
        rows.append(
            [name, f"{covered} of {len(ends)}", f"{median:.2f}", f"{low:.2f} to {high:.2f}"]
        )
    print_table(["candidate", "covered", "median speed-up", "median interval"], rows)


if __name__ == "__main__":
    main()
