"""Pools of pods, in a real Kubernetes. Notebooks have the Role that the docs give, or part of it."""

import base64
import json
import os
import re
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import engine_suite
from tests.support.hosts import command_lines_and_environments, end
from tests.support.kubernetes import BARE_IMAGE, CHECKOUT, IMAGE, MISSING_IMAGE, Kubernetes
from tests.support.lab import new_lab
from tests.support.needs import need
from tests.support.waiting import until

pytestmark = pytest.mark.slow
OURS = "-l=app.kubernetes.io/managed-by=nbcluster"
DRIVER = (
    f"cc -shared -fPIC -o /tmp/libnvidia-ml.so.1 {CHECKOUT}/tests/support/nvml_standin.c\n"
    "export LD_LIBRARY_PATH=/tmp STANDIN_GPUS=1"
)


def documented(start):
    """The YAML in the docs that starts so."""
    import yaml

    page = (Path(__file__).parents[2] / "docs" / "kubernetes.md").read_text()
    return yaml.safe_load(re.search(f"```yaml\n({start}.*?)```", page, re.DOTALL)[1])


def documented_rules():
    return documented("apiVersion: rbac")["rules"]


@contextmanager
def outage(k8s):
    chain = "chain out { type filter hook output priority 0; tcp dport 443 reject with tcp reset; }"
    k8s.laptop.run("nft", "-f", "-", input=f"table inet cut {{\n{chain}\n}}\n")
    try:
        yield
    finally:
        k8s.laptop.heal()


def rule(resources, verbs):
    return {"apiGroups": [""], "resources": resources.split(), "verbs": verbs.split()}


class Site:
    """A namespace, and a laptop whose kubeconfig leads there."""

    def __init__(self, k8s, rules):
        self.k8s, self.name = k8s, k8s.namespace(rules)
        self.kubeconfig = k8s.kubeconfig_for(self.name)

    def notebook(self):
        kernel = self.k8s.notebook(self.kubeconfig)
        kernel.run(f"nbc.init(local_nodes=0); IMAGE = {IMAGE!r}")
        return kernel

    def kubectl(self, *arguments, input=None):
        return self.k8s.kubectl("-n", self.name, *arguments, input=input)

    def made(self, kinds="pods,secrets"):
        return self.k8s.get(kinds, "-n", self.name, OURS)["items"]

    def pool_processes(self):
        return self.k8s.laptop.cluster_processes("launch.pool_process")


@pytest.fixture(scope="module")
def k8s():
    need(modules=["kubernetes"])
    with new_lab() as lab:
        yield Kubernetes(lab)


@pytest.fixture(scope="module")
def _site(k8s):
    site = Site(k8s, documented_rules())
    site.kernel = site.notebook()
    return site


@pytest.fixture
def site(_site):
    _site.kernel.run("nbc.init(local_nodes=0)")
    yield _site
    _site.kernel.run("nbc.shutdown(discard=True)")
    until(lambda: not _site.made() and not _site.pool_processes(), 60)


def kill(kernel):
    os.kill(kernel.pid, signal.SIGKILL)
    kernel.close()


def waits_saying(kernel, cell, *words):
    kernel.until(lambda: any(all(word in line for word in words) for line in cell.status_lines) or cell.error)
    assert cell.error is None


def test_from_a_laptop_files_and_packages_reach_a_bare_pod_which_goes_with_the_kernel(site):
    k8s, kernel, folder = site.k8s, site.notebook(), site.k8s.laptop.folder
    (folder / "in.txt").write_text("a-b")
    (folder / "pod.yaml").write_text(
        "spec:\n  containers:\n"
        f"  - env: [{{name: PIP_INDEX_URL, value: '{k8s.package_index[0]}'}}]\n"
        "    resources: {requests: {cpu: 1500m, memory: 2Gi}}\n"
    )
    kernel.run(f"%cluster add kubernetes --image {BARE_IMAGE} --pod-template pod.yaml --max-nodes 2")
    assert site.made() == []
    cell = kernel.run(
        "%%remote\nimport threadpoolctl\nversion = threadpoolctl.__version__\n"
        "open('out.txt', 'w').write(open('in.txt').read().upper())\n"
        f"bare = not os.path.exists({sys.prefix!r})",
        timeout=170,
    )
    assert any(", where nbcluster is " in line for line in cell.status_lines)
    assert (folder / "out.txt").read_text() == "A-B"
    assert kernel.get("import threadpoolctl\n[bare, version == threadpoolctl.__version__]") == [True, True]

    pod, secret = site.made()
    assert kernel.get("[[n.name, n.cpus, n.memory] for n in nbc.nodes()]") == [
        [pod["metadata"]["name"], 1.5, 2**31]
    ]
    keys = json.loads(base64.b64decode(secret["data"]["cluster.json"]))["keys"].values()
    seen = [json.dumps(pod), *command_lines_and_environments(k8s.laptop.cluster_processes())]
    assert [key for key in keys for text in seen if key in text] == []
    assert set(re.findall(r"(\S+):\d+ +\S+:\*", k8s.laptop.run("ss", "-Hltn"))) == {"127.0.0.1"}
    kill(kernel)
    until(lambda: not site.made())


