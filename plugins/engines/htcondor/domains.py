"""Finds the settings of FILESYSTEM_DOMAIN and UID_DOMAIN that keep jobs from running, or from running as their owner.

By default each is the host's own name, so a pool's machines share neither files nor users with the access point.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from submitter.engine import SiteFault

ANY_FILE_SYSTEM = "TARGET.FileSystemDomain =!= undefined"
"""condor_submit requires the access point's domain, unless the job's own requirements mention the attribute."""
SHARED_FILES_REMEDY = (
    f"If they do share the work folder, add `requirements = {ANY_FILE_SYSTEM}` to `options.directives` in the profile, "
    "then cancel the run and submit it again. Or ask the administrator for one FILESYSTEM_DOMAIN on all hosts"
)
_USERS_REMEDY = (
    "Ask the administrator for one UID_DOMAIN on all hosts. Until then, everyone must be able to write in the work "
    "folder, as with `umask 0`, and to read the Python environment."
)


class Domains(NamedTuple):
    """A machine's FILESYSTEM_DOMAIN and UID_DOMAIN, in lower case."""

    files: str
    users: str


def no_shared_files(domain: str) -> str:
    return f"no machine has the access point's FILESYSTEM_DOMAIN, {domain}, so HTCondor matches our jobs with none"


def required_file_system(config: Mapping[str, str], requirements: Sequence[str]) -> str | None:
    return _own_domain(config.get("FILESYSTEM_DOMAIN", ""), "FileSystemDomain", requirements)


def _own_domain(domain: str, attribute: str, requirements: Sequence[str]) -> str | None:
    """Return the access point's domain, unless it is not a plain name or the user's requirements deal with it."""
    is_mentioned = any(attribute.lower() in term.lower() for term in requirements)
    return domain.lower() if re.fullmatch(r"[\w.@-]+", domain) and not is_mentioned else None


def faults(
    config: Mapping[str, str], machines: Collection[Domains], directives: Sequence[str], requirements: Sequence[str]
) -> Iterator[SiteFault]:
    """Compare the access point's `config` with the machines. A pool that has none just now has no fault."""
    files = required_file_system(config, requirements)
    if not (matched := [machine for machine in machines if files in (None, machine.files)]) and files and machines:
        matched, directives = list(machines), [*directives, f"requirements = {ANY_FILE_SYSTEM}"]
        yield SiteFault("file system domain", no_shared_files(files), SHARED_FILES_REMEDY, {"directives": directives})
    users = _own_domain(config.get("UID_DOMAIN", ""), "UidDomain", requirements)
    if users and (others := [machine for machine in matched if machine.users != users]):
        is_all = len(others) == len(matched)
        which = "the machines" if is_all else "some machines"
        detail = f"{which} do not have the access point's UID_DOMAIN, {users}, and run jobs as `nobody`"
        cure = {} if is_all else {"directives": [*directives, f'requirements = TARGET.UidDomain == "{users}"']}
        yield SiteFault("user domain", detail, _USERS_REMEDY, cure)
