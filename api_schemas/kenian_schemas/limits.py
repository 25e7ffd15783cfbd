"""The maximum sizes of a request."""

SPEC_BYTES = 1 << 20
UPLOAD_BYTES = 1 << 30
SEEDS = 1000
CANDIDATES = 50
WORKLOADS = 50
TUNING_TRIALS = 1000  # settings tried by one arm in one study, before any widening
SWEEP_VALUES = 100  # per setting
JOB_TRIALS = 100_000
RANKS = 64
PAGE = 500
