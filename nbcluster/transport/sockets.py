"""How every ZeroMQ socket of ours is set up, and the cheapest way to use one from a `poll` loop."""

import sys

import zmq

from nbcluster.protocol.keys import Keys
from nbcluster.transport.keys import secure_client, secure_server
from nbcluster.transport.link import FRAME_LIMIT

Socket = zmq.Socket[bytes]
PYTHON = "{}.{}".format(*sys.version_info)

# Plain integers and the backend's own methods: pyzmq's enums and wrappers cost more than the calls.
_EVENTS, _POLLIN, _DONTWAIT, _SNDMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.SNDMORE)
_send = zmq.backend.Socket.send


def _socket(context: zmq.Context[Socket], kind: int, address: str) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = FRAME_LIMIT
    socket.sndhwm = socket.rcvhwm = 0  # Our own windows bound the queues, and never drop in silence.
    if address.startswith("tcp://"):
        socket.ipv6 = "[" in address
        socket.heartbeat_ivl = 2_000
        socket.heartbeat_timeout = socket.handshake_ivl = 15_000
        socket.connect_timeout = 3_000
    return socket


def _keys_for(address: str, keys: Keys | None) -> Keys | None:
    if address.startswith("ipc://"):
        return None
    if keys is None:
        raise ValueError(f"{address} needs the cluster's keys.")
    return keys


def listener(context: zmq.Context[Socket], address: str, keys: Keys | None) -> Socket:
    """A socket that is ready to be bound to `address`, and to others of its scheme."""
    socket = _socket(context, zmq.ROUTER, address)
    socket.router_mandatory = socket.router_handover = True
    if keys := _keys_for(address, keys):
        secure_server(socket, keys)
    return socket


def bind(socket: Socket, address: str) -> str:
    """Returns the address with its port filled in. One socket can be bound to many."""
    socket.ipv6 = "[" in address
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        raise OSError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def dealer(context: zmq.Context[Socket], address: str, keys: Keys | None) -> Socket:
    """A socket that is ready to connect to `address`."""
    socket = _socket(context, zmq.DEALER, address)
    socket.reconnect_ivl = 5 if address.startswith("ipc://") else 200
    socket.reconnect_ivl_max = 1_000 if address.startswith("tcp://") else 0
    if keys := _keys_for(address, keys):
        secure_client(socket, keys)
    return socket


def readable(socket: Socket) -> bool:
    """Ask this before each `poll`: a socket's descriptor signals a change, not a state."""
    return bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


def receive(socket: Socket) -> bytes | None:
    """Never blocks."""
    try:
        return socket.recv(_DONTWAIT)
    except zmq.Again:
        return None


def send(socket: Socket, frame: bytes, to: bytes | None = None) -> bool:
    """Never blocks. False if the peer is not connected."""
    try:
        if to is not None:
            _send(socket, to, _DONTWAIT | _SNDMORE)
        _send(socket, frame, _DONTWAIT)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
            raise
        return False
    return True
