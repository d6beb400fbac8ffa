import configparser
from pathlib import Path

from tests.helpers import REPOSITORY

ROOTS = {"submitter": "submitter", "plugins": "submitter_plugins", "templates": "submitter_templates"}


def test_every_package_and_template_is_shipped():
    """An editable install would hide one that setup.cfg leaves out."""
    setup = configparser.ConfigParser()
    setup.read(REPOSITORY / "setup.cfg")
    packages = setup["options"]["packages"].split()
    for folder, name in ROOTS.items():
        shipped = set()
        for package in (package for package in packages if package.partition(".")[0] == name):
            home = Path(REPOSITORY, folder, *package.split(".")[1:])
            patterns = ["*.py", *setup["options.package_data"].get(package, "").replace(",", " ").split()]
            shipped.update(path for pattern in patterns for path in home.glob(pattern))
        present = {
            path for path in (REPOSITORY / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts
        }
        assert present - shipped == set()
