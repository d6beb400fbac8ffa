#!/bin/bash
# A throw-away HTCondor pool (ws01, rs01, gpu01) on loopback, for tests. Run it as root.
#   condor.sh install ; condor.sh up DIR ; . DIR/env.sh ; condor_submit ... ; condor.sh down DIR
# Debian 12 has no HTCondor, so `install` unpacks Debian 13's, once, and points its programs at that tree's loader.
# They then run outside any chroot, and jobs see this machine's own files and Python.
# HTCondor runs no jobs as root: the pool belongs to POOL_USER, and DIR/bin holds wrappers that switch to that user.
# Knobs: POOL_USER, CONDOR_PORT, CONDOR_ROOTFS (not movable), EXTRA_CONFIG.
set -euo pipefail
usage() { echo "usage: $0 install | up DIR | down DIR" >&2; exit 2; }
[ $# -eq 2 ] || [ "${1:-}" = install ] || usage
. "$(dirname "$0")/common.sh"
D=$(realpath -m "${2:-.}"); R=${CONDOR_ROOTFS:-/var/tmp/dag-submitter-condor}; U=${POOL_USER:-daemon}
export PATH=$PATH:/usr/sbin CONDOR_CONFIG=$D/condor_config
AS_USER="setpriv --reuid=$U --regid=$(id -g "$U") --clear-groups"
# name cpus memory(MB) gpus
NODES="ws01 4 8000 0
rs01 16 64000 0
gpu01 8 32000 2"

ready() {
  [ "$("$D/bin/condor_status" -af Machine | sort -u | wc -l)" -eq "$(wc -l <<<"$NODES")" ] &&
    [ -n "$("$D/bin/condor_status" -schedd -af Name)" ] && "$D/bin/condor_q"
}

install() {
  exec 9>"$R.lock"; flock 9
  install_packages python3
  [ ! -e "$R/.ready" ] || return 0
  install_packages debootstrap patchelf
  if [ ! -x "$R/usr/sbin/condor_master" ]; then
    apt-get update -qq
    local mirror; mirror=$(apt-get indextargets --format '$(RELEASE) $(REPO_URI)' | awk '$1!~/-/&&!n++{print $2}')
    [ -n "$mirror" ] || { echo "no Debian mirror known; run apt-get update" >&2; return 1; }
    unshare --mount debootstrap --variant=minbase trixie "$R" "$mirror"
    printf '#!/bin/sh\nexit 101\n' >"$R/usr/sbin/policy-rc.d"; chmod +x "$R/usr/sbin/policy-rc.d"
    # The package setup script fails if it inherits CONDOR_CONFIG.
    env -u CONDOR_CONFIG DEBIAN_FRONTEND=noninteractive unshare --mount sh -ec 'mount -t proc proc "$1/proc"
      chroot "$1" apt-get update -qq; chroot "$1" apt-get install -y --no-install-recommends condor' - "$R"
  fi
  local libs=$R/usr/lib/$(uname -m)-linux-gnu f loader
  while read -r f; do
    f=$R$f; [ -f "$f" ] && [ ! -L "$f" ] && patchelf --print-rpath "$f" >/dev/null 2>&1 || continue
    patchelf --force-rpath --set-rpath "$R/usr/lib/condor:$R/usr/lib:$libs" "$f"
    if loader=$(patchelf --print-interpreter "$f" 2>/dev/null); then
      patchelf --set-interpreter "$libs/${loader##*/}" "$f"
    fi
  done < <(cat "$R"/var/lib/dpkg/info/{condor,libclassad*}.list 2>/dev/null | grep -E '^/usr/(s?bin|lib|libexec)/')
  : >"$R/.ready"
}
up() {
  [ ! -e "$D/pids" ] || { echo "$D is already up; run down first" >&2; exit 1; }
  mkdir -p "$D"/{bin,log,spool,lock,run,execute}; chmod 755 "$D"
  [ -e "$R/.ready" ] || { echo "HTCondor is not unpacked; run $0 install" >&2; exit 1; }
  cat >"$CONDOR_CONFIG" <<CONF
RELEASE_DIR = $R/usr
LIB = $R/usr/lib/condor
LIBEXEC = $R/usr/libexec/condor
LOCAL_DIR = $D
LOG = $D/log
SPOOL = $D/spool
LOCK = $D/lock
RUN = $D/run
EXECUTE = $D/execute
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
USE_SHARED_PORT = false
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:${CONDOR_PORT:-19618}
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true
UID_DOMAIN = test
TRUST_UID_DOMAIN = true
FILESYSTEM_DOMAIN = test
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = $U@*
ALLOW_DAEMON = $U@*, condor@*
ALLOW_NEGOTIATOR = \$(ALLOW_DAEMON)
ALLOW_ADMINISTRATOR = \$(ALLOW_DAEMON)
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
RUNBENCHMARKS = false
STARTER_LIST = STARTER
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
CLAIM_WORKLIFE = 0
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
# Otherwise each DAGMan starts with a sleep of three seconds.
DAGMAN_ABORT_DUPLICATES = false
PERIODIC_EXPR_INTERVAL = 1
NEGOTIATOR_PRE_JOB_RANK = 0
JOB_DEFAULT_REQUESTMEMORY = 1000
# With no control groups, the machines' policy holds a job that is over its memory.
POLLING_INTERVAL = 1
STARTER_UPDATE_INTERVAL = 1
STARTER_INITIAL_UPDATE_INTERVAL = 1
PROCD_MAX_SNAPSHOT_INTERVAL = 1
use POLICY : Hold_If_Memory_Exceeded
ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES
use FEATURE : PartitionableSlot
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD
${EXTRA_CONFIG:-}
CONF
  local n c m g x
  while read -r n c m g; do
    mkdir -p "$D/execute/$n"
    cat <<CONF
$n = \$(STARTD)
${n}_ARGS = -f -local-name $n
DAEMON_LIST = \$(DAEMON_LIST) $n
$n.STARTD_LOG = $D/log/StartLog.$n
$n.STARTD_ADDRESS_FILE = $D/log/.startd_address.$n
$n.EXECUTE = $D/execute/$n
$n.NETWORK_HOSTNAME = $n
$n.NUM_CPUS = $c
$n.MEMORY = $m
CONF
    # A "$n."-prefixed MACHINE_RESOURCE_GPUs has no effect, so it goes in through the environment.
    [ "$g" -eq 0 ] ||
      echo "${n}_ENVIRONMENT = \"_CONDOR_MACHINE_RESOURCE_GPUs=$(seq -f 'CUDA%g' -s , 0 $((g - 1)))\""
  done <<<"$NODES" >>"$CONDOR_CONFIG"
  for x in condor_{submit,submit_dag,q,qedit,rm,hold,release,status,history,vacate_job,suspend,continue,version,config_val}; do
    printf '#!/bin/bash\nexport CONDOR_CONFIG=%q PATH=%q:$PATH\n[ $EUID -ne 0 ] || exec %s "$0" "$@"\nexec %q "$@"\n' \
      "$CONDOR_CONFIG" "$D/bin" "$AS_USER" "$R/usr/bin/$x" >"$D/bin/$x"; chmod +x "$D/bin/$x"
  done
  ln -sf "$R/usr/bin/condor_dagman" "$D/bin/"
  chown -R "$U" "$D"/{log,spool,lock,run,execute}
  trap down EXIT
  cd "$D"
  start master $AS_USER "$R/usr/sbin/condor_master" -f
  await 60 "the pool" ready
  trap - EXIT
  printf 'export PATH=%q:$PATH CONDOR_CONFIG=%q\n' "$D/bin" "$CONDOR_CONFIG" >"$D/env.sh"
  echo "up: . $D/env.sh"
}
down() {
  [ -e "$D/pids" ] || return 0
  local pid t; read -r pid t _ <"$D/pids"
  timeout 5 "$D/bin/condor_rm" -all >/dev/null 2>&1 || true
  # A fast shutdown, in which the master stops its own daemons and their jobs.
  if [ "$(born "$pid")" = "$t" ]; then kill -QUIT "$pid"; fi
  await 60 "the master to exit" gone "$pid" "$t"
  rm "$D/pids"
}
gone() { [ "$(born "$1")" != "$2" ]; }
case $1 in install | up | down) $1 ;; *) usage ;; esac
