"""Finds what a site calls its parallel environment, its memory and its GPUs."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterator, Mapping

from submitter.engine import Choice, SiteFault

from .options import GridOptions
from .replies import Complex, parse_names, parse_setting

MAX_TRIED = 100
"""How many projects or parallel environments are looked at. Each takes a call or two."""


def memory_resources(complexes: Mapping[str, Complex]) -> Iterator[Choice]:
    """List the resources that ask for memory: those that jobs must request, those that are counted, then the usual."""
    memory = dict.fromkeys(e for e in complexes.values() if e.type == "MEMORY" and "gpu" not in e.name.lower())
    for entry in sorted(memory, key=lambda entry: (not entry.is_forced, entry.consumable == "NO")):
        is_in_use = entry.is_forced or entry.consumable != "NO" or entry.name == "mem_free"
        if is_in_use and any(word in entry.name.lower() for word in ("mem", "ram", "rss", "h_data", "virtual")):
            yield Choice("memory_resource", entry.name)


def parallel_environment_faults(options: GridOptions, output_of: Callable[..., str], user: str) -> Iterator[SiteFault]:
    """Report a parallel environment that the user's queues lack, and offer the single-host one that most have."""

    wanted = options.parallel_environment

    def instances(name: str) -> int:
        return len(parse_names(output_of("qselect", "-pe", name, "-U", user)))

    names = parse_names(output_of("qconf", "-spl"))
    is_dropped = "pe" in (name.lstrip("-") for name in options.drop_directives)
    if is_dropped or any(map(instances, fnmatch.filter(names or [wanted], wanted))):
        return
    counts = {
        name: count
        for name in names[:MAX_TRIED]
        if parse_setting(output_of("qconf", "-sp", name), "allocation_rule") == "$pe_slots"
        and (count := instances(name))
    }
    yield SiteFault(
        "parallel environment",
        f"none of your queues offers {wanted}, so no job can have more than one slot",
        "Ask for a parallel environment whose allocation_rule is $pe_slots, or give every level one slot.",
        {"parallel_environment": max(counts, key=counts.__getitem__)} if counts else {},
    )


def gpu_resource_faults(options: GridOptions, complexes: Mapping[str, Complex]) -> Iterator[SiteFault]:
    """Report a GPU resource that the site does not have, if it counts GPUs under another name."""
    counted = (entry for entry in complexes.values() if entry.consumable != "NO" and entry.type != "MEMORY")
    names = sorted({entry.name for entry in counted if "gpu" in entry.name.lower()}, key=lambda name: (len(name), name))
    if names and options.gpu_resource not in complexes:
        detail = f"the site has no resource {options.gpu_resource}, but it has {', '.join(names)}"
        yield SiteFault("GPUs", detail, "Set `gpu_resource` in the profile's options.", {"gpu_resource": names[0]})
