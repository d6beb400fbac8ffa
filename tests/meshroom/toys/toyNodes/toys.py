"""Node types for Meshroom 2023, 2025 and the stand-in. A chunk notes that it ran, and then runs the node's script."""

import inspect
import os
import subprocess

from meshroom.core import desc

__version__ = "1.0"


def attribute(kind, name, value, is_output=False, **more):
    if "invalidate" not in inspect.signature(kind.__init__).parameters:
        more["uid"] = [] if is_output else [0]
    return kind(name=name, label=name, description="", value=value, **more)


class Single(desc.Node):
    inputs = [  # noqa: RUF012
        attribute(desc.File, "first", ""),
        attribute(desc.File, "second", ""),
        attribute(desc.IntParam, "count", 1, range=(0, 100, 1)),
        attribute(desc.StringParam, "script", ""),
    ]
    outputs = [attribute(desc.File, "output", getattr(desc.Node, "internalFolder", "{nodeCacheFolder}"), True)]  # noqa: RUF012

    def processChunk(self, chunk):
        script = f"echo {chunk.node.name}.$CHUNK >> trace\n{chunk.node.attribute('script').value}"
        env = {**os.environ, "CHUNK": str(chunk.range.iteration)}
        subprocess.run(["bash", "-ec", script], cwd=os.path.dirname(chunk.node.graph.filepath), env=env, check=True)


class Chunked(Single):
    size = desc.DynamicNodeSize("count")
    parallelization = desc.Parallelization(blockSize=1)
    cpu = desc.Level.INTENSIVE


class OnGpu(Single):
    gpu = desc.Level.INTENSIVE


class Program(desc.AVCommandLineNode):
    """Runs the project's `program.sh`, as AliceVision's nodes run their programs."""

    inputs, outputs = Single.inputs, Single.outputs
    commandLine = "bash ../../../program.sh"


class Frugal(Program):
    ram = desc.Level.NONE
