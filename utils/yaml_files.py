"""Reading YAML within limits, so that no file can take long or fill the memory."""

import io
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from unite.utils.errors import UserError
from unite.utils.files import read_text

MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES = 200_000, 20, 50_000

_TEXT_KEYS = ("CLASS_NAMES",)
_TEXT, _NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"


def read_yaml(path: Path, text_keys: Collection[str] = _TEXT_KEYS) -> dict[str, Any]:
    """Return the mapping in a YAML file, as `load_yaml` reads it. An empty file gives {}."""
    text = read_text(path, MAX_CHARACTERS + 1)  # a longer one is left for `load_yaml` to refuse
    try:
        content = load_yaml(text, str(path), text_keys=text_keys)
    except UserError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", error)
        remedy = "Correct the file"
        if "\t" in text or "\xa0" in text:
            remedy = "Replace its tabs and no-break spaces with plain spaces"
        raise UserError(f"{where}: not valid YAML ({problem}). {remedy}.") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold KEY: VALUE lines, not a {type(content).__name__}.")
    return content or {}


def load_yaml(
    text: str,
    source: str,
    max_characters: int = MAX_CHARACTERS,
    text_keys: Collection[str] = _TEXT_KEYS,
) -> Any:
    """Parse YAML text, and refuse it if it is too long, too deep or has too many values.

    The values of `text_keys`, and their entries, stay as they were typed: `007` is not 7.
    """
    if len(text) > max_characters:
        raise UserError(
            f"{source} has over {max_characters:,} characters. Give a file of settings."
        )
    too_deep = UserError(f"{source} nests over {MAX_DEPTH} levels deep. Flatten it.")
    yaml = YAML(typ="safe", pure=True)
    try:
        level = [root := yaml.compose(text)]
    except RecursionError:
        raise too_deep from None
    count = 0
    for _ in range(MAX_DEPTH + 1):  # an alias counts as what it stands for
        nodes, level = level, []
        for node in nodes:
            if isinstance(node, MappingNode):
                level += (part for pair in node.value for part in pair)
                for key, value in node.value:
                    if isinstance(key, ScalarNode) and key.value.rpartition(".")[2] in text_keys:
                        _keep_as_typed(value)
            elif isinstance(node, SequenceNode):
                level += node.value
            if count + len(level) > MAX_VALUES:
                raise UserError(f"{source} holds over {MAX_VALUES:,} values. Use fewer aliases.")
        count += len(level)
    if level:
        raise too_deep
    return None if root is None else yaml.constructor.construct_document(root)


def _keep_as_typed(node: Node) -> None:
    """Tag a value, or the entries of a list or mapping, as text. A missing value stays None."""
    if isinstance(node, MappingNode):
        entries = [value for _, value in node.value]
    elif isinstance(node, SequenceNode):
        entries = node.value
    else:
        entries = [] if node.tag == _NULL else [node]
    for entry in entries:
        if isinstance(entry, ScalarNode):
            entry.tag = _TEXT


def to_yaml(content: Any) -> str:
    """Return `content` as YAML text, without sorting its keys."""
    yaml = YAML(typ="safe", pure=True)
    text = io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(json.loads(json.dumps(content)), text)  # a copy, so that YAML writes no aliases
    return text.getvalue()
