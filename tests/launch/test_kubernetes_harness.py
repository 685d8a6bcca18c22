"""The test cluster does what the tests of the Kubernetes engine rely on."""

import json
import sys

import pytest

from tests.support.kubernetes import BARE_IMAGE, IMAGE, MISSING_IMAGE, Kubernetes
from tests.support.lab import new_lab
from tests.support.needs import need
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def k8s():
    need(modules=["kubernetes"])
    with new_lab() as lab:
        yield Kubernetes(lab)


def start(k8s, name, script, namespace="default", image=IMAGE, spec=None, **container):
    container |= {"name": "main", "image": image, "command": ["bash", "-ec"], "args": [script]}
    spec = {"restartPolicy": "Never", "containers": [container]} | (spec or {})
    k8s.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}, namespace)


def status_with(k8s, name, words, namespace="default"):
    def status():
        found = k8s.get("pod", name, "-n", namespace)["status"]
        return words in json.dumps(found) and found

    return until(status, 60)


def printed(k8s, name, words, namespace="default"):
    status_with(k8s, name, "startedAt", namespace)
    until(lambda: words in k8s.kubectl("logs", name, "-n", namespace, "--tail=1"))


def test_a_pod_is_reached_by_pods_and_by_forwarding_only(k8s, run_script):
    namespace = k8s.namespace(
        [{"apiGroups": [""], "resources": ["pods", "pods/portforward"], "verbs": ["get", "list", "create"]}]
    )
    serve = "python -um http.server -b"
    own = [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]
    start(k8s, "server", f"{serve} 127.0.0.1 81 & {serve} $IP 80", namespace, env=own)
    address = status_with(k8s, "server", '"Running"', namespace)["podIP"]
    until(lambda: k8s.kubectl("logs", "server", "-n", namespace).count("Serving") == 2)

    inside = f"""{sys.executable} - <<END
import errno, nbcluster, os, socket
from kubernetes import client, config
config.load_incluster_config()
namespace = open("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read()
client.CoreV1Api().read_namespaced_pod(socket.gethostname(), namespace)
assert not os.path.exists("{k8s.lab.folder}")
socket.create_connection(("{address}", 80))
assert socket.socket().connect_ex(("{address}", 81))
assert socket.socket().connect_ex(("{k8s.laptop.address}", 80)) == errno.EHOSTUNREACH
print("done")
END"""
    start(k8s, "client", inside, namespace, spec={"serviceAccountName": "notebook"})
    printed(k8s, "client", "done", namespace)

    outside = f"""
        import errno, socket, pytest
        from kubernetes import client, config, stream
        config.load_kube_config()
        api = client.CoreV1Api()
        with pytest.raises(client.ApiException, match="Forbidden"):
            api.list_namespaced_secret("{namespace}")
        assert socket.socket().connect_ex(("{address}", 80)) == errno.ENETUNREACH
        connect = api.connect_get_namespaced_pod_portforward
        link = stream.portforward(connect, "server", "{namespace}", ports="81").socket(81)
        link.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        print(link.recv(12).decode())
    """
    env = {"KUBECONFIG": str(k8s.kubeconfig_for(namespace))}
    assert run_script(outside, env, k8s.wrap) == "HTTP/1.0 200\n"
    assert k8s.notebook().get("os.system('kubectl get nodes')") == 0


def test_a_late_secret_arrives_is_updated_and_goes_with_its_owner(k8s):
    start(
        k8s,
        "reader",
        "trap exit TERM; while :; do cat /keys/key; echo; sleep 0.1; done",
        spec={"volumes": [{"name": "keys", "secret": {"secretName": "keys"}}]},
        volumeMounts=[{"name": "keys", "mountPath": "/keys"}],
    )
    uid = k8s.get("pod", "reader")["metadata"]["uid"]
    owners = [{"apiVersion": "v1", "kind": "Pod", "name": "reader", "uid": uid}]
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys", "ownerReferences": owners}}
    for key in ("first", "second"):
        k8s.apply(secret | {"stringData": {"key": key}})
        k8s.kubectl("annotate", "--overwrite", "pod", "reader", f"key={key}")
        printed(k8s, "reader", key)
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "reader"}})
    k8s.kubectl("create", "--raw", "/api/v1/namespaces/default/pods/reader/eviction", "-f-", input=eviction)
    until(lambda: not k8s.kubectl("get", "pod/reader", "secret/keys", "--ignore-not-found"), 20)


def test_the_bare_image_has_only_a_python_and_an_index(k8s):
    url = k8s.package_index[0]
    script = f"""test ! -e {sys.prefix}/pyvenv.cfg; python3 -c 'import nbcluster' && exit 1
        python3 -c 'import urllib.request as u; u.urlopen("{url}/psutil/")'; exit 7"""
    limits = {"cpu": 8, "nvidia.com/gpu": 4}
    spec = {"nodeSelector": {"accelerator": "standin"}}
    start(k8s, "bare", script, image=BARE_IMAGE, spec=spec, resources={"limits": limits})
    assert (
        status_with(k8s, "bare", '"Failed"')["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 7
    )


def test_pods_fail_as_they_do_anywhere(k8s):
    fill = "trap exit TERM; head -c 5M /dev/zero >big; sleep infinity & wait"
    start(k8s, "full", fill, resources={"limits": {"ephemeral-storage": "1Mi"}})
    start(k8s, "greedy", "exec python -c 'b\"x\" * 2**28'", resources={"limits": {"memory": "64Mi"}})
    start(k8s, "missing", ":", image=MISSING_IMAGE)
    start(k8s, "large", ":", resources={"limits": {"nvidia.com/gpu": 5}})
    status_with(k8s, "large", "Insufficient nvidia.com/gpu")
    status_with(k8s, "missing", "ImagePull")
    status_with(k8s, "greedy", "OOMKilled")
    status_with(k8s, "full", "Evicted")


def test_a_quota_refuses_a_pod(k8s):
    namespace = k8s.namespace()
    k8s.kubectl("create", "quota", "none", "--hard=pods=0", "-n", namespace)
    until(lambda: k8s.get("quota", "none", "-n", namespace)["status"])
    with pytest.raises(AssertionError, match="exceeded quota"):
        start(k8s, "refused", ":", namespace)
