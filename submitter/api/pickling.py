"""Pickles functions and their arguments, and gives them a digest that is the same in every process."""

from __future__ import annotations

import dis
import io
import linecache
import marshal
import pickle
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, reduce
from hashlib import sha256
from importlib.util import MAGIC_NUMBER
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from ..calls import restore_code
from ..errors import InputError, cause_and_remedy
from ..planning.source_code import IMPORTERS, imported_modules, read_sources

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_MARSHAL_VERSION = 2  # Later versions record interning and identity.
_CACHED_FUNCTION = type(lru_cache(len))
_CLASS_BOOKKEEPING = ("__firstlineno__", "__static_attributes__", "__slotnames__", "_abc_impl")
_MAX_NESTED_SETS = 2
_MAX_OBJECTS_TO_SORT_BY = 200


class NodeHandle(str):
    """A node's name. As an argument, it stands for that node's value."""


class Packed(NamedTuple):
    data: bytes
    """The pickle. Each handle is a persistent id, which is the node's name."""
    digest: str
    files: dict[str, str]
    """The SHA-256 of each of the user's source files that the task will import, by absolute path."""
    nodes: list[str]


def pack(value: object) -> Packed:
    """Pickle a value and digest it, with the user's modules that it refers to. Raises InputError."""
    pickler = _Pickler(stream := io.BytesIO())
    hasher = _Hasher(pickler)
    try:
        pickler.dump(value)
        digest = sha256(hasher.digest(value))
    except Exception as error:  # Pickling runs the user's `__reduce__` and `__getstate__`.
        raise InputError(
            f"cannot pickle the function, its arguments or a global variable that it uses: {error}",
            "Create that object inside the function, or define it in a module that the task can import.",
        ) from error
    try:
        sources = [read_sources(module, name, sys.path) for module, name in sorted(hasher.references)]
    except ValueError as error:
        raise InputError(*cause_and_remedy(error)) from error
    digest.update(" ".join(sorted({source.digest for source in sources} - {""})).encode())
    files = {path: content for source in sources for path, content in source.files.items()}
    return Packed(stream.getvalue(), digest.hexdigest()[:16], files, list(pickler.nodes))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self.nodes: dict[str, None] = {}

    def persistent_id(self, value: object) -> str | None:
        if type(value) is not NodeHandle:
            return None
        self.nodes[name := str(value)] = None
        return name

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            # cloudpickle would drop the file's name. With that and its lines, a remote traceback shows the code.
            return restore_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if type(value) is not _CACHED_FUNCTION or _is_importable(value):
            return super().reducer_override(value)
        # cloudpickle would refer to `__main__`, which the task does not have.
        state = {name: item for name, item in vars(value).items() if name != "cache_parameters"}
        return (
            (lambda inner, options: lru_cache(**options)(inner)),
            (value.__wrapped__, value.cache_parameters()),
            state,
        )

    def take_apart(self, value: Any) -> Any:
        """Return what the pickle holds for an object: a name to import, or the tuple of `__reduce__`."""
        if (reduced := self.reducer_override(value)) is not NotImplemented:
            return reduced
        if isinstance(value, type | FunctionType):
            return value.__qualname__
        reducer = self.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(5)


def _is_importable(function: Any) -> bool:
    with suppress(KeyError, AttributeError):
        found = reduce(getattr, function.__qualname__.split("."), sys.modules[function.__module__])
        return found is function and function.__module__ != "__main__"
    return False


