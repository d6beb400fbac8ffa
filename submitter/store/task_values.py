"""The values of the placeholders that depend on other nodes' chunks, or on how a task was started."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ..planning.chunks import split_into_batches
from ..planning.program import LAUNCHER, OUTS, OUTS_FILE, PARTNER, Batch, Mpi, batch_values, join_words
from .layout import outs_file
from .run_state import RunState


def linked_values(state: RunState, position: int, chunk: int | None) -> dict[str, str]:
    """The folders of the single chunks that one chunk waits for or, with None, those of the whole nodes."""
    node, values = state.nodes[position], {}
    for name in node.planned.program.uses:
        if not name.startswith((PARTNER, OUTS, OUTS_FILE)):
            continue
        other = state.nodes[other_position := state.plan.positions[other_name := name.partition(":")[2]]]
        if (other_position in node.planned.needs_each) != (chunk is not None) or not node.chunks:
            continue
        chunks = range(other.total) if chunk is None else node.chunks.partners(other_name, chunk)
        out, known = state.out(other_position), other.chunks
        folders = [f"{out}/{known.identity(c)}" for c in chunks if c not in other.left_out] if known else []
        if name.startswith(PARTNER):
            values[name] = "".join(folders)
        else:
            # The runner writes the list into `outs_file`.
            values[OUTS + other_name] = join_words(folders)
    return values


def batches(state: RunState, position: int, chunks: Iterable[int]) -> Iterator[list[int]]:
    """Group these chunks of a node with `batch` into processes."""
    manifest = state.node_manifest(position)

    def values_of(chunk: int) -> dict[str, str]:
        return manifest.chunk_values(chunk) | linked_values(state, position, chunk)

    return split_into_batches(chunks, values_of, *Batch(*manifest.program.batch))


def command_values(state: RunState, position: int, chunks: Sequence[int], attempt: int) -> dict[str, str]:
    """All values but the granted resources, to show the command of a task or a batch."""
    manifest, first = state.node_manifest(position), chunks[0]
    program, log = manifest.program, state.log_path(position, first, attempt)
    values = manifest.chunk_values(first) | linked_values(state, position, None) | linked_values(state, position, first)
    values |= {name: outs_file(log, i) for i, name in enumerate(program.uses) if name.startswith(OUTS_FILE)}
    if program.batch:
        values |= batch_values(list(map(manifest.chunk_values, chunks)))
    if program.mpi:
        mpi = Mpi(*program.mpi)
        values[LAUNCHER] = join_words([*(mpi.launcher or ["mpiexec"]), "-n", str(mpi.ranks)])
    return values
