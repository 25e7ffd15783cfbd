#!/usr/bin/env bash
# Run one Kenian job on a Slurm allocation, without root or Docker:
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --time=4:00:00 \
#       deploy/slurm.sbatch spec.json [--plugin FILE]...
# Submit it with Kenian's environment active, from a directory that all nodes share. Before the
# time limit it checkpoints and requeues itself. The result and the report go to KENIAN_HOME.
#SBATCH --job-name=kenian
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

spec=${1:?usage: sbatch slurm.sbatch SPEC [--plugin FILE]...}
shift
export KENIAN_HOME=${KENIAN_HOME:-$PWD/kenian-$SLURM_JOB_ID}
export KENIAN_DRAIN_SECONDS=${KENIAN_DRAIN_SECONDS:-180}  # Slurm may signal up to 60 s early
output_prefix=$KENIAN_HOME/slurm-$SLURM_JOB_ID

print_free_port() { python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'; }
print_token() { python -c 'import secrets; print(secrets.token_hex(32))'; }

# Ports, tokens and directories are this allocation's own, since other users may share its nodes.
ray_port=$(print_free_port)
api_port=$(print_free_port)
ray_directory=$(mktemp -d /tmp/kenian-XXXXXX)
RAY_AUTH_TOKEN=$(print_token)
KENIAN_TOKEN=$(print_token)
PYTHONUSERBASE=$(python -c 'import site; print(site.getuserbase())')
export RAY_AUTH_TOKEN KENIAN_TOKEN PYTHONUSERBASE RAY_AUTH_MODE=token RAY_TMPDIR=$ray_directory
export KENIAN_RAY_ADDRESS=${KENIAN_HEAD_HOST:-$(hostname)}:$ray_port KENIAN_URL=http://127.0.0.1:$api_port
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_GRAFANA_HOST=DISABLED
export RAY_worker_niceness=0
# Without this file in its home directory Ray queries the clouds' metadata addresses.
mkdir -p -m 700 "$KENIAN_HOME" "$KENIAN_HOME/ray-home"
echo '{}' > "$KENIAN_HOME/ray-home/ray_bootstrap_config.yaml"
export KENIAN_USER_HOME=$HOME HOME=$KENIAN_HOME/ray-home

ray_options=(--block --resources='{"TPU": 0}' --object-store-memory=500000000
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
service_pid=
should_requeue=false

# Only the processes started here are signalled: `ray stop` would end every Ray of the user's.
stop_processes() {
    trap '' USR1 TERM
    if [[ $service_pid ]]; then  # it checkpoints the running trials first
        kill "$service_pid" 2> /dev/null || true
        wait "$service_pid" || true
    fi
    # shellcheck disable=SC2046  # Ray, and the client that follows the job
    kill $(jobs -p) 2> /dev/null || true
    wait
    srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --overlap rm -rf "$ray_directory" ||
        rm -rf "$ray_directory"
    if $should_requeue; then
        echo "Requeueing Slurm job $SLURM_JOB_ID." >&2
        scontrol requeue "$SLURM_JOB_ID"
    fi
}
trap stop_processes EXIT
trap 'should_requeue=true; exit' USR1
trap 'exit 143' TERM

# Bash runs a trap only between commands, or during `wait`.
run_interruptibly() { "$@" & wait $!; }

# Repeat a command while the process $1 lives, until the command succeeds.
wait_until() {
    local pid=$1
    shift
    until "$@" &> /dev/null; do
        kill -0 "$pid" 2> /dev/null || { echo "A process ended before \"$*\" succeeded." >&2; exit 1; }
        sleep 1
    done
}

env -u KENIAN_TOKEN -u KENIAN_DATABASE_URL ray start --head --port="$ray_port" --num-cpus=0 --num-gpus=0 \
    --include-dashboard=false --ray-client-server-port="$(print_free_port)" \
    --temp-dir="$ray_directory" "${ray_options[@]}" > /dev/null &
wait_until $! test -s "$ray_directory/ray_current_cluster"

# shellcheck disable=SC2016  # each node expands its own variables
env -u KENIAN_TOKEN -u KENIAN_DATABASE_URL srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole bash -c '
    exec ray start --address="$KENIAN_RAY_ADDRESS" --num-cpus="$SLURM_CPUS_ON_NODE" \
        --num-gpus="${SLURM_GPUS_ON_NODE:-0}" "$@" > /dev/null' bash "${ray_options[@]}" &

kenian serve --port="$api_port" "$@" &
service_pid=$!
wait_until $service_pid python -c "
from urllib.request import ProxyHandler, build_opener
build_opener(ProxyHandler({})).open('$KENIAN_URL/readyz')"

# After a requeue the job is still in the database, and the service has already resumed it.
[[ -s $output_prefix.id ]] || kenian submit "$spec" --key "slurm-$SLURM_JOB_ID" > "$output_prefix.id"
job_id=$(< "$output_prefix.id")
run_interruptibly kenian results "$job_id" --wait
kenian results "$job_id" --json > "$output_prefix.json"
kenian report "$job_id" --force --output "$output_prefix.zip"
