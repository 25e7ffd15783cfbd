"""How often the default protocol calls a placebo different, and finds a real difference.

A placebo is AdamW with its settings in units that the planner cannot see. Each comparison is a job
of its own, so no correction helps it. The jobs of a group share their seeds, and so the baseline's
runs; no two groups do.
"""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable

from local_jobs import LocalJob, build_parser, run_groups, run_jobs
from timing import print_table

FIRST_SEED = 1_210_000  # no seed from here on was used to develop the protocol
SMALL_MLP = {"steps": 40, "width": 16, "depth": 1, "batch_size": 32}
LADDER_GPT = {"name": "text-gpt", "width": 32, "heads": 2, "depth": 1, "context": 32}
# By label: the workload, the number of groups, and the candidates; None for the placebos.
STUDIES = {
    "digits": ({"name": "digits-mlp"} | SMALL_MLP, 30, None),
    "Friedman": ({"name": "friedman-mlp"} | SMALL_MLP, 30, None),
    "text MLP": ({"name": "char-mlp"}, 12, None),
    "transformer": ({"name": "char-gpt"}, 4, None),
    "text MLP, 120 steps of 128": (
        {"name": "char-mlp", "steps": 120, "batch_size": 128, "windows": 16_384},
        20,
        {"0.8 of the steps": {"steps": 96}},
    ),
    "digits, 100 steps": (
        {"name": "digits-mlp", "steps": 100},
        6,
        {"half the steps": {"steps": 50}, "no weight decay": {"params": {"weight_decay": 0}}},
    ),
    "Friedman, 150 steps": (
        {"name": "friedman-mlp", "steps": 150},
        7,
        {"half the steps": {"steps": 75}},
    ),
    "digits, 250 steps": (
        {"name": "digits-mlp", "steps": 250},
        1,
        {"a guessed decay": {"params": {"weight_decay": 0.25}}},
    ),
    "GPT of width 32": (
        LADDER_GPT | {"batch_size": 16, "steps": 120},
        1,
        {"guessed betas": {"params": {"betas": [0.7, 0.95]}}},
    ),
}
UNITS = ("rate and decay", "betas", "all four", "by length")


def draw_units(kind: str, generator: random.Random) -> Callable[[dict, int], dict]:
    """Return a map from a placebo's settings to AdamW's. It leaves every setting reachable."""
    rate, decay, beta1, beta2 = (2 ** generator.uniform(-n, n) for n in (3.3, 2, 2, 2))
    power = generator.choice((-0.5, 0.5))
    if kind == "betas":
        rate = decay = 1
    elif kind != "all four":
        beta1 = beta2 = 1

    def convert_units(settings: dict, steps: int) -> dict:
        lr, weight_decay = rate * settings["lr"], decay * settings["weight_decay"]
        if (
            kind == "by length"
        ):  # the rate scales with the steps, and the decay is not times the rate
            lr = settings["lr"] * (steps / 1000) ** power
            weight_decay *= 0.01 / lr
        betas = {"beta1": settings["beta1"] ** beta1, "beta2": settings["beta2"] ** beta2}
        return settings | {"lr": lr, "weight_decay": weight_decay} | betas

    return convert_units


def run_group(label: str, first_seed: int, device: str) -> list[dict]:
    (workload, _, arms), generator = STUDIES[label], random.Random(first_seed)
    spec = {"workload": workload | {"evaluations": 1}, "first_seed": first_seed}
    jobs = {name: LocalJob(spec | {"candidates": [arm]}) for name, arm in (arms or {}).items()} or {
        f"placebo: {kind}": LocalJob(spec | {"candidates": ["adamw"]}, draw_units(kind, generator))
        for kind in UNITS
    }
    fields = {
        "verdict",
        "protocol",
        "relative_difference",
        "tuning_allowance",
        "baseline_mean",
        "under_tuned",
    }
    return [
        result.comparisons[0].model_dump(include=fields)
        | {"candidate": name, "workload": label, "runs": result.provenance.trials}
        for name, result in zip(jobs, run_jobs([*jobs.values()], device), strict=True)
    ]


def main() -> None:
    parser = build_parser(__doc__, FIRST_SEED)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    options = parser.parse_args()
    # The studies are interleaved, so that an unfinished run has some of each.
    schedule = sorted(
        ((number + 1) / count, label, options.first_seed + 10_000 * index + 100 * number)
        for index, (label, (_, count, _)) in enumerate(STUDIES.items())
        for number in range(count)
        if label in options.studies
    )
    groups = [(label, first_seed, options.device) for _, label, first_seed in schedule]
    rows = defaultdict(list)
    for record in run_groups(run_group, groups, options):
        name, _, units = record["candidate"].partition(": ")
        rows[name, record["workload"]].append(record)
        for key in [(record["candidate"], "all"), (name, "all")] if units else ():
            rows[key].append(record)
    header = [
        "candidate",
        "workload",
        "jobs",
        "better",
        "worse",
        "equivalent",
        "decided by the shared search",
    ]
    print_table(
        [*header, "median runs", "most runs", "mean change in test loss"],
        (
            [
                *key,
                len(records),
                *(sum(r["verdict"] == verdict for r in records) for verdict in header[3:6]),
                sum(r["protocol"] == "shared" for r in records),
                round(statistics.median(r["runs"] for r in records)),
                max(r["runs"] for r in records),
                f"{statistics.fmean(r['relative_difference'] or 0 for r in records):+.1%}",
            ]
            for key, records in sorted(rows.items())
        ),
    )


if __name__ == "__main__":
    main()
