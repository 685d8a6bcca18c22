"""The latest state of a pool's pods, which a thread keeps from the API server's stream of changes."""

import threading
import time

from nbcluster.errors import ClusterError
from nbcluster.launch.kubernetes.api import Api
from nbcluster.launch.kubernetes.options import Json


class Watcher:
    """Polling would miss why a pod has gone: an evicted one can be removed within a second."""

    def __init__(self, api: Api, selector: str) -> None:
        self.problem = ""
        """Why the states may be stale; empty while they are not."""
        self._api, self._selector = api, selector
        self._lock = threading.Lock()
        self._pods: dict[str, Json] = {}
        self._gone: set[str] = set()
        threading.Thread(target=self._run, name="nbcluster-pods", daemon=True).start()

    def follow(self, pod: Json) -> None:
        """Call it with a pod that has just been made or changed, unless the stream has brought it first."""
        with self._lock:
            self._pods.setdefault(pod["metadata"]["uid"], pod)

    def latest(self, uid: str) -> tuple[Json, bool]:
        """The pod, and whether it has gone."""
        with self._lock:
            return self._pods[uid], uid in self._gone

    def _note(self, pod: Json, is_gone: bool) -> None:
        with self._lock:
            self._pods[pod["metadata"]["uid"]] = pod
            if is_gone:
                self._gone.add(pod["metadata"]["uid"])

    def keep_only(self, uids: set[str]) -> None:
        """Forget the pods that have gone, but for these."""
        with self._lock:
            for uid in self._gone - uids:
                del self._pods[uid]
            self._gone &= uids

    def _run(self) -> None:
        while True:
            try:
                self._list_and_watch()
            except ClusterError as error:
                self.problem = str(error)
            time.sleep(1)

    def _list_and_watch(self) -> None:
        with self._lock:
            known = dict(self._pods)
        listing = self._api.call("GET", "pods", labelSelector=self._selector)
        self.problem = ""
        listed = {pod["metadata"]["uid"]: pod for pod in listing["items"]}
        for uid, pod in (known | listed).items():
            self._note(pod, is_gone=uid not in listed)
        for change, pod in self._api.changes(self._selector, listing["metadata"]["resourceVersion"]):
            self._note(pod, is_gone=change == "DELETED")
