"""The options of a Kubernetes pool, as people type them, in the form that a manifest has."""

import importlib.util
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbcluster.errors import ClusterError
from nbcluster.launch.engine import SCRIPT_OPTIONS
from nbcluster.protocol import amounts
from nbcluster.protocol.request import Parser, parse_strings
from nbcluster.protocol.settings import parse_path

Json = dict[str, Any]
_TAINT = re.compile(r"(?P<key>[\w./-]+)(?:=(?P<value>[\w.-]*))?(?::(?P<effect>\w+))?")


def need_client() -> None:
    if not importlib.util.find_spec("kubernetes"):
        raise ClusterError(
            "A kubernetes pool needs its client. Install it with: pip install 'nbcluster[kubernetes]'"
        )


def _plain(option: str, value: object) -> Any:
    """A copy that JSON can hold."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{option} must hold only what JSON can: {error}.") from None


def _namespace(option: str, value: object) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name := amounts.parse_text(option, value)):
        raise ValueError(f"{option} must be lower-case letters, digits and dashes, not {value!r}.")
    return name


def _node_selector(option: str, value: object) -> dict[str, str]:
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list | tuple):
        texts = [pair for text in texts for pair in re.split(r"[,\s]+", str(text)) if pair]
    if isinstance(texts, Mapping):  # Kubernetes writes `true`, where Python would write `True`.
        texts = {key: json.dumps(it) if isinstance(it, bool) else it for key, it in texts.items()}
    return dict(parse_strings(option, texts))


def _tolerations(option: str, value: object) -> list[Json]:
    """Each is a dict, or a taint as `kubectl` writes it."""
    found = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping):
            found.append(_plain(option, dict(item)))
            continue
        for text in re.findall(r"[^,\s]+", str(item)):
            if not isinstance(item, str) or not (taint := _TAINT.fullmatch(text)):
                raise ValueError(
                    f"{option} must be dicts, or taints such as 'gpu=a100:NoSchedule': {item!r}."
                )
            fields = {key: part for key, part in taint.groupdict().items() if part is not None}
            found.append({**fields, "operator": "Equal" if "value" in fields else "Exists"})
    return found


def _read_yaml(option: str, path: str) -> Any:
    need_client()
    import yaml

    try:
        documents = [it for it in yaml.safe_load_all(Path(os.path.expanduser(path)).read_bytes()) if it]
    except OSError as error:
        raise ValueError(f"{option} cannot be read from {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{option} in {path} is neither YAML nor JSON: {error}") from None
    if len(documents) != 1:
        raise ValueError(f"{option} needs one pod, but {path} has {len(documents)} documents.")
    return documents[0]


def _pod_template(option: str, value: object) -> Json:
    """A Pod or a PodTemplate, or the path of a file that has one."""
    pod = _plain(
        option, value if isinstance(value, Mapping) else _read_yaml(option, parse_path(option, value))
    )
    if isinstance(pod, dict) and pod.get("kind") == "PodTemplate":
        pod = pod.get("template")
    if not isinstance(pod, dict) or pod.get("kind", "Pod") != "Pod":
        raise ValueError(f"{option} must be a Pod or a PodTemplate.")
    if strays := pod.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise ValueError(f"{option} has {amounts.listed(sorted(strays))} at its top. Put that under `spec`.")
    return _checked(option, {part: pod.get(part) for part in ("metadata", "spec")})


_LISTS = ("containers", "env", "initContainers", "ownerReferences", "tolerations", "volumeMounts", "volumes")
_DICTS = (
    "annotations",
    "labels",
    "limits",
    "metadata",
    "nodeSelector",
    "requests",
    "resources",
    "securityContext",
    "spec",
)


def _checked(where: str, fields: Json) -> Json:
    """Check the shape of what nbcluster adds to, and drop what is null. The API server checks the rest."""
    checked = {}
    for key, value in fields.items():
        if value is None:
            continue
        if key in _DICTS:
            if not isinstance(value, dict):
                raise TypeError(f"{where} needs a dict for `{key}`, not {value!r}.")
            value = _checked(where, value) if key in ("metadata", "resources", "spec") else value
        if key in _LISTS:
            if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
                raise TypeError(f"{where} needs a list of dicts for `{key}`, not {value!r}.")
            value = [_checked(where, item) for item in value]
        checked[key] = value
    return checked


OPTIONS: dict[str, Parser] = {
    "image": amounts.parse_text,
    "namespace": _namespace,
    "context": amounts.parse_text,
    "node_selector": _node_selector,
    "tolerations": _tolerations,
    "pod_template": _pod_template,
    **SCRIPT_OPTIONS,
}
