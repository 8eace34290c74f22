"""Parses and validates the settings file. Every validation error includes its line number."""

import re
from importlib.resources import files
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import msgspec
import yaml
from msgspec import Struct

from ..models.core.errors import StillmeError
from .outputs import AnyOutput
from .settings import Settings
from .values import Secret

_MAX_FILE_BYTES = 256 * 1024
_MAX_LIST_ITEMS = 100
_WHITESPACE_HINTS = {
    b"\t": "; indent with spaces, not tabs",
    b"\xc2\xa0": "; replace the no-break space with a plain one",
}
_NULL_TAG = "tag:yaml.org,2002:null"


class SettingsError(StillmeError):
    """The settings file is invalid. The message gives the location and the cause."""


def read_default_settings_text() -> str:
    return files(__package__).joinpath("default.yaml").read_text(encoding="utf-8")


def dump_settings(settings: Settings) -> str:
    return yaml.safe_dump(msgspec.to_builtins(settings), sort_keys=False, allow_unicode=True)


def load_settings(path: Path) -> Settings:
    """Reads a settings file, or returns the defaults if it does not exist."""
    return parse_settings(Settings, read_settings_file(path), path) if path.exists() else Settings()


def read_settings_file(path: Path) -> bytes:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise SettingsError(f"{path}: larger than the limit of {_MAX_FILE_BYTES // 1024} KiB")
    return path.read_bytes()


def parse_settings[Section: Struct](section_type: type[Section], contents: bytes, path: Path) -> Section:
    """Parses YAML `contents` as `section_type`. `path` is only used in error messages."""
    try:
        root = yaml.compose(contents, yaml.SafeLoader)
        return section_type() if root is None else _parse_section(section_type, root)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        nearby_text = b"".join(contents.splitlines()[max(line_number - 2, 0) : line_number])
        hints = (hint for character, hint in _WHITESPACE_HINTS.items() if character in nearby_text)
        raise SettingsError(f"{path}:{line_number}: {error.problem}{context}{''.join(hints)}") from None
    except yaml.reader.ReaderError as error:
        raise SettingsError(
            f"{path}: unreadable character at offset {error.position}; save as UTF-8"
        ) from None
    except RecursionError:
        raise SettingsError(f"{path}: nested too deeply") from None


def _create_validation_error(node: yaml.Node, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=node.start_mark)


def _list_mapping_entries(node: yaml.Node) -> list[tuple[str, yaml.Node, yaml.Node]]:
    """Returns (name, key node, value node) for each entry of a mapping."""
    if not isinstance(node, yaml.MappingNode):
        raise _create_validation_error(node, "expected lines of the form `name: value`")
    return [(key.value if isinstance(key, yaml.ScalarNode) else "", key, value) for key, value in node.value]


def _parse_section[Section: Struct](section_type: type[Section], node: yaml.Node) -> Section:
    field_types = {field.name: field.type for field in msgspec.structs.fields(section_type)}
    values: dict[str, Any] = {}
    for raw_name, key, value in [] if node.tag == _NULL_TAG else _list_mapping_entries(node):
        name = raw_name.lower().replace("-", "_")
        if name == section_type.__struct_config__.tag_field:
            continue
        if name not in field_types:
            from difflib import get_close_matches

            suggestions = get_close_matches(name, field_types, n=1) or field_types
            raise _create_validation_error(
                key, f"unknown setting {name!r}; expected {' or '.join(suggestions)}"
            )
        if name in values:
            raise _create_validation_error(key, f"{name} is set twice")
        values[name] = _parse_value(name, field_types[name], value)
    try:
        return section_type(**values)
    except (TypeError, ValueError) as error:
        raise _create_validation_error(node, str(error)) from None


def _parse_output(node: yaml.Node) -> Struct:
    output_types = {output_type.__struct_config__.tag: output_type for output_type in get_args(AnyOutput)}
    type_names = [value.value for name, _, value in _list_mapping_entries(node) if name.lower() == "type"]
    if (
        len(type_names) != 1
        or not isinstance(type_names[0], str)
        or type_names[0].lower() not in output_types
    ):
        raise _create_validation_error(node, f"an output needs one `type`: {' or '.join(output_types)}")
    output: Struct = _parse_section(output_types[type_names[0].lower()], node)
    return output


def _list_collection_items(
    name: str, node: yaml.Node, node_type: type[yaml.CollectionNode], example: str
) -> list[Any]:
    if node.tag == _NULL_TAG:
        return []
    if not isinstance(node, node_type) or len(node.value) > _MAX_LIST_ITEMS:
        raise _create_validation_error(
            node, f"{name} takes a list of at most {_MAX_LIST_ITEMS} items, such as {example}"
        )
    return _list_mapping_entries(node) if node_type is yaml.MappingNode else list(node.value)


def _parse_value(name: str, value_type: Any, node: yaml.Node) -> Any:
    non_null_types = [member for member in get_args(value_type) if member is not NoneType]
    if NoneType in get_args(value_type) and (
        get_origin(non_null_types[0]) in (tuple, Literal) or non_null_types == [bool]
    ):
        return None if node.tag == _NULL_TAG else _parse_value(name, non_null_types[0], node)
    if get_origin(value_type) is tuple:
        items = _list_collection_items(name, node, yaml.SequenceNode, "[first, second]")
        return tuple(_parse_value(name, get_args(value_type)[0], item) for item in items)
    if get_origin(value_type) is dict:
        entries = _list_collection_items(name, node, yaml.MappingNode, "{Name: value}")
        return {key: _parse_value(name, get_args(value_type)[1], value) for key, _, value in entries}
    if value_type == AnyOutput:
        return _parse_output(node)
    allowed_types = get_args(value_type) or (value_type,)
    if Secret in allowed_types and not (node.tag == _NULL_TAG and type(None) in allowed_types):
        if isinstance(node, yaml.MappingNode):
            return _parse_section(Secret, node)
        if str not in allowed_types:
            raise _create_validation_error(
                node, f"{name} must not be written inline; use {{file: PATH}} or {{env: NAME}}"
            )
        value_type = str
    if isinstance(value_type, type) and issubclass(value_type, Struct):
        return _parse_section(value_type, node)
    return _parse_scalar(name, value_type, node)


def _parse_scalar(name: str, value_type: Any, node: yaml.Node) -> Any:
    """Converts a scalar to `value_type`, ignoring YAML's implicit typing."""
    if not isinstance(node, yaml.ScalarNode):
        raise _create_validation_error(node, f"{name} takes a single value")
    text = None if node.tag == _NULL_TAG else node.value
    if re.search("[\0\ud800-\udfff]", text or ""):
        raise _create_validation_error(node, f"{name} contains an escape for NUL or a surrogate")
    if get_origin(value_type) is Literal:
        if str(text).lower() not in get_args(value_type):
            raise _create_validation_error(node, f"{name} must be {' or '.join(get_args(value_type))}")
        return str(text).lower()
    if value_type is bool:
        text = yaml.SafeLoader.bool_values.get(str(text).lower(), text)
    try:
        return msgspec.convert(text, value_type, strict=False)
    except msgspec.ValidationError as error:
        schema = msgspec.json.schema(value_type)
        description = schema.get("anyOf", [schema])[0].get("description")
        raise _create_validation_error(
            node, f"{name} must be {description}" if description else f"{name}: {error}"
        ) from None
