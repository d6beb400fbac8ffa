from meshroom.core import desc
from toyNodes.toys import Chunked, Single


class Expanding(Chunked):
    expands = hasPreprocess = hasPostprocess = True
    _licenses = ("nuke",)

    def cpu(self, node):
        return desc.Level.EXTREME if node.attribute("count").value > 2 else desc.Level.SCRIPT

    resolvedCpu = cpu

    def getSubmissionSettings(self, node):
        return {"postprocess": {"gpu": desc.Level.NORMAL}}


class Staged(Single):
    hasPreprocess = hasPostprocess = True
