#!/bin/bash
# A throw-away Grid Engine cluster (head, ws01, rs01, gpu01) for tests. Needs root, not systemd.
#   sge.sh install ; sge.sh up DIR ; . DIR/env.sh ; qsub ... ; sge.sh down DIR
# The daemons cannot be told which address to bind, and each host needs its own name and
# address. So every host gets private network/UTS/mount namespaces, joined by a bridge that
# exists only inside the head's namespace. Nothing listens on the real machine at all;
# DIR/bin holds q* wrappers that enter the head's namespaces. Only root may do that, so other
# users' programs are started in there: DIR/bin/qas USER COMMAND...
set -euo pipefail
. "$(dirname "$0")/common.sh"
install() { install_packages gridengine-master gridengine-exec gridengine-client iproute2; }
[ "$*" != install ] || { install; exit; }
[ $# -eq 2 ] || { echo "usage: $0 install | up|down DIR" >&2; exit 2; }
D=$(realpath -m "$2"); LIB=/usr/lib/gridengine; SHARE=/usr/share/gridengine
export PATH=$PATH:/usr/sbin SGE_ROOT=$D/root SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445
# name slots memory gpus features
NODES="ws01 4 8G 0 workstation
rs01 16 64G 0 bigmem
gpu01 8 32G 2 cuda8G"

new_host() { # name ; sets PID to the process that holds the host's namespaces
  rm -f "$D/log/$1.ready"
  start "ns-$1" unshare --net --uts --mount --propagation slave bash -ec \
    'hostname "$1"; mount --bind "$2/hosts" /etc/hosts; ip link set lo up; : >"$2/log/$1.ready"; exec sleep infinity' - "$1" "$D"
  PID=$!
  await 10 "namespaces of $1" test -e "$D/log/$1.ready"
}
qconf() { "$D/bin/qconf" "$@"; }
all_ready() { [ "$("$D/bin/qstat" -f | awk '/^all.q@/ && NF==5' | wc -l)" -eq "$(wc -l <<<"$NODES")" ]; }
no_jobs() { [ -z "$("$D/bin/qstat" -u '*')" ]; }

up() {
  [ ! -e "$D/pids" ] || { echo "$D is already up; run down first" >&2; exit 1; }
  [ ! -e "$SGE_ROOT" ] || { echo "$D holds an old cluster; use an empty directory" >&2; exit 1; }
  local common=$SGE_ROOT/default/common n s m g f i x
  mkdir -p "$common" "$D"/{bin,log,conf,spool/{db,qmaster,execd}}; mkdir -m 1777 "$D/tmp"
  for x in bin lib util utilbin; do ln -s "/var/lib/gridengine/$x" "$SGE_ROOT/$x"; done
  echo head >"$common/act_qmaster"
  sed -e "s|/var/spool/gridengine/spooldb|$D/spool/db|; s|/var/spool/gridengine|$D/spool|" \
      -e 's/^admin_user .*/admin_user none/; s/^ignore_fqdn .*/ignore_fqdn true/' $SHARE/default-bootstrap >"$common/bootstrap"
  # The hosts share one process table, so a job that ends must not kill by a group id that each of them hands out.
  sed -e "s|/var/spool/gridengine|$D/spool|; s/^\(min_[ug]id\) .*/\1 0/; s|^mailer .*|mailer /bin/true|" \
      -e 's/^load_report_time .*/load_report_time 00:00:02/; s/^login_shells .*/login_shells none/' \
      -e 's/^execd_params .*/execd_params ENABLE_ADDGRP_KILL=false/' \
      -e 's/flush_time=00:00:15/flush_time=00:00:01 accounting_flush_time=00:00:00/' $SHARE/default-configuration >"$D/conf/global"
  printf '127.0.0.1 localhost\n10.99.0.1 head\n' >"$D/hosts"
  i=1; while read -r n _; do echo "10.99.0.$((++i)) $n"; done <<<"$NODES" >>"$D/hosts"

  trap down EXIT
  new_host head; local head=$PID
  local in_head="nsenter -t $head -n -u -m"
  $in_head sh -ec 'ip link add br0 type bridge; ip addr add 10.99.0.1/24 dev br0; ip link set br0 up'
  for x in qacct qalter qconf qdel qhold qhost qmod qresub qrls qrsh qselect qstat qsub; do
    printf '#!/bin/bash\nexport SGE_ROOT=%q SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445\n[ $EUID = 0 ] || exec %s "$@"\nexec %s --wdns="$PWD" %s "$@"\n' \
      "$SGE_ROOT" "$LIB/$x" "$in_head" "$LIB/$x" >"$D/bin/$x"; chmod +x "$D/bin/$x"
  done
  printf '#!/bin/bash\nexec %s --wdns="$PWD" setpriv --reuid="$1" --regid="$(id -g "$1")" --clear-groups "${@:2}"\n' \
    "$in_head" >"$D/bin/qas"; chmod +x "$D/bin/qas"
  { $in_head $LIB/spoolinit berkeleydb libspoolb "$D/spool/db" init
    $in_head $LIB/spooldefaults configuration "$D/conf/global"
    $in_head $LIB/spooldefaults complexes $SHARE/util/resources/centry
    $in_head $LIB/spooldefaults usersets $SHARE/util/resources/usersets
    $in_head $LIB/spooldefaults managers root
  } >"$D/log/setup.log" 2>&1
  start qmaster $in_head env SGE_ND=1 $LIB/sge_qmaster
  await 30 qmaster qconf -sh
  {
    qconf -as head
    { qconf -sc | sed -E 's/^(mem_free +mf +MEMORY +<= +YES +)NO/\1YES/'
      echo 'gpu gpu INT <= YES JOB 0 0'; echo 'nuke nuke INT <= YES JOB 0 0'
      awk '{print $5, $5, "BOOL == YES NO 0 0"}' <<<"$NODES"; } >"$D/conf/complexes"
    qconf -Mc "$D/conf/complexes"
    qconf -mattr exechost complex_values nuke=1 global
    qconf -ssconf | sed -E 's/^(schedule_interval) .*/\1 0:0:1/; s/^(flush_(submit|finish)_sec) .*/\1 1/
      s/^(job_load_adjustments) .*/\1 NONE/; s/^(schedd_job_info) .*/\1 true/' >"$D/conf/sched"
    qconf -Msconf "$D/conf/sched"
    printf '%s\n' 'pe_name smp' 'slots 9999' 'user_lists NONE' 'xuser_lists NONE' 'start_proc_args NONE' \
      'stop_proc_args NONE' 'allocation_rule $pe_slots' 'control_slaves FALSE' 'job_is_first_task TRUE' \
      'urgency_slots min' 'accounting_summary FALSE' 'qsort_args NONE' >"$D/conf/pe"
    qconf -Ap "$D/conf/pe"
    local hosts= slots=1 host; i=1
    while read -r n s m g f; do
      i=$((i + 1)) hosts+=" $n" slots+=",[$n=$s]"
      new_host "$n"; host=$PID
      $in_head sh -ec "ip link add v$i type veth peer name eth0 netns $host; ip link set v$i master br0 up"
      nsenter -t "$host" -n sh -ec "ip addr add 10.99.0.$i/24 dev eth0; ip link set eth0 up"
      printf '%s\n' "hostname $n" 'load_scaling NONE' \
        "complex_values slots=$s,mem_free=$m,mem_total=$m,gpu=$g,$f=TRUE" 'user_lists NONE' \
        'xuser_lists NONE' 'projects NONE' 'xprojects NONE' 'usage_scaling NONE' 'report_variables NONE' >"$D/conf/$n"
      qconf -Ae "$D/conf/$n"; qconf -as "$n"; qconf -ah "$n"
      # On a busy machine an execd now and then hangs before its first message, and only a kill ends it.
      for _ in 1 2 3; do
        start "execd-$n" nsenter -t "$host" -n -u -m env SGE_ND=1 $LIB/sge_execd
        await 20 "the execd of $n" grep -q 'starting up' "$D/spool/execd/$n/messages" && break
        stop "execd-$n" KILL
      done
    done <<<"$NODES"
    qconf -sq | sed -E "s/^(qname) .*/\1 all.q/; s/^(hostlist) .*/\1$hosts/; s/^(slots) .*/\1 $slots/
      s/^(pe_list) .*/\1 smp/; s/^(load_thresholds) .*/\1 NONE/; s|^(shell) .*|\1 /bin/bash|
      s/^(shell_start_mode) .*/\1 unix_behavior/; s/^(rerun) .*/\1 TRUE/; s|^(tmpdir) .*|\1 $D/tmp|" >"$D/conf/queue"
    qconf -Aq "$D/conf/queue"
  } >>"$D/log/setup.log" 2>&1
  await 60 "queue instances" all_ready
  trap - EXIT
  printf 'export PATH=%q:$PATH SGE_ROOT=%q SGE_CELL=default\n' "$D/bin" "$SGE_ROOT" >"$D/env.sh"
  echo "up: . $D/env.sh"
}
down() {
  [ -e "$D/pids" ] || return 0
  if timeout 5 "$D/bin/qdel" -u '*' >/dev/null 2>&1; then await 20 "jobs to end" no_jobs || true; fi
  # Asked to stop, the master takes seconds to save what nobody will read.
  stop 'execd-*'; stop qmaster KILL; stop 'ns-*'
  rm -f "$D/pids" "$D"/bin/q* # the wrappers name a pid that is now gone
}
case $1 in up | down) "$1" ;; *) echo "unknown action $1" >&2; exit 2 ;; esac
