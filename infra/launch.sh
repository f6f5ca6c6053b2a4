#!/usr/bin/env bash
# Start Ray on a bare node, where Foredraft is installed. Run it once on each.
set -euo pipefail

usage() {
  cat >&2 <<'END'
usage: launch.sh head   HARDWARE           [options of ray start]
       launch.sh worker HARDWARE HEAD:PORT [options of ray start]
HARDWARE is mi300x, mi355x, cuda or cpu. Set RAY_AUTH_TOKEN to the same secret on every node,
such as one from `openssl rand -hex 32`.
END
  exit 2
}

role=${1:-} hardware=${2:-}
[[ $hardware =~ ^(mi300x|mi355x|cuda|cpu)$ && -n ${RAY_AUTH_TOKEN:-} ]] || usage
options=(--labels "foredraft/hardware=$hardware" --metrics-export-port 8080 --disable-usage-stats)
case $role in
  head) options+=(--head); shift 2 ;;
  worker) [[ ${3:-} == *:* ]] || usage; options+=(--address "$3"); shift 3 ;;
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
ulimit -n "$(ulimit -Hn)"
exec ray start "${options[@]}" "$@"
