"""The probe's stage. Planning imports this module, so heavy libraries are imported inside `run`."""

from __future__ import annotations

from submitter.stage import Stage, Task, install_hint

from .arguments import ProbeArgs


class Probe(Stage[ProbeArgs]):
    """Time messages from the role `ping` to the role `echo` and back."""

    args = ProbeArgs
    uses = ()
    requires = ("numpy",)
    install_hint = install_hint("gnn")

    def run(self, args: ProbeArgs, task: Task) -> None:
        from .ping_echo import run_role

        run_role(args, task)
