"""`kenian run`, from the start of its own Ray to the end of its last process."""

import ipaddress
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from kenian_services.settings import ServiceSettings
from kenian_services.store import Store
from tests.services.serving import (
    KENIAN,
    PLUGIN,
    create_environment,
    filter_alive,
    list_descendants,
    wait_until,
)
from tests.services.specs import create_benchmark, create_slow_benchmark

pytestmark = [pytest.mark.server, pytest.mark.timeout(900)]
EXAMPLES = Path(__file__).parents[2] / "examples"


def start_command(home, *arguments, prefix=(), cpus=1, **settings):
    return subprocess.Popen(
        [*prefix, *KENIAN, *map(str, arguments)],
        env=create_environment(home, cpus=cpus, **settings),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    )


def write_spec(directory, spec):
    path = directory / "spec.json"
    path.write_text(json.dumps(spec))
    return path


def test_two_runs_at_once_share_a_home_but_not_their_plugins(tmp_path):
    spec = write_spec(tmp_path, create_benchmark("adamw", "tenfold"))
    with_plugin = start_command(tmp_path, "run", spec, "--json", "--plugin", PLUGIN)
    trace = start_command(tmp_path, "run", EXAMPLES / "trace.json")
    (document, log), (text, trace_log) = with_plugin.communicate(), trace.communicate()
    assert (with_plugin.returncode, trace.returncode) == (0, 0), log + trace_log
    assert json.loads(document)["comparisons"][0]["candidate"] == "tenfold"
    assert re.match(r"The Hessian trace of digits-mlp after \d+ steps is [\d.]+ \(", text)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("use_ray", [None, True], ids=["by default", "with Ray"])
def test_an_interrupted_run_leaves_no_process_behind(tmp_path, use_ray, signal_number):
    spec = write_spec(tmp_path, create_slow_benchmark(600))
    run = start_command(tmp_path, "run", spec, "--plugin", PLUGIN, use_ray=use_ray)
    assert any(line.startswith("evaluating") for line in run.stderr)
    processes = list_descendants(run.pid)
    assert len(processes) > 2
    assert bool(list_descendants(run.pid, "raylet/raylet")) == bool(use_ray)
    assert not list_descendants(run.pid, "/dashboard.py") + list_descendants(run.pid, "/monitor.py")
    run.send_signal(signal_number)
    if signal_number == signal.SIGINT:
        assert run.wait(200) == 130
    else:
        wait_until(lambda: not filter_alive(processes), 30)  # Ray's agents would last a minute
    assert not filter_alive(processes)
    run.communicate()
    store = Store(ServiceSettings(home=tmp_path, database_url=None))
    assert [job.status for job in store.jobs.list_page(9).jobs] == ["cancelled"]


def test_a_broken_plugin_is_named(tmp_path):
    plugin = tmp_path / "faulty.py"
    plugin.write_text("import not_installed\n")
    run = start_command(tmp_path, "run", EXAMPLES / "digits.json", "--plugin", plugin)
    output, log = run.communicate()
    assert (run.returncode != 0, output) == (True, "")
    assert re.search(r"faulty\.py.*not_installed", log, re.DOTALL)


def test_an_embedded_ray_uses_only_loopback_addresses(tmp_path):
    has_tools = all(map(shutil.which, ("strace", "unshare", "ip")))
    if not has_tools or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs strace, ip and a network namespace")
    calls = tmp_path / "calls"
    strace = f"strace -f --seccomp-bpf -qq -e trace=connect,bind,sendto,sendmsg,sendmmsg -o {calls}"
    prefix = ["unshare", "-rn", "sh", "-c", f'ip link set lo up && exec {strace} "$@"', "sh"]
    spec = write_spec(tmp_path, create_benchmark(seeds=1, workers_per_trial=2))
    run = start_command(tmp_path, "run", spec, "--dashboard", prefix=prefix, cpus=2)
    _, log = run.communicate()
    assert run.returncode == 0, log
    text = calls.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', text))
    assert "127.0.0.1" in addresses
    assert [address for address in addresses if not ipaddress.ip_address(address).is_loopback] == []
    assert "htons(53)" not in text
