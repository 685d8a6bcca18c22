"""The pod of one node. Options go before the user's template, and that before the notebook's own pod."""

import copy
import math
import os
import sys

from msgspec.structs import replace

from nbcluster.launch.kubernetes import in_pod
from nbcluster.launch.kubernetes.options import Json
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.settings import NodeSettings

GPU = "nvidia.com/gpu"
VOLUME = "nbcluster-secret"
SCRIPT = "start.gz"
_OF_AN_EARLIER_POD = ("namespace", "uid", "resourceVersion", "managedFields")
DEFAULT_IMAGE = "python:{}.{}".format(*sys.version_info)
# A user whom the image does not know has / for a home.
_COMMAND = f"""set -e
[ -w "$HOME" ] || {{ export HOME=/tmp/home; mkdir -p "$HOME"; }}
script=`gzip -dc {in_pod.SECRET}/{SCRIPT}`
set +e
eval "$script"
"""


def node_container(pod: Json) -> Json:
    """The node runs in the first."""
    containers = pod.setdefault("spec", {}).setdefault("containers", [])
    if not containers:
        containers.append({})
    container: Json = containers[0]
    return container


def with_options(template: Json, image: str, node_selector: Json, tolerations: list[Json]) -> Json:
    pod = copy.deepcopy(template)
    container, spec = node_container(pod), pod["spec"]
    container.setdefault("name", "node")
    if image:
        container["image"] = image
    spec["nodeSelector"] = spec.get("nodeSelector", {}) | node_selector
    spec["tolerations"] = spec.get("tolerations", []) + tolerations
    return pod


def size_node(pod: Json, node: NodeSettings) -> NodeSettings:
    """Make the container's resources and the node's agree, so that it offers just what it was given."""
    resources = node_container(pod).setdefault("resources", {})
    in_template = resources.get("requests", {}) | resources.get("limits", {})
    cpus = node.cpus or (0 if "cpu" in in_template else UNIT)
    memory = node.memory and f"{math.ceil(node.memory / 2**20)}Mi"
    asked = {"cpu": cpus and f"{math.ceil(1000 * cpus / UNIT)}m", "memory": memory, GPU: node.gpus}
    for part in ("requests", "limits"):
        resources[part] = resources.get(part, {}) | {name: str(it) for name, it in asked.items() if it}
    gpus = node.gpus or _amount(in_template, GPU)
    if gpus:
        pod["spec"]["tolerations"].append({"key": GPU, "operator": "Exists", "effect": "NoSchedule"})
    return replace(
        node,
        cpus=cpus or _amount(in_template, "cpu", UNIT),
        memory=node.memory or _amount(in_template, "memory"),
        gpus=gpus,
        # CUDA's images show a pod that asked for no GPU all those of its machine.
        gpu_ids=None if gpus or has_other_devices(pod) else (),
    )


def has_other_devices(pod: Json) -> bool:
    """Such as a slice of a GPU, which only the node can recognize."""
    resources = node_container(pod)["resources"]
    return "claims" in resources or any("/" in name and name != GPU for name in resources["limits"])


def _amount(quantities: Json, name: str, unit: int = 1) -> int:
    if name not in quantities:
        return 0
    from kubernetes.utils import parse_quantity

    try:
        return int(parse_quantity(quantities[name]) * unit)
    except ValueError:
        raise ValueError(f"The pod template's {name}, {quantities[name]!r}, is not a quantity.") from None


def inherit(pod: Json, notebook: Json, is_neighbour: bool) -> None:
    """Take from the notebook's pod what is needed to run its image as the same user.

    If both are in one namespace, it owns the new pod, which Kubernetes then deletes along with it.
    """
    container, spec, theirs = node_container(pod), pod["spec"], notebook["spec"]
    image = os.environ.get(
        "JUPYTER_IMAGE_SPEC"
    )  # JupyterHub sets it, which tells a sidecar from the notebook.
    own = next((it for it in theirs["containers"] if it["image"] == image), theirs["containers"][0])
    for field in ("image", "securityContext"):
        if field in own:
            container.setdefault(field, own[field])
    for field in ("securityContext", *("serviceAccountName", "imagePullSecrets") * is_neighbour):
        if field in theirs:
            spec.setdefault(field, theirs[field])
    if is_neighbour:
        pod.setdefault("metadata", {}).setdefault("ownerReferences", []).append(as_owner(notebook))


def as_owner(pod: Json) -> Json:
    return {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}


def node_pod(template: Json, name: str, labels: dict[str, str], annotations: dict[str, str]) -> Json:
    """All that is particular to the node, its keys included, is in the Secret of the same name."""
    pod = copy.deepcopy(template)
    container, spec, metadata = node_container(pod), pod["spec"], pod.get("metadata", {})
    container.setdefault("image", DEFAULT_IMAGE)
    container["command"] = ["bash", "-c", _COMMAND]
    container.pop("args", None)
    address = {"name": in_pod.OWN_ADDRESS, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    container.setdefault("env", []).append(address)
    mounts, volumes = container.setdefault("volumeMounts", []), spec.setdefault("volumes", [])
    mounts.append({"name": VOLUME, "mountPath": in_pod.SECRET, "readOnly": True})
    volumes.append({"name": VOLUME, "secret": {"secretName": name}})
    # A container's own /dev/shm has 64 MB, which is too little for a DataLoader or for NCCL.
    scratch: dict[str, Json] = {"/dev/shm": {"medium": "Memory"}}
    if container.get("securityContext", {}).get("readOnlyRootFilesystem"):
        scratch["/tmp"] = {}
    for path in sorted(scratch.keys() - {mount.get("mountPath") for mount in mounts}):
        volume = "nbcluster" + path.replace("/", "-")
        mounts.append({"name": volume, "mountPath": path})
        volumes.append({"name": volume, "emptyDir": scratch[path]})
    # As sidecars, the other containers end when the node does, and do not keep the pod's resources.
    sidecars = [each | {"restartPolicy": "Always"} for each in spec["containers"][1:]]
    spec |= {"containers": [container], "initContainers": spec.get("initContainers", []) + sidecars}
    spec["restartPolicy"] = "Never"
    metadata = {key: value for key, value in metadata.items() if key not in _OF_AN_EARLIER_POD} | {
        "name": name,
        "labels": metadata.get("labels", {}) | labels,
        "annotations": metadata.get("annotations", {}) | annotations,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
