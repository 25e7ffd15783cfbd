"""The `kenian` command, as a shell runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kenian_schemas.compare import CompareResult
from tests.services.serving import KENIAN

RUNS = Path(__file__).parents[2] / "examples" / "runs.csv"


def run_kenian(*arguments, variables=None, flags=(), **options):
    command = [sys.executable, *flags, *KENIAN[1:], *map(str, arguments)]
    environment = os.environ | (variables or {})
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


def list_imports(process):
    return {line.rpartition("|")[2].strip().split(".")[0] for line in process.stderr.splitlines()}


def test_compare_gives_the_published_result_without_the_service_or_torch():
    process = run_kenian("compare", RUNS, flags=["-X", "importtime"])
    assert process.returncode == 0
    for text in ("-0.0687", "[-0.176, 0.039]", "p = 0.25", "inconclusive", "3 seeds are too few"):
        assert text in process.stdout
    assert "scipy" in list_imports(process)
    assert not list_imports(process) & {"torch", "ray", "kenian_services", "matplotlib", "httpx2"}
    assert "pandas.core" not in process.stderr


def test_help_imports_no_large_package_and_states_the_exit_codes():
    process = run_kenian("--help", flags=["-X", "importtime"])
    assert all(word in process.stdout for word in ("report", "compare", "Exit status"))
    assert "typer" in list_imports(process)
    assert not list_imports(process) & {"numpy", "pydantic", "httpx2", "rich", "kenian_services"}


@pytest.mark.slow
def test_json_is_all_of_standard_output_even_in_an_ascii_locale():
    table = "seed,Vuë,b\n" + "".join(f"{seed},{seed},{seed + 1}\n" for seed in range(6))
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    arguments = ("compare", "-", "--higher-is-better")
    process = run_kenian(*arguments, "--json", input=table, variables=ascii_only)
    (comparison,) = CompareResult.model_validate(json.loads(process.stdout)).comparisons
    assert (comparison.baseline, comparison.verdict, comparison.p_value) == (
        "Vuë",
        "better",
        2 / 64,
    )
    assert "better than Vu\\xeb" in run_kenian(*arguments, input=table, variables=ascii_only).stdout


def test_names_cannot_send_control_sequences_to_the_terminal():
    table = 'seed,[red]a[/red] :smile:,"b\x1b]0;title\x07\nVerdict: better",c\n0,1,2,3\n'
    output = run_kenian("compare", "-", input=table).stdout
    assert "[red]a[/red] :smile:" in output
    assert not {"\x1b", "\x07"} & set(output)
    assert "\nVerdict: better" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["compare", "absent.csv"], "cannot read"), (["compare", RUNS, "--baseline", "x"], "no arm")],
)
def test_bad_input_exits_with_2(arguments, message):
    process = run_kenian(*arguments)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr


def test_the_shell_completes_commands_and_choices():
    def complete_line(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        return run_kenian(variables={"_KENIAN_COMPLETE": "complete_bash"} | words).stdout.split()

    assert complete_line("kenian re") == ["resume", "results", "report"]
    assert complete_line("kenian jobs --status f") == ["failed"]
