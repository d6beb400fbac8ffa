#!/bin/bash
# A throw-away Slurm site as users meet one: Debian 13's Slurm 24.11 with accounting, limits, four
# partitions and a submit filter, on loopback. Needs root, not systemd.
#   site.sh install ; site.sh up DIR ; . DIR/env.sh ; cd $SITE_WORK ; as-user sbatch ... ; site.sh down DIR
# Debian 13's programs are unpacked (from the mirror apt already uses) and pointed at that tree's
# loader. They run outside any chroot, so jobs see this machine's own files and Python.
# Jobs belong to SITE_USER, who must be able to reach DIR; `as-user COMMAND` switches to that user.
#   partitions: short (default, 10 min), long (2 days), gpu (needs a GPU), whole (whole nodes only)
#   accounts:   film (QOS normal, debug), closed (may submit nothing), other (not the user's)
#   QOS:        normal (MAX_SUBMIT jobs a user), debug (4 jobs, 1 running, 5 min, 2 cpus a job)
# Knobs: BASE_PORT (17310; uses +0..+30), SITE_ROOTFS (reusable, not movable), SITE_USER (siteuser;
# made if missing, with SITE_USER-colleague), PRIVATE_DATA (jobs,usage), MAX_SUBMIT (20),
# MIN_JOB_AGE (300), EXTRA_CONF, FILTER=0 (no job_submit.lua),
# CGROUP=1 (the kernel enforces memory; needs cgroup v1. Slurm gets a new cgroup below the caller's,
# so the caller's own limits still hold).
set -euo pipefail
. "$(dirname "$0")/common.sh"
usage() { echo "usage: $0 install | up DIR | down DIR" >&2; exit 2; }
case ${1:-}/$# in install/1) ;; up/2 | down/2) D=$(realpath -m "$2") ;; *) usage ;; esac
R=$(realpath -m "${SITE_ROOTFS:-/var/tmp/dag-submitter-site}"); PORT=${BASE_PORT:-17310}; U=${SITE_USER:-siteuser}
COLLEAGUE=$U-colleague
LIBS=$R/usr/lib/$(uname -m)-linux-gnu
export PATH=$PATH:/usr/sbin
[ -z "${D:-}" ] || export SLURM_CONF=$D/slurm.conf PATH=$D/bin:$PATH
AS_SLURM="setpriv --reuid=daemon --regid=daemon --clear-groups"
CLIENTS="sacct sacctmgr salloc sbatch scancel scontrol sdiag sinfo sprio squeue srun sshare sstat"
# name cpus memory(MB) features gpus
NODES="cn01 4 8000 cpu 0
cn02 8 32000 cpu 0
gpu01 8 32000 gpu,cuda16G 2
big01 16 64000 cpu,bigmem 0"

all_idle() { [ "$(sinfo -h -N -t idle -o '%N %t' | sort -u | grep -c ' idle$')" -eq "$(wc -l <<<"$NODES")" ]; }
no_jobs() { [ -z "$(squeue -h -o %i)" ]; }
listens() { (exec 3<>"/dev/tcp/127.0.0.1/$1"); }