def test_a_cell_waits_for_quota_and_for_a_machine_and_then_gets_its_gpu(site):
    kernel = site.kernel
    site.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=0")
    until(lambda: "nvidia" in site.kubectl("get", "quota", "gpus", "-o=jsonpath={.status}"))
    kernel.run(
        f"nbc.add_nodes('kubernetes', gpus=1, max_nodes=1, image=IMAGE, setup={DRIVER!r}, name='A_100',\n"
        "              node_selector={'late': True}, tolerations='dedicated=ml:NoSchedule')\n"
        "ref = nbc.remote(lambda: len(os.sched_getaffinity(0)), gpus=1, cpus=1).remote()"
    )
    kernel.wait("'over quota' in str(nbc.why(ref)) and 'exceeded quota: gpus' in str(nbc.why(ref))")
    cell = kernel.start(
        "%%remote --gpus 1\nprint(nbc.context().gpu_ids, os.statvfs('/dev/shm').f_blocks > 10**5)"
    )
    waits_saying(kernel, cell, "over quota", "exceeded quota: gpus")
    site.kubectl("delete", "quota", "gpus")
    waits_saying(kernel, cell, "Unschedulable", "didn't match Pod's node affinity/selector")
    (pod,) = site.made("pods")
    assert {"key": "dedicated", "operator": "Equal", "value": "ml", "effect": "NoSchedule"} in pod["spec"][
        "tolerations"
    ]
    site.kubectl("label", "node", "node", "late=true")
    assert kernel.finish(cell).stdout == "[0] True\n"
    assert kernel.get("ref.result()") == len(os.sched_getaffinity(0))


def test_an_image_that_cannot_be_pulled_is_named(site):
    kernel = site.kernel
    kernel.run(f"%cluster add kubernetes --image {MISSING_IMAGE}")
    cell = kernel.start("%%remote\n1")
    waits_saying(kernel, cell, "cannot pull its image", MISSING_IMAGE)
    kernel.interrupt()
    kernel.finish(cell)


def test_work_hears_that_its_pod_was_killed_for_memory_or_evicted(site):
    kernel = site.kernel
    brief = {"spec": {"terminationGracePeriodSeconds": 1}}
    kernel.run(f"nbc.add_nodes('kubernetes', image=IMAGE, memory='500Mi', pod_template={brief})")
    # The node would stop this work in time. With cgroup v1 the system ends one process, not the whole pod.
    greedy = kernel.attempt(
        "%%remote\nimport signal\nos.kill(node := os.getppid(), signal.SIGSTOP)\n"
        "with open(f'/proc/{node}/oom_score_adj', 'w') as file: file.write('1000')\n"
        "large = b'x' * 2**30"
    )
    assert "was killed for memory, over its limit of 500Mi (OOMKilled)" in greedy.error

    cell = kernel.start("%%remote\nprint(nbc.context().node, flush=True); time.sleep(600)")
    waits_saying(kernel, cell, "Before that", "was killed for memory")
    name = kernel.until(lambda: cell.stdout).strip()
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    site.k8s.kubectl(
        "create", "--raw", f"/api/v1/namespaces/{site.name}/pods/{name}/eviction", "-f-", input=eviction
    )
    assert re.search(r"evicted \(EvictionByEvictionAPI", kernel.finish(cell).error), cell.error
    site.kubectl("cordon", "node")
    try:
        kernel.run("ref = nbc.remote(int).remote()")
        kernel.wait("'were unschedulable' in str(nbc.why(ref)) and 'evicted' in str(nbc.why(ref))")
    finally:
        site.kubectl("uncordon", "node")


def test_what_is_forbidden_or_misspelt_is_said_at_once(k8s):
    site = Site(k8s, documented_rules()[:-1])
    kernel = site.notebook()
    misspelt = kernel.attempt(
        "nbc.add_nodes('kubernetes', max_nodes=1, pod_template={'spec': {'volume': []}})"
    )
    assert 'unknown field "spec.volume"' in misspelt.error
    elsewhere = kernel.attempt("%cluster add kubernetes --namespace default --max-nodes 1")
    assert "pods is forbidden" in elsewhere.error and "Ask for the Role" in elsewhere.error

    kernel.run("nbc.add_nodes('kubernetes', image=IMAGE, max_nodes=1)")
    assert "a tunnel to it is forbidden. Ask for pods/portforward" in kernel.attempt("%%remote\n1").error
    site.kubectl(
        "patch", "role", "notebook", "--type=json", '-p=[{"op": "remove", "path": "/rules/0/verbs/0"}]'
    )
    kernel.until(lambda: 'cannot create resource "pods"' in kernel.attempt("%%remote\n1").error)
    kernel.close()
    until(lambda: not site.made())


