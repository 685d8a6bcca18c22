"""CURVE keys. Every TCP socket is made secure here, and nothing can turn that off."""

import threading

import zmq
from zmq.utils import z85

from nbcluster.protocol.keys import Keys

SUPPORTED = zmq.has("curve")


def new_keys() -> Keys:
    return Keys(zmq.curve_keypair()[1].decode(), zmq.curve_keypair()[1].decode())


def is_key(text: str) -> bool:
    try:
        return len(text) == 40 and text.isprintable() and bool(zmq.curve_public(text.encode("ascii")))
    except (ValueError, zmq.ZMQError):
        return False


def secure_client(socket: zmq.Socket[bytes], keys: Keys) -> None:
    socket.curve_serverkey = zmq.curve_public(keys.server.encode())
    socket.curve_secretkey = keys.member.encode()
    socket.curve_publickey = zmq.curve_public(keys.member.encode())


def secure_server(socket: zmq.Socket[bytes], keys: Keys) -> None:
    """Encrypt, and admit only the member key. Without a ZAP handler, CURVE admits any key at all.

    One context can have one secure server. The handler's thread ends with the context.
    """
    handler = socket.context.socket(zmq.REP)
    handler.linger = 0
    handler.bind("inproc://zeromq.zap.01")
    allowed = z85.decode(zmq.curve_public(keys.member.encode()))
    threading.Thread(target=_admit, args=(handler, allowed), name="nbcluster-zap", daemon=True).start()
    socket.zap_domain = b"nbcluster"
    socket.zap_enforce_domain = True
    socket.curve_secretkey = keys.server.encode()
    socket.curve_server = True


def _admit(handler: zmq.Socket[bytes], allowed: bytes) -> None:
    try:
        while True:
            version, request, *_, mechanism, key = handler.recv_multipart()
            verdict = [b"200", b"OK"] if (mechanism, key) == (b"CURVE", allowed) else [b"400", b"unknown key"]
            handler.send_multipart([version, request, *verdict, b"", b""])
    except zmq.ContextTerminated:
        handler.close()
