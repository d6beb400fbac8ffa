import shlex
import subprocess
from enum import Enum
from types import SimpleNamespace

Level = Enum("Level", {"SCRIPT": -1, "NONE": 0, "NORMAL": 1, "INTENSIVE": 2, "EXTREME": 3})
File = IntParam = StringParam = Parallelization = SimpleNamespace
DynamicNodeSize = str


class Node:
    cpu = ram = Level.NORMAL
    gpu = Level.NONE
    parallelization = None


class AVCommandLineNode(Node):
    cgroupParsed, cmdMem, cmdCore = False, "", ""

    def __init__(self):
        if not AVCommandLineNode.cgroupParsed:
            AVCommandLineNode.cmdMem = AVCommandLineNode.cmdCore = ""

    def processChunk(self, chunk):
        argv = shlex.split(self.commandLine + self.cmdMem + self.cmdCore)
        with open(chunk.logFile, "w") as log:
            folder = f"{chunk.node.graph.cacheDir}/{chunk.node.internalFolder}"
            chunk.returnCode = subprocess.run(argv, stdout=log, stderr=log, cwd=folder).returncode
        if chunk.returnCode:
            raise RuntimeError("The program has failed.")
