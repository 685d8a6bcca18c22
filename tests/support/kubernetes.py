"""A real Kubernetes, kubelet and containerd included, and a laptop that reaches it only through its API.

Its one node has 16 CPUs, 4 of `nvidia.com/gpu` with no device behind them, and the label
`accelerator=standin`. There is no DNS, and a Service leads nowhere, except the API server's.
"""

import hashlib
import io
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tarfile
from functools import cached_property
from pathlib import Path

import pytest

from tests.support.hosts import BIN, Host, hold, need_namespaces
from tests.support.waiting import until

ADDRESS = "10.96.0.1"
CHECKOUT = BIN.parent.parent
CNI = "/usr/lib/cni"
PROGRAMS = "etcd kube-apiserver kube-scheduler kube-controller-manager kubelet kubectl containerd ctr runc"

IMAGE = "localhost/notebook:1"
"""Has the tests' Python environment and this checkout, read-only and at the same paths."""
BARE_IMAGE = "localhost/bare:1"
"""Has only /usr, with the system's python3."""
MISSING_IMAGE = "127.0.0.1:1/missing:1"
PAUSE_IMAGE = "localhost/pause:1"

# An image holds next to nothing, so that it is made in no time. It lists the folders that it borrows.
BORROW = 'while read -r folder; do mount --bind -o ro "$folder" ".$folder"; done <.borrowed'

CONTAINERD = """version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_apparmor = true
# No pod is shielded from the OOM killer at the cost of the machine's other processes.
restrict_oom_score_adj = true
cni = {{ bin_dir = "{cni}", conf_dir = "{folder}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{folder}/spec.json"
"""

INDEX = f"""
import sys
from tests.support import package_index as index
index.FOLDER = index.Path(sys.argv[1])
index.INSTALLED = {{index.canonicalize_name(each.name): each for each in index.metadata.distributions()}}
server = index.ThreadingHTTPServer(("{ADDRESS}", 0), index.Handler)
print(f"serving http://{ADDRESS}:{{server.server_port}}/simple", flush=True)
server.serve_forever()
"""


def _tar(files, folders=(), links=()):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name in [*folders, *links, *files]:
            entry, content = tarfile.TarInfo(name.lstrip("/")), files.get(name, b"")
            entry.mode, entry.size = 0o1777 if name == "/tmp" else 0o755, len(content)
            if name in folders:
                entry.type = tarfile.DIRTYPE
            elif name in links:
                entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(name)
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def _image(name, layer, **config):
    """As `docker save` writes it."""
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    files = {
        "config.json": {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs},
        "manifest.json": [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}],
    }
    return _tar({path: json.dumps(fields).encode() for path, fields in files.items()} | {"layer.tar": layer})


def _borrowing_image(name, folders, env):
    folders = sorted({"/usr", "/etc/alternatives", "/etc/ssl/certs", *map(str, folders)})
    files = {
        ".borrowed": "".join(f"{folder}\n" for folder in folders).encode(),
        "/etc/passwd": b"root:x:0:0::/root:/bin/bash\n",
        "/etc/group": b"root:x:0:\n",
        "/etc/os-release": Path("/etc/os-release").read_bytes(),
    }
    links = [path for path in ("/bin", "/sbin", "/lib", "/lib64") if os.path.islink(path)]
    layer = _tar(files, ["/tmp", "/root", *folders], links)
    return _image(name, layer, Env=[*env, "LANG=C.UTF-8"], Cmd=["bash"], WorkingDir="/root")


def _pause_image():
    sleep = shutil.which("sleep")
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", sleep], text=True))
    layer = _tar({path: Path(path).read_bytes() for path in [sleep, *libraries]})
    return _image(PAUSE_IMAGE, layer, Entrypoint=[sleep, "infinity"])


