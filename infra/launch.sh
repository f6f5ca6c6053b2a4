#!/usr/bin/env bash
# Start Ray on a bare node, where Foredraft is installed. Run it once on each.
set -euo pipefail

usage() {
  cat >&2 <<'END'
usage: launch.sh head   HARDWARE           [options of ray start]
       launch.sh worker HARDWARE HEAD:PORT [options of ray start]
HARDWARE is mi300x, mi355x, cuda or cpu. Set RAY_AUTH_TOKEN to the same secret on every node,
such as one from `openssl rand -hex 32`. With --block it stays in the foreground, and SIGTERM drains
a worker.
END
  exit 2
}

role=${1:-} hardware=${2:-}
[[ $hardware =~ ^(mi300x|mi355x|cuda|cpu)$ && -n ${RAY_AUTH_TOKEN:-} ]] || usage
options=(--labels "foredraft/hardware=$hardware" --metrics-export-port 8080 --disable-usage-stats)
case $role in
  head)
    options+=(--head)
    shift 2
    # A head never falls idle, so it would wait out any time in full. drain_head.py drains it instead.
    drain_seconds=0
    ;;
  worker)
    [[ ${3:-} == *:* ]] || usage
    options+=(--address "$3")
    shift 3
    # 600 s for a replacement to load while the old replica serves, and then the 600 of `limits.drain_s`.
    drain_seconds=1200
    # A head that keeps its state in Redis can come back, so wait longer for it than Ray's minute.
    if [[ -n ${RAY_REDIS_ADDRESS:-} ]]; then
      export RAY_gcs_rpc_server_reconnect_timeout_s=${RAY_gcs_rpc_server_reconnect_timeout_s:-600}
    fi
    ;;
  *) usage ;;
esac

if [[ $hardware == mi* && ! -w /dev/kfd ]]; then
  echo "launch.sh: cannot open /dev/kfd; load amdgpu, join its group, or pass the device to the container" >&2
  exit 1
fi
if [[ $hardware == mi* && $(cat /proc/sys/kernel/numa_balancing 2>/dev/null) == 1 ]]; then
  echo "launch.sh: NUMA balancing is on, which can stall Instinct GPUs; set kernel.numa_balancing=0" >&2
fi

export RAY_AUTH_MODE=token VLLM_NO_USAGE_STATS=1
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=${RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S:-$drain_seconds}
# Streamed messages cost less over gRPC. docs/gateways.md says when to set RAY_SERVE_ENABLE_HA_PROXY=1 too.
export RAY_SERVE_PROXY_USE_GRPC=${RAY_SERVE_PROXY_USE_GRPC:-1}
ulimit -n "$(ulimit -Hn)"
exec ray start "${options[@]}" "$@"
