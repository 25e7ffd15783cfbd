"""Load a spec from a file, a mapping or a model, and find the local files that it references."""

import copy
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kenian_client.errors import KenianError
from kenian_schemas import limits
from kenian_schemas.catalog import Catalog
from kenian_schemas.specs import BenchmarkSpec
from kenian_schemas.strict_json import parse_json
from kenian_schemas.trace_specs import TraceSpec

type SpecSource = Mapping[str, Any] | BenchmarkSpec | TraceSpec | str | Path


def load_spec(source: SpecSource, base_directory: Path) -> tuple[dict[str, Any], Path]:
    """Return a mutable copy of the spec, and the base directory of its relative paths."""
    if isinstance(source, str | Path):
        return read_spec(Path(source)), Path(source).parent
    if isinstance(source, Mapping):
        return copy.deepcopy(dict(source)), base_directory
    return source.model_dump(mode="json"), base_directory


def find_upload_fields(
    spec: dict[str, Any], get_catalog: Callable[[], Catalog]
) -> list[tuple[dict[str, Any], str]]:
    """Return `(section, field)` for each field of `spec` that holds a path or an upload id.

    Malformed sections are skipped, so that the service reports them.
    """
    suite = spec.get("workloads")
    sections = [spec.get("workload"), *(suite if isinstance(suite, list) else ())]
    workloads = [section for section in sections if isinstance(section, dict) and len(section) > 1]
    entries = get_catalog().workloads if workloads else {}
    fields = [(spec, "weights")] + [
        (workload, name)
        for workload in workloads
        if (entry := entries.get(str(workload.get("name"))))
        for name, setting in entry.settings.items()
        if setting.type == "artifact"
    ]
    return [
        (section, name) for section, name in fields if isinstance(section.get(name), str | Path)
    ]


def read_spec(path: Path) -> dict[str, Any]:
    """Return the spec in a file, or on standard input for `-`. A saved result gives its spec."""
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise KenianError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise KenianError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    suffix = path.suffix.lower()
    is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip()[:1] == "{")
    try:
        document = parse_json(text) if is_json else _parse_yaml(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise KenianError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {error}") from None
    if not isinstance(document, dict):
        raise KenianError(f"{path} must hold one mapping, with at least 'kind' and 'workload'")
    if "provenance" in document and isinstance(recorded := document.get("spec"), dict):
        return recorded
    return document


def _parse_yaml(text: str) -> Any:
    """Parse YAML 1.2, in which 1e-3 is a number and `no` is a string, into JSON's types."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    if len(text) > limits.SPEC_BYTES:
        raise ValueError(f"a spec may have {limits.SPEC_BYTES} bytes")
    try:
        document = YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        raise ValueError(str(error).split("\n\nTo suppress")[0]) from None
    chunks, size = [], 0
    # Aliases can repeat without bound, so the size is checked as the JSON grows. Dates become text.
    for chunk in json.JSONEncoder(allow_nan=False, default=str).iterencode(document):
        chunks.append(chunk)
        if (size := size + len(chunk)) > limits.SPEC_BYTES:
            raise ValueError(f"its aliases expand to more than {limits.SPEC_BYTES} bytes")
    return parse_json("".join(chunks))
