"""The JSON Schema that editors check pipeline files against."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .model import PipelineFile
from .params import SETTINGS

_PARAMETER = {"type": "string", "pattern": r"\{\{\s*params\."}


def pipeline_schema() -> dict[str, Any]:
    schema = PipelineFile.model_json_schema(by_alias=True)
    definitions = schema["$defs"]
    node = definitions["Node"]
    _allow_parameters(node["properties"], SETTINGS)
    _allow_parameters(definitions["RoleEntry"]["properties"], ("cpu", "ram", "gpu", "resources", "count"))
    for name in ("ResourceRequest", "ChunkRule"):
        _allow_parameters(definitions[name]["properties"], tuple(definitions[name]["properties"]))
    named = {**node, "properties": {"name": {"type": "string"}, **node["properties"]}, "required": ["name"]}
    schema["properties"]["nodes"] = {"anyOf": [schema["properties"]["nodes"], {"type": "array", "items": named}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "dag-submitter pipeline"}


def _allow_parameters(properties: dict[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        notes = {name: properties[key].pop(name) for name in ("description", "default") if name in properties[key]}
        properties[key] = {**notes, "anyOf": [properties[key], _PARAMETER]}
