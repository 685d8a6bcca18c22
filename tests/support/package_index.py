"""A package index that needs no network. It serves this environment's packages, and a folder of wheels.

Run it as `python package_index.py FOLDER`.
"""

import io
import re
import sys
import sysconfig
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

SITE_PACKAGES = sysconfig.get_path("purelib")


def _wheel(files, name, version):
    info, data = f"{name.replace('-', '_')}-{version}.dist-info", io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path, content in files.items():
            entry = zipfile.ZipInfo(path.replace("INFO/", f"{info}/").replace("DATA/", f"{info[:-9]}data/"))
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, content)
        archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in archive.namelist()))
    return data.getvalue()


def make_wheel(folder, name, version, requires=(), extras=()):
    """A package with one module, whose `__version__` is the package's."""
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    fields += (f"Provides-Extra: {each}" for each in extras)
    files = {
        f"{name.replace('-', '_')}.py": f"__version__ = {version!r}\n",
        "INFO/METADATA": "\n".join(["Metadata-Version: 2.1", *fields, ""]),
        "INFO/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    path = folder / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    path.write_bytes(_wheel(files, name, version))
    return path


def _repack(distribution, name):
    """Without its own tests, which are half of some."""
    files = {}
    for file in distribution.files:
        if file.parts[0] == "..":
            files |= {"DATA/scripts/uv": file.read_binary()} if name == file.name == "uv" else {}
        elif not file.parts[0].endswith(".dist-info"):
            if not {"__pycache__", "tests"} & set(file.parts):
                files[str(file)] = file.read_binary()
        elif file.name in ("METADATA", "WHEEL", "entry_points.txt"):
            files[f"INFO/{file.name}"] = file.read_binary()
    return _wheel(files, name, distribution.version)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        """Without `Accept-Ranges`, so that uv asks for whole files."""
        self.send_response(200)
        self.end_headers()

    def do_GET(self):
        name, _, file = self.path.removeprefix("/simple/").replace("%2B", "+").partition("/")
        own = {path.name: path for path in FOLDER.glob(f"{name.replace('-', '_')}-*.whl")}
        installed = None if own or name == "nbcluster" else INSTALLED.get(name)
        if not (own or installed):
            return self.send_error(404)
        if file.endswith(".metadata"):
            body = installed.read_text("METADATA").encode()
        elif file:
            body = own[file].read_bytes() if own else _repack(installed, name)
        elif own:
            body = "".join(f'<a href="{each}">{each}</a>' for each in own).encode()
        else:
            tag = re.search(r"Tag: (\S*(?:py3|cp3)\S*)", installed.read_text("WHEEL"))[1]
            wheel = f"{name.replace('-', '_')}-{installed.version}-{tag}.whl"
            body = f'<a href="{wheel}" data-core-metadata="true">{wheel}</a>'.encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/octet-stream" if file else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def serve(lab, on=None):
    """Returns its URL, the folder for more wheels, and its process, which prints each request."""
    folder = lab.folder / "wheels"
    folder.mkdir(exist_ok=True)
    process = lab.start(sys.executable, __file__, folder, on=on, ready="serving")
    return re.search(r"http://\S+", process.printed())[0], folder, process


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    INSTALLED = {canonicalize_name(each.name): each for each in metadata.distributions()}
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(f"serving http://127.0.0.1:{server.server_port}/simple", flush=True)
    server.serve_forever()