class _Hasher:
    """Digests what the pickle holds, without the positions, random ids and set orders that its bytes contain."""

    def __init__(self, pickler: _Pickler, nested_sets: int = 0) -> None:
        self._pickler, self._nested_sets, self._package = pickler, nested_sets, ""
        self.references: set[tuple[str, str]] = set()
        self._sorter = _Hasher(pickler, nested_sets + 1) if nested_sets < _MAX_NESTED_SETS else None
        self._sort_keys: dict[int, tuple[bytes, object]] = {}

    def digest(self, value: object) -> bytes:
        """Digest a value. It matters which mutable objects are shared, as in `[[0]] * 2`, but not which others."""
        seen: dict[int, tuple[bytes, object]] = {}  # Holds each object, so that its id is not given out again.
        stack, count = [(value, 0, False, iter([value]), root := sha256())], 0
        while stack:
            owner, number, is_constant, parts, digest = stack[-1]
            for part in parts:
                if type(part) in _PLAIN:
                    digest.update(marshal.dumps(part, _MARSHAL_VERSION))  # type: ignore[arg-type]
                elif id(part) in seen:
                    digest.update(seen[id(part)][0])
                elif not self._nested_sets or len(seen) < _MAX_OBJECTS_TO_SORT_BY:
                    count += 1
                    seen[id(part)] = b"#%d;" % count, part
                    kind, inside = self._describe(part)
                    is_constant = kind == "name" or type(part).__hash__ not in (None, object.__hash__)
                    stack.append((part, count, is_constant, iter(inside), sha256(f"{kind}:".encode())))
                    break
            else:
                stack.pop()
                if stack:
                    stack[-1][-1].update(token := b"@" + digest.digest())
                    if is_constant and count == number:
                        seen[id(owner)], count = (token, owner), count - 1
        return root.digest()

    def _describe(self, value: Any) -> tuple[str, Iterable[object]]:
        """Return the kind of an object, and its parts."""
        kind = type(value)
        if kind in (set, frozenset):
            return kind.__name__, self._in_order(value)
        if kind in (list, tuple, dict):
            items = list(chain.from_iterable(value.items())) if kind is dict else value
            is_flat = _PLAIN.issuperset(map(type, items))
            return (f"flat {kind}", [marshal.dumps(items, _MARSHAL_VERSION)]) if is_flat else (kind.__name__, items)
        if kind in (bytearray, pickle.PickleBuffer):
            return kind.__name__, [sha256(pickle.PickleBuffer(value).raw()).digest()]
        if kind is NodeHandle:
            return "node", [str(value)]
        if kind is CodeType:
            return "code", self._code(value)
        if isinstance(reduced := self._pickler.take_apart(value), str):
            if (module := pickle.whichmodule(value, reduced)) == "__main__":  # type: ignore[attr-defined]
                raise pickle.PicklingError(f"{reduced} can only be imported from the script or notebook")
            self.references.add((module, reduced))
            return "name", [module, reduced]
        make, arguments, state, items, pairs, set_state = reduced + (None,) * (6 - len(reduced))
        if isinstance(value, ModuleType) and len(arguments) == 1:
            self.references.add((value.__name__, "*"))
            return "name", [value.__name__]
        if kind is FunctionType:
            attributes, slots = state
            # This list depends on what else the process has imported.
            self.references.update((module.__name__, "*") for module in slots.pop("_cloudpickle_submodules"))
            self._package = value.__globals__.get("__package__") or ""
            return "function", [value.__code__, attributes, sorted(slots.pop("__globals__").items()), slots]
        if isinstance(value, type) and self._nested_sets:
            return "name", [value.__qualname__]
        if isinstance(value, type | TypeVar):
            arguments = [part for part in arguments if not (type(part) is str and re.fullmatch("[0-9a-f]{32}", part))]
            if isinstance(value, type) and set_state:
                state = _class_state(value, state[0])
        return "object", [make, tuple(arguments), state, items and list(items), pairs and list(pairs), set_state]

    def _in_order(self, members: set[Any]) -> list[object]:
        """Sort a set. Members that look alike at first sight stay in any order, which can only cause a rerun."""
        if _PLAIN.issuperset(map(type, members)):
            return sorted(members, key=lambda member: marshal.dumps(member, _MARSHAL_VERSION))
        if not self._sorter:
            return [len(members)]
        keys = self._sort_keys
        keys.update({id(member): (self._sorter.digest(member), member) for member in members if id(member) not in keys})
        return sorted(members, key=lambda member: keys[id(member)][0])

    def _code(self, code: CodeType) -> list[object]:
        """Return what decides the code's behaviour, and note the modules that it imports."""
        body: object = (code.co_code, code.co_consts)
        modules = []
        if dis.opmap["IMPORT_NAME"] in code.co_code[::2] or "__firstlineno__" in code.co_names:
            steps = [(step.opname, step.argval) for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for index, (operation, argument) in enumerate(steps):
                if operation == "IMPORT_NAME":
                    (_, level), (_, names) = steps[index - 2 : index]
                    modules += imported_modules("." * level + argument, names or (), self._package)
                elif (operation, argument) == ("STORE_NAME", "__firstlineno__"):
                    # Since Python 3.13, a class body holds its line number as a constant.
                    body = steps[: index - 1] + steps[index:]
        if not IMPORTERS.isdisjoint(code.co_names):
            texts = [constant for constant in code.co_consts if isinstance(constant, str)]
            modules += [module for text in texts for module in imported_modules(text, (), self._package)]
        self.references.update((module, "*") for module in modules)
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        return [MAGIC_NUMBER, body, *names, signature, getattr(code, "co_exceptiontable", b"")]


def _class_state(cls: type, attributes: dict[str, Any]) -> list[object]:
    """Return a class's attributes, without those that Python adds on first use or that hold a position."""
    kept = {name: item for name, item in attributes.items() if name not in _CLASS_BOOKKEEPING}
    for name in ("__annotations__", "__annotations_cache__"):
        if not kept.get(name):
            kept.pop(name, None)
    # A dataclass's generated docstring shows the defaults, with their addresses.
    if "__dataclass_fields__" in kept and str(kept.get("__doc__")).startswith(f"{cls.__name__}("):
        del kept["__doc__"]
    return [cls.__qualname__, sorted(kept.items()), set(attributes.get("_abc_impl", ()))]
