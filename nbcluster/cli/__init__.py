"""The `nbcluster` command."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

import nbcluster
from nbcluster.errors import ClusterError
from nbcluster.protocol.request import as_flag, unknown_option

_CLUSTER = "a cluster's name, or the path of its cluster file"
_NODE_FLAGS = {
    "cpus": ("N", "CPUs to offer (default: all that this process may use)"),
    "cpu_ids": ("0-2", "use only these cores"),
    "gpu_ids": ("0,1", "use only these GPUs, numbered as nvidia-smi does; '' for none"),
    "memory": ("SIZE", "memory to offer, such as 64GB"),
    "resources": ("NAME=AMOUNT", "declare a resource; may be repeated"),
    "labels": ("KEY=VALUE", "label the node; may be repeated"),
    "simulate_gpus": ("N", "offer pretend GPUs if there are no real ones"),
    "max_workers": ("N", "the most worker processes"),
    "store_memory": ("SIZE", "memory for large values (default: 30%% of the node's)"),
    "spill_dir": ("PATH", "where values go that do not fit there"),
    "idle_timeout": ("TIME", "how long an idle worker is kept (default: 60s)"),
}


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("nbcluster", description="Run a standing cluster.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"nbcluster {nbcluster.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, text: str) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=text, description=f"{text.capitalize()}.", allow_abbrev=False)
        each.set_defaults(module=module)
        return each

    head = command("head", "serve", "start a cluster's head and write its cluster file; it runs no work")
    head.add_argument("--name", help="what notebooks and nodes call the cluster (default: default)")
    head.add_argument(
        "--listen", metavar="HOST:PORT", help="default: as last time, or loopback and a free port"
    )
    head.add_argument("--cluster-file", metavar="PATH", help="default: NAME.json among your settings")
    head.add_argument("--grace", metavar="TIME", help="how long a notebook may be out of reach (default: 2m)")
    head.add_argument("--spill-dir", metavar="PATH", help="where it keeps values that are on no node")

    node = command("node", "serve", "offer this machine to a cluster")
    node.add_argument("cluster", help=f"{_CLUSTER}; - reads the file from standard input")
    node.add_argument("--name", help="default: this machine's name")
    node.add_argument("--host", metavar="ADDRESS", help="this machine's address for the other nodes")
    for option, (metavar, text) in _NODE_FLAGS.items():
        action = "append" if "=" in metavar else "store"
        node.add_argument(as_flag(option), dest=option, action=action, metavar=metavar, help=text)
    for for_engines in ("--settings", "--ends-at"):
        node.add_argument(for_engines, help=argparse.SUPPRESS)
    for each in (head, node):
        each.add_argument("--daemon", action="store_true", help="go into the background once it is ready")

    status = command("status", "remote", "show a cluster's nodes, pools and actors")
    status.add_argument("cluster", help=_CLUSTER)
    status.add_argument("--json", action="store_true", help="for programs")
    command("stop", "remote", "end a cluster's head, nodes and work").add_argument("cluster", help=_CLUSTER)
    doctor = command("doctor", "doctor", "show what this machine offers, and what cannot be enforced on it")
    doctor.add_argument("--gpu", action="store_true", help="also run a few cells on a GPU; needs torch")
    return parser, commands.choices


def main(argv: Sequence[str] | None = None) -> None:
    """Exits with 2 for a mistake in the command, and with 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names come from machines with other locales.
    parser, commands = _parsers()
    arguments, strays = parser.parse_known_args(argv)
    if strays:
        flag = next((word for word in strays if word.startswith("--")), None)
        known = [name for name in vars(arguments) if name not in ("command", "module", "cluster")]
        known = [name for name in known if name not in ("settings", "ends_at")]
        if flag and known:
            typed = flag[2:].partition("=")[0].replace("-", "_")
            commands[arguments.command].error(unknown_option(typed, known, as_flag))
        commands[arguments.command].error(f"unrecognized arguments: {' '.join(strays)}")
    try:
        getattr(importlib.import_module(f"{__name__}.{arguments.module}"), arguments.command)(arguments)
    except (ValueError, ClusterError, OSError) as error:
        print(f"nbcluster {arguments.command}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
