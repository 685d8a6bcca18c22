"""One node's pod, with its Secret and its tunnel."""

import base64
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from nbcluster.errors import ClusterError
from nbcluster.launch import environment
from nbcluster.launch.engine import LOG_TAIL, Report
from nbcluster.launch.kubernetes import in_pod, litter, manifests, status
from nbcluster.launch.kubernetes.api import Api, Refused, Unreachable
from nbcluster.launch.kubernetes.options import Json
from nbcluster.launch.kubernetes.tunnel import Tunnel
from nbcluster.launch.kubernetes.watcher import Watcher

_GRACE = 2
"""Seconds for a pod that is given back. Its values and files have left it by then."""
_NO_TUNNEL = (
    "cannot reach this machine, and a tunnel to it is forbidden. "
    "Ask for pods/portforward, as in the Role in nbcluster's docs/kubernetes.md"
)


def _encoded(files: dict[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(data).decode() for name, data in files.items()}


def delete_pod(api: Api, name: str, grace: int = _GRACE) -> bool:
    """Whether it has gone, or is going."""
    try:
        api.call("DELETE", f"pods/{name}", gracePeriodSeconds=grace)
    except ClusterError as error:
        return isinstance(error, Refused) and error.status == 404
    return True


class PodJob:
    def __init__(self, api: Api, watcher: Watcher, name: str, head: tuple[str, int]) -> None:
        self.name = name
        self.uid = ""
        """Empty until the pod has been made."""
        self.may_exist = False
        self._api, self._watcher, self._head = api, watcher, head
        self._unmade: tuple[Json, dict[str, bytes]] | None = None
        self._obstacle = self._detail = ""
        self._is_starting = False
        self._tunnel: Tunnel | None = None
        self._is_detached = False
        self._changed_at = self._looked_at = time.monotonic()

    def create(self, manifest: Json, files: dict[str, bytes]) -> None:
        """The pod is made first, and waits for its Secret. It owns that, so the Secret cannot outlive it."""
        self._unmade, pod = (manifest, files), None
        try:
            if self.may_exist and not delete_pod(self._api, self.name, grace=0):
                return
            self.may_exist = True
            pod = self._api.call("POST", "pods", manifest)
            metadata = {
                "name": self.name,
                "labels": litter.MANAGED,
                "ownerReferences": [manifests.as_owner(pod)],
            }
            self._api.call("POST", "secrets", {"metadata": metadata, "data": _encoded(files)})
        except Unreachable as error:
            self._obstacle = f"cannot be made yet, as {error}"
        except Refused as error:
            self.may_exist = pod is not None and not delete_pod(self._api, self.name, grace=0)
            if not error.is_over_quota:
                raise
            self._obstacle = (
                f"is over quota, and waits for room ({error.message.rpartition('forbidden: ')[2]})"
            )
        else:
            self._unmade = None
            self._follow(pod)

    def _follow(self, pod: Json) -> None:
        self.uid, self.may_exist = pod["metadata"]["uid"], True
        self._watcher.follow(pod)

    def invite(self, invitation: bytes, labels: dict[str, str]) -> None:
        """Take over a detached pod. Any change to it makes the kubelet read its Secret anew."""
        text = invitation + secrets.token_hex(8).encode()
        data = _encoded({in_pod.INVITATION: text})
        self._api.call("PATCH", f"secrets/{self.name}", {"data": data})
        self._follow(self._patch({"labels": labels}))
        self._is_detached = True

    def detach(self) -> None:
        """From now on it outlives this process, and the notebook's pod."""
        if not self._is_detached:
            self._patch({"annotations": {litter.KEEPER: None}, "ownerReferences": None})
            self._is_detached = True

    def _patch(self, metadata: Json) -> Json:
        return self._api.call("PATCH", f"pods/{self.name}", {"metadata": metadata})

    def _is_time_to_look(self) -> bool:
        """The API server serves a whole site, so a pod that has waited long is looked at less often."""
        now = time.monotonic()
        if now - self._looked_at < min(10, max(0.25, (now - self._changed_at) / 20)):
            return False
        self._looked_at = now
        return True

    def report(self, lacks_its_node: bool) -> Report:
        if self._unmade and self._is_time_to_look():
            try:
                self.create(*self._unmade)
            except ClusterError as error:
                return Report(str(error), ended=True)
        if self._unmade:
            return Report(f"pod {self.name} {self._obstacle}")
        pod, is_gone = self._watcher.latest(self.uid)
        report = status.report(pod, is_gone)
        if report.ended or report.is_revoked or not lacks_its_node:
            return report
        if self._watcher.problem:
            return Report(self._watcher.problem)
        if status.is_starting(pod) != self._is_starting:
            self._is_starting, self._detail, self._changed_at = not self._is_starting, "", time.monotonic()
        if self._is_time_to_look():
            self._detail = self._progress() if status.is_running(pod) else self._last_event(pod)
        if self._tunnel and self._tunnel.problem:
            if "403 Forbidden" in self._tunnel.problem:
                return Report(f"pod {self.name} {_NO_TUNNEL}", ended=True)
            return replace(report, text=f"{report.text}, but a tunnel to it fails ({self._tunnel.problem})")
        return replace(report, text=report.text + self._detail)

    def _progress(self) -> str:
        try:
            log = self._read_log()
        except ClusterError as error:
            return f", but its output cannot be read: {error}"
        if not self._tunnel and (port := in_pod.tunnel_port(log)):
            self._tunnel = Tunnel(partial(self._api.forward, self.name, port), self._head)
        progress = in_pod.without_port(environment.progress(log))
        return f", where {progress}" if progress else ""

    def _last_event(self, pod: Json) -> str:
        """It tells of an image that is being pulled, or a volume that cannot be mounted."""
        if not status.is_starting(pod):
            return ""
        try:
            events = self._api.call("GET", "events", fieldSelector=f"involvedObject.uid={self.uid}")
        except ClusterError:
            return f" (`kubectl describe pod {self.name}` tells more)"  # The Role need not allow events.
        told = [
            it for it in events["items"] if it.get("lastTimestamp") and manifests.VOLUME not in it["message"]
        ]
        return f" ({max(reversed(told), key=lambda it: it['lastTimestamp'])['message']})" if told else ""

    def _read_log(self) -> str:
        return self._api.log(self.name, status.container_at_fault(self._watcher.latest(self.uid)[0])).strip()

    def log(self) -> str:
        with suppress(ClusterError):
            return environment.without_progress(self._read_log())[-LOG_TAIL:] if self.uid else ""
        return ""

    def leave(self) -> None:
        if self._tunnel:
            self._tunnel.close()
