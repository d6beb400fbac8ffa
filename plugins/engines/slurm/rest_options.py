"""The options of the `slurm-rest` engine."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from .directives import parse_directives
from .options import SlurmNodeOptions, SlurmOptions
from .rest_fields import TRACKED_FIELDS, to_fields
from .rest_versions import NEWEST, OLDEST, Api


@dataclass(frozen=True)
class RestNodeOptions(SlurmNodeOptions):
    job_fields: Mapping[str, Any] = field(default_factory=dict)
    """Copied unchanged into the request's `job`, so they must be named as the server's API version names them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        flags = parse_directives(self.directives)
        to_fields(flags, Api.assumed(NEWEST))
        if "comment" in flags:
            raise ValueError("the directive --comment is set by dag-submitter, which tracks jobs by it. Remove it.")
        for name in self.job_fields:
            if name.lower() in TRACKED_FIELDS:
                raise ValueError(f"the job field {name!r} is set by dag-submitter, which depends on it. Remove it.")


@dataclass(frozen=True)
class RestOptions(SlurmOptions, RestNodeOptions):
    url: str = ""
    token_file: str | None = None
    user: str | None = None
    ca_bundle: str | None = None
    api_version: str | None = None
    worker_commands: bool | str = True
    """Whether follow-up jobs may use Slurm's commands, or the folder that holds them on workers."""

    def __post_init__(self) -> None:
        _check_url(self.url)
        super().__post_init__()
        for name in ("token_file", "ca_bundle", "worker_commands"):
            # The message omits the value, which may be a token that was pasted in the wrong place.
            if isinstance(path := getattr(self, name), str) and not os.path.isabs(os.path.expanduser(path)):
                raise ValueError(f"{name} is also read on workers, so give a path that starts with / or ~.")
        if self.api_version and (self.pinned_version or 0) < OLDEST:
            raise ValueError(f"api_version is {self.api_version!r}. Give v0.0.{OLDEST} or later, or leave it out.")
        if self.cluster:
            raise ValueError("a slurmrestd serves one cluster. Remove `cluster`, and give that cluster's url.")

    @property
    def pinned_version(self) -> int | None:
        match = re.fullmatch(r"v0\.0\.([0-9]+)", self.api_version or "")
        return int(match[1]) if match else None

    @property
    def allows_commands(self) -> bool:
        """Whether follow-up jobs may use Slurm's commands. `job_fields` rules that out, since sbatch would lose it."""
        return self.worker_commands is not False and not self.job_fields


def _check_url(url: str) -> None:
    example = "such as https://slurm.example.org:6820"
    if not url:
        raise ValueError(f"slurm-rest needs the address of slurmrestd. Set `url` in a profile's options, {example}.")
    if re.search(r"[@?#]", url):
        raise ValueError("url is stored with the run, so it cannot hold a user, password or query. Use SLURM_JWT.")
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url
    except ValueError:
        is_address = False
    if not is_address:
        raise ValueError(f"url is {url!r}. Give an http or https address, {example}.")
    if re.search(r"/slurm/v0\.0\.[0-9]+", url):
        raise ValueError("url must end before /slurm/v0.0.N. To choose a version, set `api_version`.")
