"""Nested dictionaries of JSON values and NumPy arrays, kept in a safetensors file. Reading one never runs code."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialise

from polyak.atomic import atomic_write
from polyak.errors import InputError
from polyak.model.migrations import from_version_1

FORMAT, VERSION = "polyak", 2

Tensors = dict[str, np.ndarray]


def write_state(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    """Write atomically. Keys must be text; tuples come back as lists, and NumPy scalars as Python's."""
    tensors: Tensors = {}
    tree = _pack(state, "", tensors)
    tensors["state"] = np.frombuffer(json.dumps(tree, separators=(",", ":"), allow_nan=False).encode(), np.uint8)
    content = serialise(tensors, {"format": FORMAT, "version": str(VERSION), "sha256": _digest(tensors)})
    with atomic_write(path) as file:
        file.write(content)


def read_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what `write_state` was given, with arrays that are writable and the caller's own."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as raw:
            start = raw.read(512)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        with safe_open(path, "np") as file:
            header = file.metadata() or {}
            _check_format(path, header)
            tensors = {name: np.array(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        if _digest(tensors) != header.get("sha256"):
            raise ValueError("its contents do not match their checksum")
        content = dict(json.loads(tensors["state"].tobytes(), object_hook=lambda node: _unpack(node, tensors)))
        if int(header["version"]) == 1:
            from_version_1(content)
        return content
    except InputError:
        raise
    except SafetensorError:
        if b"__metadata__" not in start:
            raise InputError(f"{path} is {'not a polyak file' if start else 'empty'}") from None
        raise InputError(f"{path} is truncated or damaged: its header does not describe its contents") from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
        raise damaged(path, error) from None


def damaged(path: str | os.PathLike[str], error: Exception) -> InputError:
    return InputError(f"{path} is damaged: {f'it lacks {error}' if isinstance(error, KeyError) else error}")


def _check_format(path: Path, header: dict[str, str]) -> None:
    if header.get("format") != FORMAT:
        raise InputError(f"{path} is not a polyak file, though it is in the safetensors format")
    if (version := int(header["version"])) > VERSION:
        raise InputError(f"{path} has format version {version}, but this polyak reads up to {VERSION}: upgrade polyak")
    if version < 1:
        raise ValueError(f"there is no format version {version}")


def _digest(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape], separators=(",", ":")).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _pack(value: Any, place: str, tensors: Tensors) -> Any:
    """What JSON cannot hold becomes an object whose only key starts with one $. The data's own keys get two."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {
            "$" * key.startswith("$") + key: _pack(
                item, f"{place}/{key.replace('~', '~0').replace('/', '~1')}", tensors
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {str}:  # there may be millions of levels
            return value
        return [_pack(item, f"{place}/{k}", tensors) for k, item in enumerate(value)]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[place] = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        return {"$array": place}
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return {"$text": value.tolist()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    raise InputError(f"{place.lstrip('/')} cannot be saved, as it is not plain data: {value!r:.60}")


def _unpack(node: dict[str, Any], tensors: Tensors) -> Any:
    match node:
        case {"$array": name}:
            return tensors[name]
        case {"$text": texts}:
            return np.array(texts, str)
        case {"$float": word}:
            return float(word)
    return {key.removeprefix("$"): item for key, item in node.items()}
