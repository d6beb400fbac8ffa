#!/bin/bash
# Installs what Meshroom 2025.1.0's window needs: Debian's X packages (as root), and a Python 3.11 environment in VENV.
set -euo pipefail
. "$(dirname "$0")/../clusters/common.sh"
[ $# -eq 1 ] || { echo "usage: $0 VENV" >&2; exit 2; }
if [ "$(id -u)" = 0 ]; then
  install_packages xvfb xdotool libgl1-mesa-dri libglx-mesa0 libgl1 libegl1 libxkbcommon-x11-0 libdbus-1-3 \
    fonts-dejavu-core libxcb-{cursor0,icccm4,keysyms1,shape0,xinerama0,image0,render-util0}
fi
[ -x "$1/bin/python" ] || "${WINDOW_PYTHON:-python3.11}" -m venv "$1"
"$1/bin/python" -m pip install --quiet psutil PySide6==6.8.3 markdown requests pyseq==0.9.0 setuptools
