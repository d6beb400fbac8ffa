"""Starts one host's share of a node's roles, and ends them when the work is done or a role on any host fails."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from typing import NamedTuple

from .. import processes
from ..errors import SubmitError
from ..planning.program import NodeManifest, Program, Role, command_line, spread, task_variables
from ..store import files
from ..store.journal import Reason
from ..store.layout import rank_log
from .gpus import HostGpus
from .meeting import LOOPBACK, Meeting, address_towards, network_id, own_addresses

POLL_INTERVAL_S = 0.05
SERVICE_GRACE_S = 30.0
"""How long a service may take over saving its work, once it is asked to stop."""


class RankProcess(NamedTuple):
    name: str
    is_service: bool
    process: subprocess.Popen[bytes]


class HostAgent:
    def __init__(self, meeting: Meeting) -> None:
        self._meeting, settings = meeting, meeting.lookup("order")
        self._node, self._values, self._log = (
            NodeManifest.from_json(settings["node"]),
            settings["values"],
            settings["log"],
        )
        self._shares = spread([Role(*row) for row in self._node.program.roles], settings["hosts"])
        self._host = os.environ["SUBMIT_HOST"]
        place = {"name": self._host, "network": network_id(), "addresses": own_addresses()}
        # All hosts of the allocation are alike, so they take the shares as they come.
        self._index = next(i for i in range(len(self._shares)) if meeting.publish_if_first(f"host.{i}", place))
        self._ranks: list[RankProcess] = []
        self._logs: list[str] = []
        """Those to remove if they stay empty."""

    def run(self) -> int:
        try:
            self._start_all(self._agree_on_address())
            return self._watch()
        finally:
            processes.end_descendants()
            for log in self._logs:
                files.remove_if_empty(log)

    def _agree_on_address(self) -> str:
        """Wait until every host has arrived, and return the address at which the others can reach this one."""
        places = [self._meeting.lookup(f"host.{index}") for index in range(len(self._shares))]
        others = [place for place in places if place["network"] != network_id()]
        address = address_towards(a for place in others for a in place["addresses"]) if others else LOOPBACK
        address = os.environ.get("SUBMIT_LISTEN") or address
        hosts = {
            f"{role.name}.{rank}": place["name"]
            for place, share in zip(places, self._shares, strict=True)
            for role, rank in share
        }
        self._meeting.publish("layout", hosts)
        for role, rank in self._shares[self._index]:
            files.replace(f"{self._meeting.folder}/{role.name}.{rank}.address", f"{address}\n")
        self._meeting.publish(f"ready.{self._index}", True)
        for index in range(len(self._shares)):
            self._meeting.lookup(f"ready.{index}")
        return address

    def _start_all(self, address: str) -> None:
        share = self._shares[self._index]
        gpus = HostGpus(os.environ, int(self._values["gpus"]))
        if gpus.are_unnamed and sum(role.gpus > 0 for role, _ in share) > 1:
            print(f"No variable such as CUDA_VISIBLE_DEVICES names the GPUs on {self._host}, so its roles share them.")
        weights = (
            [role.memory_mb or 1 for role, _ in share] if all(role.memory_mb for role, _ in share) else [1] * len(share)
        )
        for (role, rank), weight in zip(share, weights, strict=True):
            gpu_count, gpu_variables = gpus.take(role.gpus)
            grant = {
                "slots": min(role.slots, int(self._values["slots"])),
                "gpus": gpu_count,
                "memory_mb": int(self._values["memory_mb"]) * weight // sum(weights),
            }
            env = {"SUBMIT_ADDRESS": address, **gpu_variables}
            self._start(role, rank, {**self._values, **{name: str(amount) for name, amount in grant.items()}}, env)

    def _start(self, role: Role, rank: int, values: dict[str, str], extra: dict[str, str]) -> None:
        name, program = f"{role.name}.{rank}", Program(*role.program)
        env = {**os.environ, **extra, **task_variables(self._node._replace(program=program), values)}
        env.update(SUBMIT_ROLE=role.name, SUBMIT_RANK=str(rank), SUBMIT_RANKS=str(role.ranks))
        env.update(SUBMIT_MEETING=self._meeting.folder, SUBMIT_NETWORK=network_id())
        print(f"{name} on {self._host}, at {extra['SUBMIT_ADDRESS']}", flush=True)
        path = rank_log(self._log, name)
        try:
            with open(path, "ab") as log:
                if folder := env.get("SUBMIT_ROLE_LOGS"):
                    _link(path, folder, f"{name}.log")
                else:
                    self._logs.append(path)
                argv = list(map(files.to_bytes, files.with_script_file(command_line(program, values), path)))
                encoded = {files.to_bytes(key): files.to_bytes(value) for key, value in env.items()}
                process = subprocess.Popen(argv, env=encoded, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            self._report_failure(name, 127, "cannot_start", f"could not be started: {error}")
            raise SubmitError(f"{name} could not be started") from None
        self._ranks.append(RankProcess(name, role.service, process))

    def _report_failure(self, name: str, code: int, reason: Reason, what: str) -> None:
        failure = {"member": name, "code": code, "reason": reason, "detail": f"the role {name} on {self._host} {what}"}
        self._meeting.publish_if_first("failure", failure)

    def _any_failed(self) -> bool:
        failed = [(code, m.name) for m in self._ranks if (code := m.process.poll())]
        # A role that was killed is the likelier cause of the others' errors.
        for code, name in sorted(failed)[:1]:
            if code < 0:
                self._report_failure(
                    name, 128 - code, "signal", f"was ended by signal {-code} ({signal.strsignal(-code)})"
                )
            else:
                self._report_failure(name, code, "exit", f"exited with code {code}")
        return bool(failed)

    def _watch(self) -> int:
        said_done = False
        while True:
            done = all(rank.is_service or rank.process.poll() == 0 for rank in self._ranks)
            if self._any_failed():
                return 1
            if done and not said_done:
                self._meeting.publish(f"done.{self._index}", said_done := True)
            names = set(files.list_names(self._meeting.folder))
            if "failure.json" in names:
                return 1
            if all(f"done.{index}.json" in names for index in range(len(self._shares))):
                return self._stop_services()
            time.sleep(POLL_INTERVAL_S)

    def _stop_services(self) -> int:
        live = [rank.process for rank in self._ranks if rank.process.poll() is None]
        processes.send((-process.pid for process in live), signal.SIGTERM)
        deadline = time.monotonic() + SERVICE_GRACE_S
        while any(process.poll() is None for process in live) and time.monotonic() < deadline:
            time.sleep(0.01)
        return 0


def _link(path: str, folder: str, name: str) -> None:
    os.makedirs(folder, exist_ok=True)
    os.symlink(path, temporary := files.temporary_name(os.path.join(os.path.abspath(folder), name)))
    os.replace(temporary, os.path.join(folder, name))


def main() -> None:
    processes.become_subreaper()
    for number in processes.STOP_SIGNALS:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        sys.exit(HostAgent(Meeting(sys.argv[1])).run())
    except SubmitError as error:
        sys.exit(str(error))
