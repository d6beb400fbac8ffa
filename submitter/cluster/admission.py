"""Refuses, before anything is queued, what a cluster could never run."""

from __future__ import annotations

from dataclasses import replace

from ..engine.scheduler import SchedulerEngine
from ..engine.site import Site
from ..errors import InputError
from ..planning.plan import Plan, PlannedNode, Resources
from ..runs.driver import Warn
from .orders import with_default_queue


def check_hosts(plan: Plan, engine: SchedulerEngine, site: Site) -> None:
    checked: set[Resources] = set()
    for node in plan.nodes:
        resources = _for_one_job(engine, node)
        if resources not in checked and not site.suitable(resources):
            remedy = "Change the node's levels or resources, or the site profile."
            remedy += f" A pack of {node.pack} gets {node.pack} times the time." if node.pack > 1 else ""
            raise InputError(site.why_unsuitable(resources), remedy, file=plan.file or "", place=f"nodes.{node.name}")
        checked.add(resources)


def _for_one_job(engine: SchedulerEngine, node: PlannedNode) -> Resources:
    resources = with_default_queue(engine, node.resources)
    chunks = min(node.pack, node.chunks.total) if node.chunks else node.pack
    return replace(resources, time_s=resources.time_s and resources.time_s * chunks)


def warn_of_uneven_packs(plan: Plan, warn: Warn) -> None:
    for node in plan.nodes:
        for partner in (plan.nodes[other] for other in node.needs_each):
            if partner.pack != node.pack:
                warn(
                    f"{node.name} (pack {node.pack}) waits for whole jobs of {partner.name} (pack {partner.pack}), "
                    "not chunk by chunk. Give both the same pack."
                )
