"""The program that calls Python functions in a task. Node keys name this module.

Its argument is a file with one request or, if it is to serve several calls in turn, `-`. The requests are then lines
on the socket at descriptor 3, and each call that succeeds is answered there. A failure ends the process.
"""

from __future__ import annotations

import base64
import hashlib
import importlib
import inspect
import io
import json
import linecache
import marshal
import math
import os
import pickle
import resource
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from types import CodeType
from typing import Any

from .errors import SubmitError
from .planning.program import PICKLE_KEY, RESULT_JSON, RESULT_KEY, RESULT_PICKLE
from .spec.tables import find_column

CHANNEL = 3
MAX_JSON_VALUES = 10_000
MAX_JSON_TEXT = 100_000


def load_result(folder: str) -> Any:
    with open(f"{folder}/{RESULT_PICKLE}", "rb") as file:
        return pickle.load(file)


def restore_code(data: bytes, source: list[str]) -> CodeType:
    """Load a function's code, and the lines that tracebacks show for it. Stored pickles name this function."""
    code: CodeType = marshal.loads(data)
    if source:
        linecache.cache[code.co_filename] = (0, None, source, code.co_filename)
    return code


class _Call:
    def __init__(self, request: Mapping[str, Any]) -> None:
        self._request = request

    def prepare(self) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        """Load the function and its arguments anew, so that no call sees what an earlier one did to them."""
        request = self._request
        fields = request["fields"]
        for given in (request, *(value for value in fields.values() if isinstance(value, dict) and "pickle" in value)):
            _check_files(given["files"])
            sys.path[:0] = [folder for folder in given["path"] if folder not in sys.path]
        if request["python"] not in (None, list(sys.version_info[:2])):
            versions = "{}.{}, and this is {}.{}".format(*request["python"], *sys.version_info)
            raise SubmitError(f"The function was pickled by Python {versions}. Submit it with the workers' Python.")
        if isinstance(name := request["function"], str):
            module, _, path = name.partition(":")
            function: Any = reduce(getattr, path.split("."), importlib.import_module(module))
        else:
            function = self._argument(name)
        keywords = {name: self._argument(value) for name, value in request["args"].items()}
        return function, *self._with_fields(function, keywords, {n: self._field(value) for n, value in fields.items()})

    def _with_fields(
        self, function: Any, keywords: dict[str, Any], fields: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Add the fields that the function takes. A chunk with only an item or a number passes that first."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            parameters = [inspect.Parameter("item", inspect.Parameter.POSITIONAL_ONLY)]
        free = [p for p in parameters if p.name not in keywords and p.kind is not p.VAR_KEYWORD]
        if self._request["is_mapped"] and fields.keys() <= {"item"}:
            first = next((p for p in free if p.name == "item"), free[0] if free else None)
            if first and (self._request["takes_item"] or first.name == "item"):
                item = fields.get("item", os.environ.get("SUBMIT_ITEM", int(os.environ["SUBMIT_CHUNK"])))
                is_named = first.kind in (first.POSITIONAL_OR_KEYWORD, first.KEYWORD_ONLY)
                return ([], {first.name: item, **keywords}) if is_named else ([item], keywords)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for name, value in fields.items():
            taken = find_column(name, [p.name for p in parameters if p.name == name or p.name not in fields])
            # A field of its own matrix is always passed, so that a misspelt one is not swept over in vain.
            if taken or takes_any or name in self._request["matrix"]:
                keywords.setdefault(taken or name, value)
        return [], keywords

    def _field(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return value["value"] if "value" in value else self._unpickle(value["pickle"])

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._argument, value))
        if not isinstance(value, dict):
            return value
        if PICKLE_KEY in value:
            with open(f"{self._request['pickles']}/{value[PICKLE_KEY]}") as file:
                return self._unpickle(file.read())
        if RESULT_KEY in value:
            return self._result(value[RESULT_KEY])
        return {key: self._argument(entry) for key, entry in value.items()}

    def _result(self, node: str) -> Any:
        folders = self._request["results"][node]
        return list(map(load_result, folders)) if isinstance(folders, list) else load_result(folders)

    def _unpickle(self, text: str) -> Any:
        result = self._result

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, node: str) -> Any:
                return result(node)

        return Unpickler(io.BytesIO(base64.b64decode(text))).load()


