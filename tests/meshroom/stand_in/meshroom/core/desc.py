from enum import Enum
from types import SimpleNamespace

Level = Enum("Level", {"SCRIPT": -1, "NONE": 0, "NORMAL": 1, "INTENSIVE": 2, "EXTREME": 3})
File = IntParam = StringParam = Parallelization = SimpleNamespace
DynamicNodeSize = str


class Node:
    cpu = ram = Level.NORMAL
    gpu = Level.NONE
    parallelization = None
