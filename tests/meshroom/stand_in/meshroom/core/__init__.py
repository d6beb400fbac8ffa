import importlib
import os
import pkgutil
import sys

from . import desc

submitters = {}
node_types = nodesDesc = {}


def initNodes():
    for folder in filter(None, os.environ.get("MESHROOM_NODES_PATH", "").split(os.pathsep)):
        sys.path.append(folder)
        for package in pkgutil.iter_modules([folder]):
            for found in pkgutil.iter_modules(importlib.import_module(package.name).__path__):
                members = vars(importlib.import_module(f"{package.name}.{found.name}"))
                node_types.update(
                    {n: c for n, c in members.items() if isinstance(c, type) and issubclass(c, desc.Node)}
                )
