"""Finding the files of a graph: those that the settings name, and the others in the data folder."""

from __future__ import annotations

import re
from pathlib import Path

from submitter.stage import InputError

from ..data_settings import OGB_NODE_COUNT, OGB_RAW, OGB_SPLITS, DataFile, PrepareArgs, is_none
from .matrices import JSON_ENDINGS, MATRIX_ENDINGS
from .splits import read_whole_numbers
from .tables import PARQUET_ENDINGS, TEXT_ENDINGS

TABLE_ENDINGS = (*TEXT_ENDINGS, *PARQUET_ENDINGS, *MATRIX_ENDINGS)
NAMES = {
    "edges": [
        ("edges", TEXT_ENDINGS),
        ("edges", TABLE_ENDINGS),
        (r"(?!num)(.*[-_. ])?(edges?|edge[-_]?(list|index)|adj|adjacency)", TABLE_ENDINGS),
    ],
    "labels": [
        ("labels", TEXT_ENDINGS),
        ("labels", TABLE_ENDINGS),
        (r"y|(?!edge)(.*[-_. ])?(label|target)s?", TABLE_ENDINGS),
    ],
    "features": [
        ("features", MATRIX_ENDINGS),
        ("features", (*TABLE_ENDINGS, *JSON_ENDINGS)),
        (r"x|(?!edge)(.*[-_. ])?feat(ure)?s?", (*TABLE_ENDINGS, *JSON_ENDINGS)),
        (r"(?!.*(meta|info|config|manifest|class|id_map)).*", JSON_ENDINGS),
    ],
    "nodes": [("nodes", TEXT_ENDINGS), ("nodes", TABLE_ENDINGS)],
}
"""For each part of a graph, patterns for its file's name with their endings. The first that a file fits is used."""
MISSING = {
    "edges": ("edges.csv", "Name the file in `edges`."),
    "labels": ("labels.csv", "Name the file in `labels`. To predict edges, which needs no labels, set `task: link`."),
    "features": ("features.npy", "Name the file in `features`, or set `features: none` to learn embeddings instead."),
}


class Sources:
    def __init__(self, args: PrepareArgs) -> None:
        self._args = args
        self.ogb_count: int | None = None
        """The number of nodes, if the folder is OGB's."""
        self.ogb_splits: Path | None = None
        self._folder = Path(args.data).expanduser()
        if (self._folder / OGB_RAW / OGB_NODE_COUNT).exists():
            self._folder /= OGB_RAW
        try:
            self._files = sorted(self._folder.iterdir()) if args.data else []
        except OSError as error:
            remedy = (
                "Set `data` to a graph folder, or leave it out and name the files in `edges`, `labels` and `features`."
            )
            raise InputError(str(error.strerror), remedy, file=self._folder.absolute()) from error
        if self._folder / OGB_NODE_COUNT in self._files:
            self._open_ogb()

    def _open_ogb(self) -> None:
        counts = read_whole_numbers(self._folder / OGB_NODE_COUNT, 2**31)
        if len(counts) != 1:
            remedy = "Use a data set of one graph, such as those whose names start with ogbn."
            raise InputError(f"this data set has {len(counts):,} graphs", remedy, file=self._folder)
        self.ogb_count, splits = int(counts[0]), self._folder / ".." / OGB_SPLITS
        self.ogb_splits = splits if splits.is_dir() else None

    def is_ogb(self, path: Path) -> bool:
        """Tell whether a file is one of OGB's, which have a row for each node and no ids."""
        return self.ogb_count is not None and path.parent.samefile(self._folder)

    def find(self, part: str, *, required: bool) -> Path | None:
        """Return the file of a part of the graph, or None if it has none."""
        settings: DataFile | None = getattr(self._args, part)
        if settings and settings.file:
            path = Path(self._args.locate(settings.file))
            if is_none(settings.file):
                return None
            if not path.exists():
                places = "in `data`, or else in the folder of" if self._args.data else "in the folder of"
                remedy = f"Correct `{part}`. A relative path starts {places} the pipeline or model file."
                raise InputError("no such file", remedy, file=path.absolute())
            return path
        for stem, endings in NAMES[part]:
            pattern = re.compile(f"(?![.~])({stem})({'|'.join(map(re.escape, endings))})", re.IGNORECASE)
            found = [path for path in self._files if pattern.fullmatch(path.name)]
            if len(found) > 1:
                cause = f"both {found[0].name} and {found[1].name} could hold the {part}"
                raise InputError(cause, f"Name one of them in `{part}`.", file=self._folder)
            if found:
                return found[0]
        if required:
            usual, remedy = MISSING[part]
            cause = f"there is no {usual} or similarly named file" if self._args.data else f"no {part} are given"
            raise InputError(cause, remedy, file=self._folder if self._args.data else "")
        return None
