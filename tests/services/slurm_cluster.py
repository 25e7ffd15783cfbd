"""Run the batch script under a one-node Slurm, through a requeue.

`test_deployment` starts this in network, mount and process namespaces of its own, so no daemon is
reachable from outside or outlives it.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from kenian_client import Client
from kenian_services.service import start_embedded_service
from tests.services.serving import PLUGIN, create_environment, list_descendants, wait_until
from tests.services.specs import create_benchmark, create_delayed_arm, get_losses
from tests.services.topology import ADDRESS, set_up_network

SCRIPT = Path(__file__).parents[2] / "deploy/slurm.sbatch"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerType=sched/builtin
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={address} CPUs=1
PartitionName=main Nodes={host} Default=YES
"""


def start_slurm(directory):
    key, munge_socket = directory / "munge.key", directory / "munge.socket"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    subprocess.Popen(["munged", "--foreground", "--force", f"--socket={munge_socket}", *files])
    wait_until(munge_socket.exists)
    host = socket.gethostname().partition(".")[0]
    configuration = directory / "slurm.conf"
    configuration.write_text(CONFIGURATION.format(host=host, address=ADDRESS, directory=directory))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 needs systemd
    os.environ["SLURM_CONF"] = str(configuration)
    for daemon in ("slurmctld", "slurmd"):
        subprocess.Popen([daemon, "-D"], stderr=(directory / f"{daemon}.log").open("w"))
    wait_until(lambda: "idle" in read_output("sinfo", "--noheader", "--format=%T"))


def read_output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options).stdout


def main():
    set_up_network([])
    directory = Path(tempfile.mkdtemp())
    start_slurm(directory)
    arm = create_delayed_arm(delay_file := directory / "delay")
    spec = create_benchmark(arm, "adamw", steps=1200, seeds=1)
    (directory / "spec.json").write_text(json.dumps(spec))
    home, log = directory / "home", directory / "job.log"
    variables = create_environment(home, log_level="debug")
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    command = ["sbatch", "--parsable", "--time=60", f"--output={log}", SCRIPT]
    command += ["spec.json", "--plugin", PLUGIN]
    slurm_id = read_output(*command, env=variables, cwd=directory).strip()

    def update_job(*fields):
        subprocess.run(["scontrol", "update", f"JobId={slurm_id}", *fields], check=True)

    def has_state(state):
        return f"JobState={state}" in read_output("scontrol", "show", "job", slurm_id)

    def has_logged(*fragments):
        assert not has_state("FAILED")
        lines = log.read_text().splitlines() if log.exists() else []
        return any(all(fragment in line for fragment in fragments) for line in lines)

    try:
        wait_until(lambda: has_logged("trial started", "| waiter |"))
        update_job("TimeLimit=5")  # in minutes, so Slurm's signal before the limit is due
        wait_until(lambda: has_state("PENDING"))
        assert has_logged("checkpointed and released")
        wait_until(lambda: not list_descendants(os.getpid(), "raylet/raylet"))
        delay_file.unlink()
        # The requeue revokes the job's credential, and slurmd refuses one from the same second.
        update_job("TimeLimit=60", "StartTime=now+15seconds")
        wait_until(lambda: has_logged("trial resumed") and has_state("COMPLETED"))
    except BaseException:
        for path in (directory / "slurmctld.log", log):
            print(path.read_text()[-1500:], file=sys.stderr)
        raise
    assert "Restarts=1" in read_output("scontrol", "show", "job", slurm_id)
    assert (home / f"slurm-{slurm_id}.zip").stat().st_size
    (comparison,) = json.loads((home / f"slurm-{slurm_id}.json").read_text())["comparisons"]
    os.environ["KENIAN_HOME"] = str(directory / "reference")
    with start_embedded_service(
        [PLUGIN], scheduler=True, dashboard=False, in_process=True
    ) as service:
        expected = get_losses(Client(service.url, service.token).run(spec, progress=False))
    assert [(comparison["baseline_values"], comparison["candidate_values"])] == expected


if __name__ == "__main__":
    main()
