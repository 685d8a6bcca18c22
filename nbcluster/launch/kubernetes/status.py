"""How a pod stands, in words for the user."""

from nbcluster.launch.engine import Report
from nbcluster.launch.kubernetes.options import Json

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "RegistryUnavailable", "SignatureValidationFailed")
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError", "CreateContainerError")


def _because(found: Json) -> str:
    words = [" ".join(found[key].split()).rstrip(".") for key in ("reason", "message") if found.get(key)]
    return f" ({': '.join(words)})" if words else ""


def _condition(pod: Json, kind: str, status: str) -> Json | None:
    conditions = pod["status"].get("conditions", ())
    return next((it for it in conditions if (it["type"], it["status"]) == (kind, status)), None)


def container_at_fault(pod: Json) -> str:
    """An init container that keeps the node's from starting, or else the node's own."""
    sidecars = [it["name"] for it in pod["spec"].get("initContainers", ()) if it.get("restartPolicy")]
    for each in pod["status"].get("initContainerStatuses", ()):
        has_failed = each["state"].get("terminated", {}).get("exitCode") and each["name"] not in sidecars
        if has_failed or (
            "message" in each["state"].get("waiting", {}) and pod["status"].get("phase") == "Pending"
        ):
            return str(each["name"])
    return str(pod["spec"]["containers"][0]["name"])


def _state(pod: Json) -> Json:
    """Of that container."""
    name, status = container_at_fault(pod), pod["status"]
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return next((it["state"] for it in statuses if it["name"] == name), {})


def is_running(pod: Json) -> bool:
    return "running" in _state(pod)


def is_starting(pod: Json) -> bool:
    """It has a machine, and only its events tell what that is doing."""
    return bool(pod["spec"].get("nodeName")) and "message" not in _state(pod).get("waiting", {"message": ""})


def has_finished(pod: Json) -> bool:
    """A container that a webhook has added can keep the pod running when its node has ended."""
    return pod["status"].get("phase") in ("Succeeded", "Failed") or "terminated" in _state(pod)


def finished_at(pod: Json) -> str:
    return str(_state(pod).get("terminated", {}).get("finishedAt") or pod["metadata"]["creationTimestamp"])


def report(pod: Json, is_gone: bool) -> Report:
    """With `is_gone`, `pod` is the last that was seen of it."""
    who, state, status = f"pod {pod['metadata']['name']}", _state(pod), pod["status"]
    ended = is_gone or has_finished(pod)
    was = "was" if ended else "is being"
    disruption = status if status.get("reason") == "Evicted" else _condition(pod, "DisruptionTarget", "True")
    if disruption:
        return Report(f"{who} {was} evicted{_because(disruption)}", ended, is_revoked=True)
    if state.get("terminated", {}).get("reason") == "OOMKilled":
        limit = pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get("memory")
        over = f"over its limit of {limit}" if limit else "as its machine ran short"
        return Report(f"{who} was killed for memory, {over} (OOMKilled). Give the pool more memory", True)
    if is_gone or pod["metadata"].get("deletionTimestamp"):
        return Report(f"{who} {was} deleted", ended, is_revoked=True)
    if ended and status.get("reason"):
        return Report(f"{who} failed{_because(status)}", True)
    if (container := container_at_fault(pod)) != pod["spec"]["containers"][0]["name"]:
        who = f"container {container} of {who}"
    if end := state.get("terminated"):
        return Report(f"{who} ended with code {end['exitCode']}{_because(end) * ('message' in end)}", True)
    if ended:
        return Report(f"{who} failed", True)
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _NO_IMAGE:
        return Report(f"{who} cannot pull its image{_because(waiting)}")
    if waiting.get("reason") in _HOPELESS:
        return Report(f"{who} cannot start{_because(waiting)}", True)
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return Report(f"{who} waits for a machine{_because(unscheduled)}")
    if machine := pod["spec"].get("nodeName"):
        return Report(f"{who} is {'running' if 'running' in state else 'starting'} on {machine}")
    return Report(f"{who} waits for a machine")
