import argparse
import logging
from pathlib import Path

from . import NEXT, core
from .core.graph import Chunk, loadGraph


def _start():
    parser = argparse.ArgumentParser()
    parser.add_argument("file")
    for flag in ("--node", "--toNode", "--submitter", "--iteration"):
        parser.add_argument(flag)
    for flag in ("--extern", *(("--preprocess", "--postprocess") if NEXT else ())):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--submitLabel", default="[Meshroom] {projectName}")
    core.initNodes()
    args = parser.parse_args()
    return args, loadGraph(args.file)


def submit():
    args, graph = _start()
    nodes, edges = graph.to_process(args.toNode)
    if not nodes:
        logging.warning("Nothing to compute")
        return
    for node in nodes if NEXT else ():
        node.submit()
    accepted = core.submitters[args.submitter].submit(nodes, edges, args.file, submitLabel=args.submitLabel)
    for node in nodes if accepted and not NEXT else ():
        node.submit()


def compute():
    args, graph = _start()
    node = graph.node(args.node)
    for stage in ("preprocess", "postprocess"):
        if getattr(args, stage, False):
            Chunk(node, stage, f"{stage}.status").process(node.nodeDesc.processChunk)
            return
    for chunk in node.chunks if args.iteration is None else [node.chunks[int(args.iteration)]]:
        chunk.process(node.nodeDesc.processChunk)


def createChunks():
    args, graph = _start()
    node = graph.node(args.node)
    Path(node.record.statusFile + ".made").touch()
    node.update()
    node.submit()
    core.submitters[args.submitter].createChunkTask(node, args.file)