install() {
  for user in "$U" "$COLLEAGUE"; do id "$user" >/dev/null 2>&1 || useradd --no-create-home --shell /bin/bash "$user"; done
  [ ! -e "$R/.ready" ] || return 0
  install_packages debootstrap patchelf
  if [ ! -x "$R/usr/sbin/slurmdbd" ]; then
    local mirror; mirror=$(apt-get indextargets --format '$(RELEASE) $(REPO_URI)' | awk '$1!~/-/&&!n++{print $2}')
    [ -n "$mirror" ] || { echo "no Debian mirror known; run apt-get update" >&2; return 1; }
    unshare --mount debootstrap --variant=minbase trixie "$R" "$mirror"
    printf '#!/bin/sh\nexit 101\n' >"$R/usr/sbin/policy-rc.d"; chmod +x "$R/usr/sbin/policy-rc.d"
    env -u SLURM_CONF DEBIAN_FRONTEND=noninteractive unshare --mount sh -ec 'mount -t proc proc "$1/proc"
      chroot "$1" apt-get update -qq; chroot "$1" apt-get install -y --no-install-recommends $2; chroot "$1" apt-get clean' - "$R" \
      "slurmctld slurmd slurm-client slurmdbd slurmrestd slurm-wlm-jwt-plugin slurm-wlm-mysql-plugin munge
       mariadb-server-core mariadb-client-core liblua5.1-0"
  fi
  local f loader
  while read -r f; do
    f=$R$f; [ -f "$f" ] && [ ! -L "$f" ] && patchelf --print-rpath "$f" >/dev/null 2>&1 || continue
    patchelf --force-rpath --set-rpath "$LIBS/slurm-wlm:$LIBS" "$f"
    if loader=$(patchelf --print-interpreter "$f" 2>/dev/null); then
      patchelf --set-interpreter "$LIBS/${loader##*/}" "$f"
    fi
  done < <(cat "$R"/var/lib/dpkg/info/{slurm*,munge,mariadb-*-core}.list | grep -E '^/usr/(s?bin|lib)/')
  # These links go through /etc/alternatives, to whatever Slurm this machine has; and the daemons check their names.
  for f in slurmctld slurmd slurmstepd; do ln -sf "$f-wlm" "$R/usr/sbin/$f"; done
  # With Debian 13's client library (3.4.10), slurmdbd's first query fails with error 5027. Debian 12's works.
  (cd "$R/tmp"; rm -f libmariadb3_*.deb; apt-get download -qq libmariadb3; dpkg -x libmariadb3_*.deb client
    cp client/usr/lib/*/libmariadb.so.3 "$LIBS/slurm-wlm/")
  patchelf --force-rpath --set-rpath "$LIBS" "$LIBS/slurm-wlm/libmariadb.so.3"
  : >"$R/.ready"
}
configure() {
  local host=$1 addr=$2 n c m f g i p=$((PORT + 2)) gres
  local common="AuthType=auth/munge
AuthInfo=socket=$D/munge/socket
AuthAltTypes=auth/jwt
AuthAltParameters=jwt_key=$D/state/jwt.key
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
PluginDir=$LIBS/slurm-wlm
SlurmUser=daemon"
  cat >"$D/slurmdbd.conf" <<CONF
$common
DbdHost=$host
DbdAddr=$addr
DbdPort=$((PORT + 1))
PidFile=$D/state/slurmdbd.pid
LogFile=$D/log/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=slurm
CONF
  chown daemon: "$D/slurmdbd.conf"; chmod 600 "$D/slurmdbd.conf"
  cat >"$SLURM_CONF" <<CONF
$common
ClusterName=site
SlurmctldHost=$host($addr)
SlurmctldPort=$PORT
SrunPortRange=$((PORT + 10))-$((PORT + 30))
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool/%n
SlurmctldPidFile=$D/state/slurmctld.pid
SlurmdPidFile=$D/slurmd-%n.pid
SlurmctldLogFile=$D/log/slurmctld.log
SlurmdLogFile=$D/log/slurmd-%n.log
SlurmdParameters=config_overrides
PlugStackConfig=$D/plugstack.conf
TmpFS=$D/spool/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/$([ -n "${CGROUP:-}" ] && echo cgroup || echo none)
JobAcctGatherType=jobacct_gather/linux
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=$addr
AccountingStoragePort=$((PORT + 1))
AccountingStoragePass=$D/munge/socket
AccountingStorageEnforce=associations,limits,qos,safe
AccountingStorageTRES=gres/gpu
$([ "${FILTER:-1}" = 0 ] || echo JobSubmitPlugins=lua)
EnforcePartLimits=ALL
PriorityType=priority/multifactor
PriorityWeightAge=1000
PriorityWeightFairshare=10000
PrivateData=${PRIVATE_DATA:-jobs,usage}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=2
MinJobAge=${MIN_JOB_AGE:-300}
SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0,bf_interval=1
${EXTRA_CONF:-}
CONF
  : >"$D/gres.conf"
  while read -r n c m f g; do
    p=$((p + 1)) gres=; mkdir -p "$D/spool/$n"
    for ((i = 0; i < g; i++)); do # stand-in devices: copies of the null device
      [ -e "$D/dev/$n-$i" ] || mknod "$D/dev/$n-$i" c 1 3
      echo "NodeName=$n Name=gpu Type=a100 File=$D/dev/$n-$i" >>"$D/gres.conf"; gres="Gres=gpu:a100:$g"
    done
    echo "NodeName=$n NodeHostname=$host NodeAddr=$addr Port=$p CPUs=$c RealMemory=$m Features=$f $gres"
  done <<<"$NODES" >>"$SLURM_CONF"
  cat >>"$SLURM_CONF" <<CONF
PartitionName=short Nodes=cn01,cn02 Default=YES MaxTime=10
PartitionName=long Nodes=cn02 MaxTime=2-0
PartitionName=gpu Nodes=gpu01 MaxTime=4:00:00 QOS=gpuonly
PartitionName=whole Nodes=big01 MaxTime=1-0 OverSubscribe=EXCLUSIVE
CONF
  if [ -n "${CGROUP:-}" ]; then
    printf 'CgroupPlugin=cgroup/v1\nCgroupMountpoint=%s\nConstrainRAMSpace=yes\n' "$D/cgroup"
  else echo CgroupPlugin=disabled; fi >"$D/cgroup.conf"
  cat >"$D/job_submit.lua" <<'LUA'
function slurm_job_submit(job, partitions, uid)
  if job.account == nil then
    slurm.log_user("site policy: give an account with --account")
    return slurm.ESLURM_INVALID_ACCOUNT
  end
  if job.time_limit == slurm.NO_VAL then
    slurm.log_user("site policy: give a time limit with --time")
    return slurm.ESLURM_MISSING_TIME_LIMIT
  end
  return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
LUA
}
accounts() {
  sacctmgr -i modify qos normal set MaxSubmitJobsPerUser="${MAX_SUBMIT:-20}" Flags=DenyOnLimit
  sacctmgr -i add qos debug MaxSubmitJobsPerUser=4 MaxJobsPerUser=1 MaxWall=5 MaxTRESPerJob=cpu=2 Flags=DenyOnLimit
  sacctmgr -i modify qos gpuonly set MinTRESPerJob=gres/gpu=1 Flags=DenyOnLimit
  sacctmgr -i add account film,closed,other
  sacctmgr -i add user "$U" Account=film,closed DefaultAccount=film QOS=normal,debug DefaultQOS=normal
  sacctmgr -i add user "$COLLEAGUE" Account=film QOS=normal DefaultQOS=normal
  sacctmgr -i modify account closed set GrpSubmitJobs=0
}
up() {
  [ ! -e "$D/pids" ] || { echo "$D is already up; run down first" >&2; exit 1; }
  # No*InAddrAny binds to whatever the host name resolves to, not to NodeAddr.
  local addr n x; addr=$(getent ahostsv4 "$(hostname)" | awk 'NR==1{print $1}' || true)
  [[ $addr == 127.* ]] || { echo "$(hostname) must resolve to a loopback address" >&2; exit 1; }
  rm -rf "$D"/{db,state} # each start begins with an empty database
  mkdir -p "$D"/{bin,log,state,spool,munge,db,db-tmp,dev,home,work}; chmod 755 "$D" "$D/munge"; chmod 700 "$D/db"
  install >"$D/log/install.log" 2>&1
  cd "$D" # the daemons' users may not be able to enter the caller's folder
  (umask 077; head -c 128 /dev/urandom >"$D/munge/key"; head -c 32 /dev/urandom >"$D/state/jwt.key")
  chown -R daemon: "$D"/{log,state,db,db-tmp}; chown "$U": "$D"/{home,work}
  configure "$(hostname -s)" "$addr"
  for x in $CLIENTS; do ln -sf "$R/usr/bin/$x" "$D/bin/"; done
  cat >"$D/bin/as-user" <<SH
#!/bin/bash
exec setpriv --reuid=$U --regid=$(id -g "$U") --init-groups env -i HOME=${D@Q}/home USER=$U LOGNAME=$U \\
  SHELL=/bin/bash LANG=C.UTF-8 PATH=${D@Q}/bin:/usr/local/bin:/usr/bin:/bin SLURM_CONF=${SLURM_CONF@Q} \\
  SLURMRESTD_URL=http://127.0.0.1:$((PORT + 2)) "\$@"
SH
  chmod +x "$D/bin/as-user"

  trap 'echo "could not start; see $D/log" >&2; down' EXIT
  start munged "$R/usr/sbin/munged" -F --socket="$D/munge/socket" --key-file="$D/munge/key" \
    --pid-file="$D/munge/pid" --seed-file="$D/munge/seed" --log-file="$D/munge/log"
  # A starting MariaDB deletes the temporary tables that it finds, another site's too.
  local AS_DB="env TMPDIR=$D/db-tmp $AS_SLURM"
  # Without the system tables slurmdbd starts, but loses its stored procedures, and limits with them.
  $AS_DB "$R/usr/bin/mariadb-install-db" --no-defaults --basedir="$R/usr" --datadir="$D/db" --force --skip-test-db \
    --innodb-log-file-size=16M --innodb-flush-log-at-trx-commit=0 >"$D/log/install-db.log" 2>&1
  # No port and no passwords: only SlurmUser can reach the socket.
  start mariadb $AS_DB "$R/usr/sbin/mariadbd" --no-defaults --basedir="$R/usr" --datadir="$D/db" \
    --socket="$D/db/socket" --skip-networking --skip-grant-tables --innodb-flush-log-at-trx-commit=0 \
    --innodb-log-file-size=16M --innodb-lock-wait-timeout=900
  await 10 munged "$R/usr/bin/munge" -n -S "$D/munge/socket"
  await 60 MariaDB "$R/usr/bin/mariadb" --no-defaults --socket="$D/db/socket" -e 'select 1'
  start slurmdbd env MYSQL_UNIX_PORT="$D/db/socket" $AS_SLURM "$R/usr/sbin/slurmdbd" -D
  await 30 slurmdbd listens $((PORT + 1))
  { sacctmgr -i add cluster site; sacctmgr -i add qos gpuonly; } >"$D/log/accounts.log" 2>&1
  start slurmctld $AS_SLURM "$R/usr/sbin/slurmctld" -D -c
  await 30 slurmctld grep -q 'Running as primary' "$D/log/slurmctld.out"
  accounts >>"$D/log/accounts.log" 2>&1 # only now, because slurmctld registers gres/gpu
  local jail=()
  if [ -n "${CGROUP:-}" ]; then
    x=/sys/fs/cgroup/memory$(awk -F: '$2=="memory"{print $3}' /proc/self/cgroup)/site-$PORT
    mkdir "$x"; echo "$x" >"$D/cgroup.path"; mkdir -p "$D/cgroup/memory"
    jail=(sh -ec 'echo $$ >"$1/cgroup.procs"; shift; exec unshare --cgroup --mount "$@"' - "$x"
      sh -ec 'mount -t cgroup -o memory cgroup "$1"; shift; exec "$@"' - "$D/cgroup/memory")
  fi
  while read -r n _; do
    start "slurmd-$n" "${jail[@]}" "$R/usr/sbin/slurmd" -D -N "$n" -d "$R/usr/sbin/slurmstepd"
  done <<<"$NODES"
  start slurmrestd env SLURM_JWT=daemon setpriv --reuid=nobody --regid=nogroup --clear-groups \
    "$R/usr/sbin/slurmrestd" -a rest_auth/jwt "127.0.0.1:$((PORT + 2))"
  await 30 "idle nodes" all_idle
  await 20 slurmrestd listens $((PORT + 2))
  trap - EXIT
  printf 'export PATH=%q:$PATH SLURM_CONF=%q SLURMRESTD_URL=http://127.0.0.1:%s SITE_USER=%q SITE_WORK=%q\n' \
    "$D/bin" "$SLURM_CONF" $((PORT + 2)) "$U" "$D/work" >"$D/env.sh"
  echo "up: . $D/env.sh"
}
down() {
  [ -e "$D/pids" ] || return 0
  # Job steps outlive slurmd, so empty this cluster's queue first.
  if timeout 5 scancel --account=film 2>/dev/null; then await 20 "jobs to end" no_jobs || true; fi
  stop slurmrestd; stop 'slurmd-*'; stop slurmctld; stop slurmdbd; stop mariadb; stop munged
  if [ -e "$D/cgroup.path" ]; then
    await 10 "the cgroups to empty" find "$(<"$D/cgroup.path")" -depth -type d -delete || true
    rm "$D/cgroup.path"
  fi
  rm "$D/pids"
}
"$1"
