"""Tools: the methods of an environment that an agent may call.

``@tool`` marks a typed method. The method's signature gives the JSON schema that the agent is
shown, and also validates the arguments that the agent passes.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from fedrobust.errors import quote

F = TypeVar("F", bound=Callable[..., str])

ERROR = "Error: "
"""The result of every call that failed starts with this."""
BUSY = f"{ERROR}the tool is busy. Try again."
CUT = "cut-at-length-limit"
"""The name of a made-up call that stands for a turn which was cut short. No method can have it."""


class ToolError(Exception):
    """A call that cannot be carried out. The agent is shown the message, and goes on."""


@dataclass(frozen=True)
class Call:
    """A call to a tool, by its name."""

    name: str
    arguments: Any = field(default_factory=dict)
    thought: str = ""
    """The text that comes before the call, in the turn of an environment's scripted solver
    (``Environment.expert``). A small model learns faster from such turns if the text quotes the
    tool result from which the call's arguments are taken."""


@dataclass(frozen=True)
class Tool:
    """The description of a method that an agent may call."""

    name: str
    description: str
    parameters: type[BaseModel]

    def schema(self) -> dict[str, Any]:
        """The JSON schema, in the form that chat templates and OpenAI's API take."""
        parameters = self.parameters.model_json_schema()
        for part in (parameters, *parameters["properties"].values()):
            part.pop("title", None)
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def validate(self, arguments: object) -> dict[str, Any]:
        """Return the arguments with their declared types, or raise a ``ToolError`` with advice."""
        try:
            return dict(self.parameters.model_validate(arguments))
        except ValidationError as error:
            problem = error.errors()[0]
            location = quote(problem["loc"][0]) if problem["loc"] else "the arguments"
            usage = signature(self.schema())
            raise ToolError(f"{location}: {problem['msg'].lower()}. Call {usage}.") from None


def tool(method: F) -> F:
    """Offer a method of an environment to the agent. Its docstring is the tool's description."""
    hints = get_type_hints(method, include_extras=True)
    fields: dict[str, Any] = {}
    for parameter in list(inspect.signature(method).parameters.values())[1:]:  # all but self
        is_required = parameter.default is parameter.empty
        default = ... if is_required else parameter.default
        fields[parameter.name] = (hints.get(parameter.name, str), default)
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    parameters = create_model(method.__name__, __config__=config, **fields)
    description = " ".join((method.__doc__ or method.__name__).split())
    vars(method)["tool"] = Tool(method.__name__, description, parameters)
    return method


def tools_of(environment_class: type) -> dict[str, Tool]:
    """All the tools of a class, by name. A subclass's tools come before those that it inherits."""
    tools: dict[str, Tool] = {}
    for ancestor in environment_class.__mro__:
        for attribute in vars(ancestor).values():
            marker = getattr(attribute, "tool", None)
            if isinstance(marker, Tool):
                tools.setdefault(marker.name, marker)
    return tools


def signature(schema: Mapping[str, Any]) -> str:
    """A tool's name and parameters, such as ``read(path, start, end)``."""
    function = schema["function"]
    return f"{function['name']}({', '.join(function['parameters']['properties'])})"
