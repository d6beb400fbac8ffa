"""The JSON Schema that editors check pipeline files against."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from .chunk_rules import ChunkRule
from .fields import Model, ResourceRequest
from .model import CheckpointRule, MpiRule, Node, PipelineFile, RoleEntry
from .placeholders import SETTINGS

_PARAMETER = {"type": "string", "pattern": r"\{\{\s*(params|item)\."}


def pipeline_schema() -> dict[str, Any]:
    schema = PipelineFile.model_json_schema(by_alias=True)
    definitions = schema["$defs"]
    _add_descriptions(schema["properties"], PipelineFile)
    for model in (Node, RoleEntry, ChunkRule, ResourceRequest, CheckpointRule, MpiRule):
        _add_descriptions(definitions[model.__name__]["properties"], model)
    node = definitions["Node"]
    _allow_parameters(node["properties"], SETTINGS)
    _allow_parameters(definitions["RoleEntry"]["properties"], ("cpu", "ram", "gpu", "resources", "count"))
    for name in ("ResourceRequest", "ChunkRule", "CheckpointRule", "MpiRule"):
        _allow_parameters(definitions[name]["properties"], tuple(definitions[name]["properties"]))
    named = {**node, "properties": {"name": {"type": "string"}, **node["properties"]}, "required": ["name"]}
    schema["properties"]["nodes"] = {"anyOf": [schema["properties"]["nodes"], {"type": "array", "items": named}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "dag-submitter pipeline"}


def _add_descriptions(properties: dict[str, Any], model: type[Model]) -> None:
    """Copy the fields' docstrings into the schema. Pydantic can do this too, but it would slow down every start."""
    for owner in model.__mro__[: model.__mro__.index(Model)]:
        definition: Any = ast.parse(inspect.getsource(owner)).body[0]
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    properties[model.model_fields[name].alias or name]["description"] = text


def _allow_parameters(properties: dict[str, Any], keys: Iterable[str]) -> None:
    """Let these keys hold `{{ params.NAME }}` in place of a value."""
    for key in keys:
        kept = {name: properties[key].pop(name) for name in ("description", "default") if name in properties[key]}
        properties[key] = {**kept, "anyOf": [properties[key], _PARAMETER]}
