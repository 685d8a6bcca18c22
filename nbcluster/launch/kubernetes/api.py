"""The calls that a pool makes to the API server, with plain dicts, and with errors that say what to do."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config, stream

from nbcluster.errors import ClusterError
from nbcluster.launch.kubernetes.options import Json

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT = 15
_WATCH_FOR = 60


class Refused(ClusterError):
    """The API server has answered, with an error."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message.rstrip(".")
        advice = ""
        if status == 401:
            advice = ". Log in again, so that `kubectl get pods` works"
        if self.lacks_permission:
            advice = ". Ask for the Role in nbcluster's docs/kubernetes.md"
        super().__init__(f"Kubernetes refused: {self.message}{advice}")

    @property
    def is_over_quota(self) -> bool:
        return self.status == 403 and ("exceeded quota" in self.message or "for quota" in self.message)

    @property
    def lacks_permission(self) -> bool:
        return self.status == 403 and " cannot " in self.message


class Api:
    """For one namespace. Like `kubectl`, it prefers a kubeconfig to the pod's service account."""

    def __init__(self, context: str, namespace: str) -> None:
        self._configuration = client.Configuration()
        self.own_namespace = ""
        """That of the pod in which this process runs, if that pod is in this cluster."""
        in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        paths = config.KUBE_CONFIG_DEFAULT_LOCATION.split(os.pathsep)
        has_kubeconfig = any(os.path.exists(os.path.expanduser(path)) for path in paths)
        self.context, default = "", "default"
        if has_kubeconfig:
            self.context, default = self._load_kubeconfig(context)
        elif context or not in_a_pod:
            raise ClusterError(
                f"there is no kubeconfig at {config.KUBE_CONFIG_DEFAULT_LOCATION}. "
                "Set KUBECONFIG, or log in so that `kubectl get pods` works."
            )
        elif _OWN_NAMESPACE.exists():
            config.load_incluster_config(self._configuration)
            self.own_namespace = default = _OWN_NAMESPACE.read_text().strip()
        else:
            raise ClusterError(
                "this pod has no service account's token. Ask for the Role in nbcluster's "
                "docs/kubernetes.md; on JupyterHub, `singleuser.serviceAccountName` names the account."
            )
        self._configuration.retries = 1
        self.namespace = namespace or default
        self._core = client.CoreV1Api(client.ApiClient(self._configuration))

    def _load_kubeconfig(self, name: str) -> tuple[str, str]:
        """Returns the context's name and its namespace."""
        try:
            config.load_kube_config(
                context=name or None, client_configuration=self._configuration, persist_config=False
            )
            merged = config.kube_config.KubeConfigMerger(config.KUBE_CONFIG_DEFAULT_LOCATION).config
        except (config.ConfigException, yaml.YAMLError, OSError, TypeError, ValueError) as error:
            raise ClusterError(
                f"the kubeconfig at {config.KUBE_CONFIG_DEFAULT_LOCATION} cannot be used: {error}. "
                "`kubectl config get-contexts` lists what context= can be."
            ) from None
        name = name or merged["current-context"]
        return name, merged["contexts"].get_with_name(name)["context"].safe_get("namespace") or "default"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except client.ApiException as error:
            message = f"{error.status} {error.reason}"
            with suppress(TypeError, ValueError, KeyError):
                message = json.loads(error.body)["message"]
            raise Refused(error.status, message) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = getattr(error, "reason", error)
            raise ClusterError(
                f"Kubernetes at {self._configuration.host} does not answer ({cause})"
            ) from None

    def _request(self, method: str, timeout: float = _TIMEOUT, **arguments: Any) -> Any:
        call = getattr(self._core, method)
        arguments.setdefault("namespace", self.namespace)
        response = call(**arguments, _preload_content=False, _request_timeout=timeout)
        if response.status >= 400:
            error = client.ApiException(response.status, response.reason)
            error.body = response.data
            raise error
        return response

    def call(self, method: str, **arguments: Any) -> Json:
        """`method` is one of `CoreV1Api`'s."""
        with self._errors():
            answer: Json = json.loads(self._request(method, **arguments).data)
        return answer

    def log(self, pod: Json) -> str:
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]["name"]
        with self._errors():
            response = self._request("read_namespaced_pod_log", name=name, container=container, tail_lines=50)
            return str(response.data.decode(errors="replace"))

    def changes(self, selector: str, version: str) -> Iterator[tuple[str, Json]]:
        """What happens to these pods after that version, for a minute or so."""
        arguments = {"label_selector": selector, "resource_version": version, "timeout_seconds": _WATCH_FOR}
        with self._errors():
            response = self._request("list_namespaced_pod", _WATCH_FOR + _TIMEOUT, watch=True, **arguments)
            with closing(response):
                for event in map(json.loads, response):
                    if event["type"] == "ERROR":  # That version is too old.
                        return
                    yield event["type"], event["object"]

    def may_forward_ports(self) -> bool:
        wanted = {
            "namespace": self.namespace,
            "verb": "get",
            "resource": "pods",
            "subresource": "portforward",
        }
        reviews = client.AuthorizationV1Api(self._core.api_client)
        with self._errors():
            review = reviews.create_self_subject_access_review(
                {"spec": {"resourceAttributes": wanted}}, _request_timeout=_TIMEOUT
            )
        return bool(review.status.allowed)

    def forward(self, pod: str, port: int) -> socket.socket:
        """A connection to a port on the pod's loopback."""
        core = client.CoreV1Api(client.ApiClient(self._configuration))  # `portforward` alters its client.
        try:
            forwarding = stream.portforward(
                core.connect_get_namespaced_pod_portforward, pod, self.namespace, ports=str(port)
            )
        except client.ApiException as error:
            status, _, body = str(error.reason).partition(" -+-+- ")
            raise ClusterError(f"{status} {body.rpartition(' -+-+- ')[2]}".strip()) from None
        connection: socket.socket = forwarding.socket(port)
        return connection
