#!/bin/bash
# One folder mounted twice through FUSE. Each mount has its own caches and locks, as two NFS clients have. Needs root.
#   twohosts.sh install ; twohosts.sh up DIR ; twohosts.sh down DIR
# `up` gives DIR/a and DIR/b, which both show DIR/store.
#   twohosts.sh on_a DIR COMMAND...   runs a command for which the paths under DIR/b lead through the mount DIR/a
#   twohosts.sh on_server DIR COMMAND...   the same, but they lead straight to DIR/store
# Knob: CACHE_S (5), for how long attributes, names and missing names are cached.
set -euo pipefail
. "$(dirname "$0")/common.sh"
[ "$*" != install ] || { install_packages bindfs fuse3; exit; }
[ $# -ge 2 ] || { echo "usage: $0 install | up|down DIR | on_a|on_server DIR COMMAND..." >&2; exit 2; }
D=$(realpath -m "$2"); T=${CACHE_S:-5}

up() {
  mkdir -p "$D"/{store,a,b}
  trap down EXIT
  for mount in a b; do bindfs -o "attr_timeout=$T,entry_timeout=$T,negative_timeout=$T" "$D/store" "$D/$mount"; done
  trap - EXIT
  : >"$D/env.sh"
}
down() { # each bindfs exits once its mount is no longer in use
  for mount in a b; do ! mountpoint -q "$D/$mount" || umount --lazy "$D/$mount"; done
}
over_b() { # folder command... ; the working folder is entered again, or it would stay on the mount b
  exec unshare --mount sh -ec 'mount --bind "$0/$1" "$0/b"; shift; cd "$PWD"; exec "$@"' "$D" "$@"
}
on_a() { over_b a "$@"; }
on_server() { over_b store "$@"; }
case $1 in up | down | on_a | on_server) "$1" "${@:3}" ;; *) echo "unknown action $1" >&2; exit 2 ;; esac
