"""On a host that has only some Python 3: finding or building an environment in which a node can run.

Its source is sent to the host and run there, so it imports only the standard library, and runs on Python 3.6.
"""

import base64
import configparser
import fcntl
import io
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from typing import Dict, List, NoReturn
from urllib.parse import urljoin, urlsplit, urlunsplit

PROGRESS = "nbcluster is "
"""A line that starts with this says how far it is."""
BUILT = "built-by-nbcluster-1"
"""This file marks a finished environment."""
FINGERPRINT = """
import hashlib, importlib.util, pathlib, sys
import msgspec, zmq
def fingerprint():
    top = pathlib.Path(importlib.util.find_spec("nbcluster").origin).parent
    files = sorted((it.relative_to(top).as_posix(), it.read_bytes()) for it in top.rglob("*.py"))
    return "%d.%d-" % sys.version_info[:2] + hashlib.sha256(repr(files).encode()).hexdigest()[:16]
"""
"""The notebook and a host run this, to tell whether they have the same Python and the same nbcluster."""


def uv_environment(downloads: str) -> Dict[str, str]:
    """uv reads none of pip's settings, but a host's index is often known only there."""
    pip = configparser.RawConfigParser(strict=False)
    files = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")
    pip.read([*map(os.path.expanduser, files), os.environ.get("PIP_CONFIG_FILE", "")])
    found = {"UV_CACHE_DIR": downloads, "UV_NO_PROGRESS": "1", "NO_COLOR": "1"}
    for option, variable in (("index-url", "UV_DEFAULT_INDEX"), ("cert", "SSL_CERT_FILE")):
        value = os.environ.get("PIP_" + option.upper().replace("-", "_"))
        value = value or pip.get("install", option, fallback=pip.get("global", option, fallback=""))
        if value and not (option == "index-url" and "UV_INDEX_URL" in os.environ):
            found[variable] = value
    return {**found, **os.environ}


def _say(text: str) -> None:
    print(PROGRESS + text, file=sys.stderr, flush=True)


def _fail(text: str) -> NoReturn:
    sys.exit(
        f"nbcluster could not build an environment here: {text}\n"
        "It needs a package index, as set for uv or pip. To use an environment of your own, give python=."
    )


def _is_suitable(python: str, fingerprint: str) -> bool:
    check = f"import sys; sys.path[:] = filter(None, sys.path)\n{FINGERPRINT}\nprint(fingerprint())"
    try:
        return (
            fingerprint in subprocess.check_output([python, "-c", check], stderr=subprocess.DEVNULL).decode()
        )
    except (OSError, subprocess.CalledProcessError):
        return False


def _download_uv(index: str, path: str) -> None:
    """Its wheel holds one program, so the host needs no pip."""
    import html
    import ssl
    from urllib import request

    parts = urlsplit(index)
    index = urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2]))
    passwords = request.HTTPPasswordMgrWithDefaultRealm()
    passwords.add_password(None, urljoin(index, "/"), parts.username or "", parts.password or "")
    context = ssl.create_default_context(cafile=uv_environment("").get("SSL_CERT_FILE"))
    opener = request.build_opener(
        request.HTTPSHandler(context=context), request.HTTPBasicAuthHandler(passwords)
    )
    system = "macosx" if sys.platform == "darwin" else "manylinux" if platform.libc_ver()[0] else "musllinux"
    wheel = rf'href="([^"]*uv-([\d.]+)-py3-none-[^"#]*{system}[^"#]*{platform.machine()}[^"]*)"'
    try:
        with opener.open(index.rstrip("/") + "/uv/", timeout=30) as page:
            links = re.findall(wheel, page.read().decode())
            link = max(links, key=lambda found: [int(number) for number in found[1].split(".")])[0]
            url = urljoin(page.geturl(), html.unescape(link))
        with opener.open(url, timeout=30) as file, zipfile.ZipFile(io.BytesIO(file.read())) as archive:
            program = archive.read(next(name for name in archive.namelist() if name.endswith("/scripts/uv")))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        _fail(f"uv could not be fetched from {index} ({error}).")
    with open(path, "wb") as out:
        out.write(program)
    os.chmod(path, 0o700)


def _build(place: str, downloads: str, plan: Dict[str, str]) -> None:
    environment, uv = uv_environment(downloads), shutil.which("uv")
    shutil.rmtree(place, ignore_errors=True)
    work = place + "-work"
    os.makedirs(work, exist_ok=True)

    def run(*arguments: str) -> None:
        done = subprocess.run(
            [str(uv), *arguments],
            cwd=work,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        if done.returncode:
            _fail(done.stderr.decode(errors="replace")[-2000:].strip())

    try:
        if not uv:
            _say("fetching uv")
            uv = os.path.join(work, "uv")
            _download_uv(
                environment.get("UV_DEFAULT_INDEX") or environment.get("UV_INDEX_URL") or plan["index"], uv
            )
        _say(f"making an environment with Python {plan['python']}")
        run("venv", "--no-project", "--python", plan["python"], place)
        python = os.path.join(place, "bin", "python")
        _say("installing its packages")
        for name in ("requirements", "preferences"):
            with open(os.path.join(work, name + ".txt"), "w") as file:
                file.write(plan[name])
        run("pip", "compile", "--python", python, "requirements.txt", "-o", "preferences.txt")
        run("pip", "install", "--python", python, "--no-deps", "-r", "preferences.txt")
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(plan["source"]))) as archive:
            archive.extractall(os.path.join(place, "lib", "python" + plan["python"], "site-packages"))
        open(os.path.join(place, BUILT), "w").close()
    finally:
        shutil.rmtree(work, ignore_errors=True)


def main(plan: Dict[str, str], candidates: List[str]) -> None:
    """Prints the path of the interpreter to use."""
    for python in candidates:
        if _is_suitable(python, plan["fingerprint"]):
            print(shutil.which(python))
            return
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default), "nbcluster")
    place = os.path.join(cache, "environments", f"{plan['key']}-{platform.machine()}")
    if not _is_finished(place):
        try:
            for folder in (cache, os.path.dirname(place)):
                os.makedirs(folder, 0o700, exist_ok=True)
            with open(os.path.join(cache, "building"), "w") as lock:
                _say("waiting for its turn to build an environment")
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_finished(place):
                    _build(place, os.path.join(cache, "packages", "downloads"), plan)
        except OSError as error:
            _fail(f"{error}. Set XDG_CACHE_HOME there to a folder with room.")
    _say("starting its node")
    print(os.path.join(place, "bin", "python"))


def _is_finished(place: str) -> bool:
    """The Python that it was made from may have been removed since."""
    return all(os.path.exists(os.path.join(place, name)) for name in (BUILT, "bin/python"))
