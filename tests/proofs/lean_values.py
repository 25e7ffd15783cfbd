"""Lean's results on rational inputs. `lean/check.sh --write` regenerates `values.json`."""

import json
from fractions import Fraction
from pathlib import Path

import pytest
import torch

_TABLES = json.loads(Path(__file__).with_name("values.json").read_text())


def parametrize_cases(table):
    """Run a test on each case of a table."""
    return pytest.mark.parametrize("case", _TABLES[table], ids=lambda case: case["name"])


def to_floats(rationals):
    if isinstance(rationals, list):
        return [to_floats(entry) for entry in rationals]
    return float(Fraction(rationals))


def to_tensor(rationals):
    return torch.tensor(to_floats(rationals), dtype=torch.float64)


def assert_equals_lean(actual, rationals):
    actual = torch.as_tensor(actual, dtype=torch.float64)
    torch.testing.assert_close(actual, to_tensor(rationals), rtol=1e-12, atol=1e-14)
