"""The Meshroom plugin. `shim/` is what Meshroom itself imports."""

from pathlib import Path

SHIM_FOLDER = Path(__file__).absolute().with_name("shim")