def test_in_a_pod_it_needs_no_options_and_its_pods_go_with_that_one(k8s):
    site = Site(k8s, documented_rules()[:-1])
    code = (
        "import nbcluster as nbc, socket, time; nbc.init(local_nodes=0); nbc.add_nodes('kubernetes')\n"
        "print('ran on', nbc.remote(socket.gethostname).remote().result(), flush=True); time.sleep(600)"
    )
    container = {"name": "main", "image": IMAGE, "command": ["python", "-c", code]}
    spec = {"serviceAccountName": "notebook", "restartPolicy": "Never", "containers": [container]}
    k8s.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "jupyter"}, "spec": spec}, site.name)
    until(lambda: site.kubectl("get", "pod/jupyter", "-o=jsonpath={.status.phase}") != "Pending", 60)
    name = until(lambda: re.search(r"ran on (.*)\n", site.kubectl("logs", "jupyter")), 90)[1]
    pod, _ = site.made()
    assert name == pod["metadata"]["name"]
    assert (pod["spec"]["serviceAccountName"], pod["spec"]["containers"][0]["image"]) == ("notebook", IMAGE)
    # With no account, the pool can delete nothing, even if it has the time.
    site.kubectl("delete", "rolebinding", "notebook")
    site.kubectl("delete", "pod", "jupyter", "--grace-period=1")
    until(lambda: not site.made(), 60)


def test_a_later_pool_attaches_a_detached_pod_and_deletes_what_a_killed_one_left(k8s):
    site = Site(k8s, [*documented_rules(), rule("pods secrets", "patch")])
    first = site.notebook()
    first.run("%cluster add kubernetes --image {IMAGE} --nodes 2 --cpus 9")
    cell = first.start("%%remote -w night --detached\nanswer = 42; open('night.txt', 'w').write('kept')")
    assert first.finish(cell).error is None
    until(lambda: list((k8s.lab.folder / "state").glob("nbcluster/left-running/*.json")))
    end(site.pool_processes())
    kill(first)
    assert sorted(pod["status"]["phase"] for pod in site.made("pods")) == ["Pending", "Running"]

    second = site.notebook()
    second.run("%cluster attach night")
    assert second.get("[answer, open('night.txt').read()]") == [42, "kept"]
    until(lambda: len(site.made()) == 2)
    second.run("%cluster close night\n%cluster stop")
    until(lambda: not site.made())
    second.close()


def test_it_passes_the_tests_of_every_engine(site):
    listing = f"kubectl get pods,secrets -n {site.name} -o name"
    engine_suite.check(site.k8s.laptop, "kubernetes", {"image": IMAGE, "namespace": site.name}, listing)


def test_a_restricted_pod_with_a_sidecar_runs_and_an_init_containers_failure_is_shown(k8s):
    site = Site(k8s, documented_rules())
    k8s.kubectl("label", "namespace", site.name, "pod-security.kubernetes.io/enforce=restricted")
    template, kernel = documented("spec:\n  securityContext"), site.notebook()
    (main,) = template["spec"]["containers"]
    other = {"name": "other", "image": BARE_IMAGE, "command": ["sleep", "999"], **main}
    main["securityContext"] = main["securityContext"] | {"readOnlyRootFilesystem": True}
    template["spec"]["containers"].append(other)
    setup = "touch ~/x && echo $HOME $UID; false"
    kernel.run(f"nbc.add_nodes('kubernetes', image={BARE_IMAGE!r}, pod_template={template}, setup={setup!r})")
    assert "Its output:\n/tmp/home 1000\n" in kernel.attempt("nbc.wait_for_nodes(1)").error

    template["spec"]["initContainers"] = [
        other | {"name": "fetch", "command": ["sh", "-c", "echo no; exit 3"]}
    ]
    kernel.run(f"nbc.add_nodes('kubernetes', image={BARE_IMAGE!r}, pod_template={template})")
    failure = kernel.attempt("nbc.wait_for_nodes(1)").error
    assert re.search(r"container fetch of pod \S+ ended with code 3. Its output:\nno", failure), failure
    kernel.close()


def test_a_pool_outlasts_an_outage_and_takes_a_new_login(k8s):
    site = Site(k8s, documented_rules())
    kernel, config = site.notebook(), json.loads(site.kubeconfig.read_text())
    config["users"][0]["user"] = {
        "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "sh",
            "args": ["-c", "echo expired >&2; false"],
        }
    }
    site.kubeconfig.write_text(json.dumps(config))
    assert re.search("its login failed: .*expired", kernel.attempt("%cluster add kubernetes").error)

    k8s.kubeconfig_for(site.name)
    kernel.run("nbc.add_nodes('kubernetes', image=IMAGE, max_nodes=1, node_selector='never=1')")
    site.kubectl("delete", "serviceaccount", "notebook")
    site.kubectl("create", "serviceaccount", "notebook")
    k8s.kubeconfig_for(site.name)
    with outage(k8s):
        kernel.run("ref = nbc.remote(int).remote()")
        kernel.wait("'cannot be made yet, as Kubernetes at' in str(nbc.why(ref))")
    kernel.wait("'Unschedulable' in str(nbc.why(ref))")
    with outage(k8s):
        removal = kernel.start("%cluster remove kubernetes")
        kernel.until(lambda: removal.status_lines)
    assert kernel.finish(removal).error is None
    until(lambda: not site.made())
    kernel.close()
