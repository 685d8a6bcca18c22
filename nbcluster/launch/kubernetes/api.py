"""The calls that a pool makes to the API server, with plain dicts, and with errors that say what to do."""

import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config, dynamic
from kubernetes.stream import ws_client

from nbcluster.errors import ClusterError
from nbcluster.launch.kubernetes.options import Json

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT, _LOG_TIMEOUT = 15, 3
_WATCH_FOR = 60


class Unreachable(ClusterError):
    """The API server has not answered, or cannot just now. What was asked may have been done."""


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


class _Complaints(logging.Handler):
    """The client only logs a login plugin's failure, and goes on as nobody."""

    def emit(self, record: logging.LogRecord) -> None:
        raise config.ConfigException(f"its login failed: {record.getMessage().strip()}")


class Api:
    """For one namespace. Like `kubectl`, it prefers a kubeconfig to the pod's service account."""

    def __init__(self, context: str, namespace: str) -> None:
        self.context, self.namespace = context, namespace
        self.own_namespace = ""
        """That of the pod in which this process runs, if that pod is in this cluster."""
        self._log_in()

    def _log_in(self) -> None:
        configuration = client.Configuration()
        paths = config.KUBE_CONFIG_DEFAULT_LOCATION.split(os.pathsep)
        if any(os.path.exists(os.path.expanduser(path)) for path in paths):
            default = self._load_kubeconfig(configuration)
        elif self.context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise ClusterError(
                f"there is no kubeconfig at {config.KUBE_CONFIG_DEFAULT_LOCATION}. "
                "Set KUBECONFIG, or log in so that `kubectl get pods` works."
            )
        elif _OWN_NAMESPACE.exists():
            config.load_incluster_config(configuration)
            self.own_namespace = default = _OWN_NAMESPACE.read_text().strip()
        else:
            raise ClusterError(
                "this pod has no service account's token. Ask for the Role in nbcluster's "
                "docs/kubernetes.md; on JupyterHub, `singleuser.serviceAccountName` names the account."
            )
        configuration.retries = 1
        self._configuration, self.namespace = configuration, self.namespace or default
        # The typed client would refuse any field of a template that is newer than it is.
        self._client = dynamic.DynamicClient(client.ApiClient(configuration), discoverer=lambda *_: None)

    def _load_kubeconfig(self, configuration: Any) -> str:
        """Returns the context's namespace."""
        logging.root.addHandler(complaints := _Complaints(logging.ERROR))
        try:
            config.load_kube_config(
                context=self.context or None, client_configuration=configuration, persist_config=False
            )
            merged = config.kube_config.KubeConfigMerger(config.KUBE_CONFIG_DEFAULT_LOCATION).config
        except (config.ConfigException, yaml.YAMLError, OSError, TypeError, ValueError) as error:
            raise ClusterError(
                f"the kubeconfig at {config.KUBE_CONFIG_DEFAULT_LOCATION} cannot be used: {error}. "
                "See that `kubectl get pods` works; `kubectl config get-contexts` lists the contexts."
            ) from None
        finally:
            logging.root.removeHandler(complaints)
        self.context = self.context or merged["current-context"]
        return merged["contexts"].get_with_name(self.context)["context"].safe_get("namespace") or "default"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except client.ApiException as error:
            message = f"{error.status} {error.reason}"
            with suppress(TypeError, ValueError, KeyError):
                message = json.loads(error.body)["message"]
            if error.status == 429 or not 400 <= error.status < 500:
                raise Unreachable(f"Kubernetes at {self._configuration.host} fails ({message})") from None
            raise Refused(error.status, message) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = getattr(error, "reason", error)
            raise Unreachable(
                f"Kubernetes at {self._configuration.host} cannot be reached ({cause})"
            ) from None

    def _request(
        self, method: str, path: str, body: Json | None, query: Json, timeout: float = _TIMEOUT
    ) -> Any:
        def send() -> Any:
            return self._client.request(
                method,
                self._full(path),
                body,
                query_params=list(query.items()),
                content_type="application/merge-patch+json" if method == "PATCH" else "application/json",
                serialize=False,
                _request_timeout=timeout,
            )

        try:
            return send()
        except client.ApiException as error:
            if error.status != 401:
                raise
        self._log_in()  # The user may have logged in anew.
        return send()

    def _full(self, path: str) -> str:
        return path if path.startswith("/") else f"/api/v1/namespaces/{self.namespace}/{path}"

    def call(self, method: str, path: str, body: Json | None = None, **query: object) -> Json:
        """A relative path, such as `pods/name`, is in the pool's namespace."""
        with self._errors():
            answer: Json = json.loads(self._request(method, path, body, query).data)
        return answer

    def own_pod(self) -> Json:
        return self.call("GET", f"/api/v1/namespaces/{self.own_namespace}/pods/{socket.gethostname()}")

    def log(self, pod: str, container: str) -> str:
        query = {"container": container, "tailLines": 50}
        with self._errors():
            response = self._request("GET", f"pods/{pod}/log", None, query, _LOG_TIMEOUT)
            text: str = response.data.decode(errors="replace")
        return "" if text.startswith("unable to retrieve container logs") else text

    def changes(self, selector: str, version: str) -> Iterator[tuple[str, Json]]:
        """What happens to these pods after that version, for a minute or so."""
        query = {
            "watch": 1,
            "labelSelector": selector,
            "resourceVersion": version,
            "timeoutSeconds": _WATCH_FOR,
        }
        with (
            self._errors(),
            closing(self._request("GET", "pods", None, query, _WATCH_FOR + _TIMEOUT)) as lines,
        ):
            for event in map(json.loads, lines):
                if event["type"] == "ERROR":  # That version is too old.
                    return
                yield event["type"], event["object"]

    def forward(self, pod: str, port: int) -> socket.socket:
        """A connection to a port on the pod's loopback."""
        url = self._configuration.host.rstrip("/") + self._full(f"pods/{pod}/portforward")
        headers = {it["key"]: it["value"] for it in self._configuration.auth_settings().values()}
        try:
            forwarding = ws_client.portforward_call(
                self._configuration, "GET", url, headers=headers, query_params=[("ports", str(port))]
            )
        except client.ApiException as error:
            raise ClusterError(str(error.reason).partition(" -+-+- ")[0]) from None  # Headers follow that.
        connection: socket.socket = forwarding.socket(port)
        return connection
