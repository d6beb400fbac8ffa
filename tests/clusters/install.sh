#!/bin/bash
# Installs every scheduler and other program that the tests start. Needs root on Debian.
set -euo pipefail
cd "$(dirname "$0")"
. ./common.sh
for script in slurm.sh site.sh sge.sh condor.sh twohosts.sh; do "./$script" install; done
install_packages task-spooler iproute2 chromium fonts-dejavu-core prometheus graphviz zsh fish
install_packages bwa samtools bcftools ffmpeg blender openmpi-bin libopenmpi-dev
