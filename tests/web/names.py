"""Names that are markup in some output format, and names that are hard to typeset."""

JOB = "<img src=x onerror=alert(1)> </title> [a](b) 100%"
WORKLOAD = "@<i>w</i> \\input{x}"
BASELINE = "=1+1;-2|`a`&#~^"
CANDIDATE = "_$\\bad{$</text>"

LONG_LABELS = [
    "AdamW β₂=0.95",
    "adamw_warmup_5%_cosine_decay",
    "adamw_warmup_10%_cosine_decay",
    "W" * 30,
    "Übung Ω ε=1e-8 λ→∞ 剿迭",
    *(f"{'very_long_' * 8}{number}{'_and_more' * 8}" for number in (1, 2)),
]