_checked_files: set[str] = set()


def _check_files(digests: Mapping[str, str]) -> None:
    """Refuse to import source files that are not the ones that the node's key was made from."""
    for path in digests.keys() - _checked_files:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            if hashlib.sha256(file.read()).hexdigest() != digests[path]:
                raise SubmitError(f"{path} has changed since the run was submitted. Submit it again.")
        _checked_files.add(path)


def json_form(value: Any, room: list[int], depth: int = 0) -> Any:
    """Describe a value for `submit results`. What JSON cannot hold, or what is too large for a table, becomes text."""
    import dataclasses

    room[0] -= 1
    if value is None or isinstance(value, (bool, int)):
        return value if value is None or value.bit_length() < 1000 else "<int>"
    if isinstance(value, (float, str)):
        return value[:MAX_JSON_TEXT] if isinstance(value, str) else value if math.isfinite(value) else str(value)
    size = getattr(value, "numel", None) or getattr(value, "size", 1)
    size = size() if callable(size) and hasattr(value, "tolist") else size
    if hasattr(value, "tolist") and isinstance(size, int) and size <= room[0] and depth < 20:
        return json_form(value.tolist(), room, depth + 1)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, (dict, list, tuple)) and len(value) <= room[0] and depth < 20:
        if isinstance(value, dict):
            return {str(key): json_form(entry, room, depth + 1) for key, entry in value.items()}
        return [json_form(entry, room, depth + 1) for entry in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else f"<{type(value).__name__}>"


def _save(value: Any, folder: str) -> None:
    import cloudpickle

    with open(f"{folder}/{RESULT_PICKLE}", "wb") as file:
        cloudpickle.dump(value, file)
    try:
        form = json_form(value, [MAX_JSON_VALUES])
    except Exception:  # the value's own methods can raise anything, and the result is there all the same
        form = f"<{type(value).__name__}>"
    with open(f"{folder}/{RESULT_JSON}", "w") as text:
        json.dump(form, text)


def _call(request: Mapping[str, Any]) -> None:
    try:
        function, positional, keywords = _Call(request).prepare()
        value = function(*positional, **keywords)
        if inspect.iscoroutine(value):
            import asyncio

            value = asyncio.run(value)
        _save(value, request["out"])
    except SubmitError as error:
        sys.exit(f"error: {error}")
    except BaseException as error:  # `sys.exit` in the function leaves no result either
        sys.stdout.flush()
        frames = error.__traceback__
        traceback.print_exception(type(error), error, (frames and frames.tb_next) or frames)
        sys.exit(1)
    sys.stdout.flush()
    sys.stderr.flush()


def _usage() -> tuple[float, float]:
    """The peak memory in MB and the CPU seconds of this process and its children so far."""
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return max(one.ru_maxrss for one in both) / 1024, sum(one.ru_utime + one.ru_stime for one in both)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if (source := sys.argv.pop()) != "-":
        with open(source) as file:
            return _call(json.load(file))
    # The function's own processes must not inherit the socket, and it may want that descriptor for itself.
    channel, folder, used_s = os.dup(CHANNEL), os.getcwd(), 0.0
    os.close(CHANNEL)
    variables = dict(os.environ)
    with open(channel, "rb") as requests:
        for line in requests:
            request = json.loads(line)
            # What an earlier call has set or removed must not depend on which calls share a process.
            if (wanted := variables | request["variables"]).keys() != os.environ.keys():
                os.environ.clear()
            os.environ.update(wanted)
            os.chdir(folder)
            _call(request)
            peak_mb, total_s = _usage()
            os.write(channel, json.dumps([peak_mb, total_s - used_s]).encode())
            used_s = total_s
    return None
