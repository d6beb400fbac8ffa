# Shared by the cluster scripts. D is the cluster's folder.
install_packages() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}
born() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1!="Z"{print $20}'; }
start() { # name command... ; the start time is kept so that a recycled pid is never signalled
  local name=$1; shift
  setsid "$@" </dev/null >"$D/log/$name.out" 2>&1 &
  echo "$! $(born $!) $name" >>"$D/pids"
}
stop() { # pattern of names [signal]
  local pid t name
  while read -r pid t name; do
    [[ $name == $1 && -n $t && $(born "$pid") == "$t" ]] && kill -"${2:-TERM}" "$pid" || true
  done <"$D/pids"
  while read -r pid t name; do
    [[ $name == $1 ]] || continue
    for _ in $(seq 100); do [ "$(born "$pid")" = "$t" ] || continue 2; sleep 0.1; done
    kill -9 "$pid" || true
  done <"$D/pids"
}
await() { # seconds description command...
  local end=$((SECONDS + $1)) what=$2; shift 2
  until "$@" >/dev/null 2>&1; do
    [ $SECONDS -lt $end ] || { echo "timed out waiting for $what; see $D/log" >&2; return 1; }
    sleep 0.1
  done
}
