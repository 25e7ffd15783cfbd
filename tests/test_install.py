"""The distribution works outside the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.services.serving import create_environment
from tests.services.specs import create_benchmark

ROOT = Path(__file__).parents[1]


def run_checked(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.server
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_kenian_runs_when_installed_elsewhere(source, tmp_path):
    if source == "wheel":
        run_checked(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        (target,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        target = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    # The new environment reuses this one's dependencies, but not its editable install.
    venv.create(home := tmp_path / "venv")
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin" / "python"
    run_checked(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "-I", target)
    assert str(packages) in run_checked(python, "-P", "-c", "import kenian; print(kenian.__file__)")

    (tmp_path / "spec.json").write_text(
        json.dumps(create_benchmark(workload={"name": "digits-mlp"}))
    )
    command = [home / "bin" / "kenian", "run", "spec.json", "--json"]
    result = json.loads(
        run_checked(*command, cwd=tmp_path, env=create_environment(tmp_path, cpus=1))
    )
    assert len(result["comparisons"][0]["candidate_values"]) == 3
