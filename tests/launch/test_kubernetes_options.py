"""What a Kubernetes pool makes of its options, as people type and save them."""

import pytest

from nbcluster.launch.kubernetes import manifests, options
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import as_flag, parse_options
from nbcluster.protocol.settings import NodeSettings
from tests.support.needs import need

POD = "apiVersion: v1\nkind: Pod\nspec:\n  priorityClassName: café\n"


def parsed(**given):
    (value,) = parse_options(given, options.OPTIONS, as_flag).values()
    return value


@pytest.mark.parametrize("typed", ["a=1,b=true", "a=1 b=true", ["a=1", "b=true"], {"a": 1, "b": True}])
def test_a_node_selector(typed):
    assert parsed(node_selector=typed) == {"a": "1", "b": "true"}


def test_tolerations_are_dicts_or_taints():
    assert parsed(tolerations=["a=b:NoSchedule, x.io/c:NoExecute", "d", {"operator": "Exists"}]) == [
        {"key": "a", "value": "b", "effect": "NoSchedule", "operator": "Equal"},
        {"key": "x.io/c", "effect": "NoExecute", "operator": "Exists"},
        {"key": "d", "operator": "Exists"},
        {"operator": "Exists"},
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [
        POD.encode(),
        POD.encode("utf-8-sig"),
        POD.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{POD}metadata:\n---\n".encode(),
        b'{"kind": "PodTemplate", "template": {"spec": {"priorityClassName": "caf\\u00e9"}}}',
    ],
)
def test_a_template_as_editors_save_it(tmp_path, saved):
    need(modules=["kubernetes"])
    (tmp_path / "pod.yaml").write_bytes(saved)
    assert parsed(pod_template=tmp_path / "pod.yaml") == {"spec": {"priorityClassName": "café"}}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"pod_template": {"containers": []}}, "has containers at its top. Put that under `spec`"),
        ({"pod_template": {"kind": "Deployment"}}, "must be a Pod or a PodTemplate"),
        ({"pod_template": {"spec": {"containers": {"name": "a"}}}}, "needs a list of dicts for `containers`"),
        ({"pod_template": {"spec": {"x": {1}}}}, "only what JSON can"),
        ({"tolerations": "a=b=c"}, "taints such as"),
        ({"node_selector": "ssd"}, "--node-selector must be KEY=VALUE"),
        ({"namespace": "My Team"}, "lower-case letters"),
    ],
)
def test_a_mistake_is_named(given, words):
    with pytest.raises((ValueError, TypeError)) as error:
        parsed(**given)
    assert words in str(error.value)


def test_a_pod_without_gpus_is_kept_off_those_of_its_machine():
    pod = manifests.with_options({}, "", {}, [])
    node = manifests.size_node(pod, NodeSettings())
    assert (node.cpus, node.gpu_ids) == (UNIT, ())
    assert manifests.node_container(pod)["resources"] == {
        "requests": {"cpu": "1000m"},
        "limits": {"cpu": "1000m"},
    }


def test_the_notebooks_container_is_told_from_a_sidecar(monkeypatch):
    monkeypatch.setenv("JUPYTER_IMAGE_SPEC", "lab:1")
    containers = [{"image": "proxy:1"}, {"image": "lab:1", "securityContext": {"runAsUser": 1000}}]
    spec = {"containers": containers, "serviceAccountName": "ann"}
    manifests.inherit(pod := {}, {"metadata": {"name": "n", "uid": "u"}, "spec": spec}, is_neighbour=False)
    assert pod == {"spec": {"containers": containers[1:]}}