class Kubernetes:
    def __init__(self, lab):
        """It ends with the lab."""
        need_namespaces(*PROGRAMS.split(), "openssl", f"{CNI}/bridge", "/usr/bin/python3")
        if not Path("/sys/fs/cgroup/memory").is_dir():
            pytest.skip("the test node is set up for cgroup v1")
        self.lab, self.folder, self._count = lab, lab.folder / "kubernetes", 0
        (self.folder / "cni").mkdir(parents=True)
        self._configure_control_plane()
        self._configure_node()
        self._make_images()
        shell = hold(lab.stack, BIN / "loopback-only", BIN / "one-node-kubernetes", self.folder)
        env = {name: shell.environ()[name] for name in ("KUBECONFIG", "HOME")}
        self.wrap = ["nsenter", "--net", f"--target={shell.pid}"]
        self.laptop = Host(lab.here.folder, "laptop", "10.96.0.2", self.wrap, env, shell.pid)
        pid = int(shell.environ()["NODE_PID"])
        self.node = Host(lab.here.folder, "node", ADDRESS, ["nsenter", "--net", f"--target={pid}"], env, pid)

        ready = '-o=jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}'
        until(lambda: self.kubectl("get", "nodes", ready) == "True", 60)
        status = {"status": {key: {"nvidia.com/gpu": "4"} for key in ("capacity", "allocatable")}}
        self.kubectl("patch", "node", "node", "--subresource=status", "--patch", json.dumps(status))
        self._wait_for_namespace("default")

    def _write(self, name, content):
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return self.folder / name

    def _write_kubeconfig(self, name, token, namespace):
        cluster = {"server": f"https://{ADDRESS}", "certificate-authority": str(self.folder / "tls.crt")}
        context = {"cluster": "test", "user": name, "namespace": namespace}
        fields = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": context}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        return self._write(f"{name}.json", fields)

    def _configure_control_plane(self):
        key = "openssl ecparam -name prime256v1 -genkey -noout -out tls.key"
        certificate = f"openssl req -x509 -key tls.key -subj /CN=test -addext subjectAltName=IP:{ADDRESS}"
        Host(self.folder).run("sh", "-ec", f"{key}; {certificate} -out tls.crt")
        token = secrets.token_hex()
        self._write("tokens.csv", f"{token},admin,admin,system:masters\n")
        self.kubeconfig = self._write_kubeconfig("admin", token, "default")

    def _configure_node(self):
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "tlsCertFile": "tls.crt",
            "tlsPrivateKeyFile": "tls.key",
            "failCgroupV1": False,
            "failSwapOn": False,
            "protectKernelDefaults": True,  # It stops rather than change one.
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "volumePluginDir": "/run/volume-plugins",
            "evictionHard": {"memory.available": "1Mi"},  # However full the machine's disk is.
            "imageGCHighThresholdPercent": 100,
        }
        self._write("kubelet.json", kubelet)
        self._write("containerd.toml", CONTAINERD.format(pause=PAUSE_IMAGE, cni=CNI, folder=self.folder))
        addresses = {"type": "host-local", "subnet": "10.244.0.0/24"}
        bridge = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "ipam": addresses}
        self._write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
        spec = json.loads(self.lab.here.run("ctr", "oci", "spec"))
        del spec["process"]["rlimits"]
        spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
        hook = {"path": "/bin/sh", "args": ["sh", "-ec", BORROW], "env": ["PATH=/usr/bin:/bin"]}
        self._write("spec.json", spec | {"hooks": {"createContainer": [hook]}})

    def _make_images(self):
        env = [f"PATH={Path(sys.executable).parent}:/usr/bin:/bin", f"PYTHONPATH={CHECKOUT}"]
        notebook = _borrowing_image(IMAGE, [CHECKOUT, sys.prefix, sys.base_prefix], env)
        (self.folder / "notebook.tar").write_bytes(notebook)
        (self.folder / "bare.tar").write_bytes(_borrowing_image(BARE_IMAGE, [], ["PATH=/usr/bin:/bin"]))
        (self.folder / "pause.tar").write_bytes(_pause_image())

    def _wait_for_namespace(self, name):
        """No pod can start without these two, which controllers add."""
        wanted = ["serviceaccount/default", "configmap/kube-root-ca.crt", "--ignore-not-found", "-o=name"]
        until(lambda: len(self.kubectl("get", "-n", name, *wanted).split()) == 2, 60)

    def kubectl(self, *arguments, input=None):
        """As the administrator. Returns what it printed, and it must not fail."""
        return self.laptop.run("kubectl", *arguments, input=input)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o=json"))

    def apply(self, manifest, namespace=None):
        """Takes YAML or a dictionary."""
        text = manifest if isinstance(manifest, str) else json.dumps(manifest)
        where = ["-n", namespace] if namespace else []
        self.kubectl("apply", *where, "--validate=false", "-f", "-", input=text)

    def namespace(self, rules=()):
        """A new one, whose service account `notebook` has a Role with these rules. Returns its name."""
        self._count += 1
        name, rbac = f"test-{self._count}", "rbac.authorization.k8s.io"
        account = {"kind": "ServiceAccount", "name": "notebook", "namespace": name}
        common = {"apiVersion": f"{rbac}/v1", "metadata": {"name": "notebook", "namespace": name}}
        items = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}},
            common | {"apiVersion": "v1", "kind": "ServiceAccount"},
            common | {"kind": "Role", "rules": list(rules)},
            common
            | {"kind": "RoleBinding", "subjects": [account], "roleRef": {"kind": "Role", "name": "notebook"}},
        ]
        self.apply({"apiVersion": "v1", "kind": "List", "items": items})
        self._wait_for_namespace(name)
        return name

    def kubeconfig_for(self, namespace, account="notebook"):
        """The path of a kubeconfig whose one context, `test`, is that account in that namespace."""
        token = self.kubectl("create", "token", account, "-n", namespace).strip()
        return self._write_kubeconfig(f"{namespace}-{account}", token, namespace)

    def notebook(self, kubeconfig=None, env=None):
        """A kernel on the laptop, which is the administrator unless it is given a kubeconfig."""
        env = {"KUBECONFIG": str(kubeconfig or self.kubeconfig)} | (env or {})
        return self.lab.notebook(self.laptop, env)

    @cached_property
    def package_index(self):
        """As `package_index.serve`, at a URL that both the laptop and pods reach."""
        folder = self.lab.folder / "wheels"
        folder.mkdir(exist_ok=True)
        env = {"PYTHONPATH": str(CHECKOUT)}
        process = self.lab.start(sys.executable, "-c", INDEX, folder, on=self.node, ready="serving", env=env)
        return re.search(r"http://\S+", process.printed())[0], folder, process
