"""Who gets in, and what a peer that misbehaves can do to the others, tried on a test's own head."""

import json
import os
import pickle
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import psutil
import pytest
import zmq

import nbcluster as nbc
from nbcluster.protocol import messages as m
from nbcluster.protocol.ids import new_process_id
from nbcluster.protocol.keys import Keys
from nbcluster.transport import cluster_file, keys, link, sockets, uplink
from tests.support.hosts import command_lines_and_environments
from tests.support.waiting import is_running, until

pytestmark = pytest.mark.slow


@contextmanager
def peer(address, secrets):
    """A bare socket, and the events of its connection."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30_000
        if secrets:
            keys.secure_client(dealer, secrets)
        with dealer.get_monitor_socket() as monitor:
            monitor.rcvtimeo = 30_000
            dealer.connect(address)
            yield dealer, monitor


def wait_for_event(monitor, *events):
    while (event := struct.unpack("=hi", monitor.recv_multipart()[0])[0]) not in events:
        pass
    return event


def greet(dealer, role="client"):
    hello = link.Hello(m.WIRE_VERSION, sockets.PYTHON, role, new_process_id())
    dealer.send(link.HELLO + msgspec.json.encode(hello))
    assert dealer.recv()[:1] == link.WELCOME


def data(payload):
    return struct.pack("<cQQ", link.DATA, 1, 0) + payload


@pytest.fixture
def file(running_lab):
    """The cluster file. An actor of this process must come through the test unharmed."""
    nbc.connect(running_lab.file)
    witness = nbc.remote(Witness).remote()
    pid = witness.pid.remote().result()
    yield cluster_file.read(running_lab.file)
    assert witness.pid.remote().result(60) == pid
    assert is_running(running_lab.the_head)


Witness = type("Witness", (), {"pid": lambda self: os.getpid(), "__module__": "__main__"})


@pytest.mark.parametrize("which", ["member", "server"])
def test_a_wrong_key_is_refused(running_lab, which):
    wrong = running_lab.copy_of_file(keys=running_lab.keys | {which: keys.new_keys().member})
    with pytest.raises(nbc.AuthenticationError, match="did not accept the keys") as refusal:
        nbc.connect(wrong)
    done = running_lab.command("node", wrong, "--name", "intruder")
    assert done.returncode == 1 and "did not accept the keys" in done.stderr
    assert not any(key in str(refusal.value) + done.stderr for key in running_lab.keys.values())
    assert [node["name"] for node in running_lab.status()["nodes"]] == ["a"]


def test_a_few_broken_handshakes_are_not_taken_for_a_wrong_key(lab, monkeypatch):
    monkeypatch.setattr(uplink, "_HANG_UPS_LAST", 60)
    head = lab.head()
    head.kill()
    head.wait()
    file = cluster_file.read(lab.file)
    client = uplink.new_uplink(file.address, file.keys, "client", new_process_id())
    with ThreadPoolExecutor() as pool:
        with socket.create_server(cluster_file.host_and_port(file.address)) as flaky:
            connecting = pool.submit(client.connect, 120)
            flaky.settimeout(30)
            for _ in range(5):
                flaky.accept()[0].close()
        lab.head()
        connecting.result()
    assert client.grace
    client.close()


def test_another_wire_version_is_refused(running_lab, monkeypatch):
    ours = m.WIRE_VERSION
    monkeypatch.setattr(m, "WIRE_VERSION", ours + 1)
    with pytest.raises(
        nbc.AuthenticationError, match=f"wire version {ours} and this process speaks {ours + 1}"
    ):
        nbc.connect(running_lab.file)


def test_another_minor_version_of_python_is_refused(running_lab, monkeypatch):
    monkeypatch.setattr(sockets, "PYTHON", "3.99")
    with pytest.raises(
        nbc.AuthenticationError, match=f"Python 3.{sys.version_info[1]} and this process runs 3.99"
    ):
        nbc.connect(running_lab.file)


def test_another_patch_release_of_python_is_fine(running_lab):
    script = (
        "import msgspec, sys\n"  # First, as it picks its code by the patch release.
        "sys.version_info = (*sys.version_info[:2], 99, 'final', 0)\n"
        "import nbcluster as nbc; nbc.connect('lab'); print('got', nbc.remote(abs).remote(-7).result())"
    )
    assert running_lab.start(sys.executable, "-c", script, ready="got 7").wait(60) == 0


def test_every_open_port_admits_only_the_member_key(running_lab, file):
    processes = [running_lab.the_head, running_lab.the_node, *running_lab.the_node.children(recursive=True)]
    ports = [
        connection.laddr.port
        for connection in psutil.net_connections("tcp")
        if connection.status == "LISTEN" and connection.pid in {process.pid for process in processes}
    ]
    assert len(ports) == 2  # The head's, and the one at which the node serves values.
    outcomes = (
        zmq.EVENT_HANDSHAKE_SUCCEEDED,
        zmq.EVENT_HANDSHAKE_FAILED_AUTH,
        zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL,
        zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL,
    )
    stranger = Keys(file.keys.server, keys.new_keys().member)
    for port in ports:
        for secrets in (file.keys, stranger, None):
            with peer(f"tcp://127.0.0.1:{port}", secrets) as (_, monitor):
                admitted = wait_for_event(monitor, *outcomes) == zmq.EVENT_HANDSHAKE_SUCCEEDED
            assert admitted == (secrets is file.keys)


def test_tcp_cannot_be_used_without_keys():
    with zmq.Context() as context:
        for make in (sockets.listener, sockets.dealer):
            with pytest.raises(ValueError, match="needs the cluster's keys"):
                make(context, "tcp://127.0.0.1:1", None)
        context.destroy()


def test_a_pickle_sent_to_the_port_is_never_loaded(file, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    payload = pickle.dumps(Marker())
    with socket.create_connection(cluster_file.host_and_port(file.address), timeout=30) as plain:
        plain.sendall(payload * 10)
        with pytest.raises((ConnectionResetError, EOFError)):
            while plain.recv(1000):
                pass
            raise EOFError
    with peer(file.address, file.keys) as (dealer, _):
        dealer.send(payload)
        assert dealer.recv()[:1] == link.BYE
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (b"", "a frame of unknown kind"),
        (b"\x63" * 40, "a frame of unknown kind"),
        (data(b"\xc1\xc1"), "a malformed message"),
        (data(m.encode([["Submit", 1, 2]])), "a malformed message"),
        (data(b"\x91" + b"\x93\xa5Relay\xa0" * 100_000), "a malformed message"),
        (struct.pack("<cQQ", link.PING, 0, 99), "never sent"),
        (data(m.encode([m.Done("", "", m.Value())])), "a client's Done"),
        (data(m.encode([m.Submit("x-1", "x-0", m.Value())])), "without its task spec"),
        (data(m.encode([m.Promise("p", m.NodeSpec("", 2**60, (0,), 1), 1)])), "too many"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_drops_its_sender_only(file, frame, words):
    with peer(file.address, file.keys) as (dealer, _):
        greet(dealer)
        dealer.send(frame)
        while (answer := dealer.recv())[:1] != link.BYE:
            pass
        assert words in answer.decode()


@pytest.mark.parametrize(
    "greeting", [b"{", b"[]", json.dumps({"wire": m.WIRE_VERSION, "python": "3" * 5000}).encode()], ids=len
)
def test_a_malformed_greeting_is_refused(file, greeting):
    with peer(file.address, file.keys) as (dealer, _):
        dealer.send(link.HELLO + greeting)
        assert dealer.recv() == link.REFUSED + b"its greeting was malformed"


def test_a_fault_in_the_scheduler_costs_only_the_peer_that_met_it(lab):
    faulty = (
        "from nbcluster.scheduler.views import listings; listings.groups = lambda state: 1 / 0\n"
        "from nbcluster.cli import main; main()"
    )
    head = lab.start(sys.executable, "-c", faulty, "head", "--name", "lab", ready="listens at")
    nbc.connect(lab.file)
    with pytest.raises(nbc.ClusterLostError, match="could not handle its message"):
        nbc.groups()
    assert lab.status()["nodes"] == []
    assert "ZeroDivisionError" in head.printed()


def test_an_oversized_frame_drops_its_sender_only(file):
    with peer(file.address, file.keys) as (dealer, monitor):
        greet(dealer)
        dealer.send(data(bytes(link.FRAME_LIMIT)))
        assert wait_for_event(monitor, zmq.EVENT_DISCONNECTED)


def test_keys_stay_out_of_logs_output_and_command_lines(running_lab, file):
    processes = [running_lab.the_head, running_lab.the_node, *running_lab.the_node.children(recursive=True)]
    logs = until(lambda: list((running_lab.folder / "state").rglob("*.log")))
    seen = [
        repr(file),
        running_lab.the_head.printed(),
        running_lab.the_node.printed(),
        json.dumps(running_lab.status()),
        running_lab.command("doctor").stdout,
        *(log.read_text() for log in logs),
        *command_lines_and_environments(processes),
    ]
    assert not [text for text in seen for key in running_lab.keys.values() if key in text]


def test_a_file_that_others_can_read_is_pointed_out(running_lab, capsys):
    copy = running_lab.copy_of_file()
    copy.chmod(0o644)
    nbc.connect(copy)
    assert f"chmod 600 {copy}" in capsys.readouterr().err
