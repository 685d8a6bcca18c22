"""With this folder on PYTHONPATH, Python on Linux loses what macOS lacks, and gets macOS's limits.

It is a stand-in, written from what is known of macOS. `sys.platform` stays, as libraries were built for
Linux. psutil, which asks macOS in other ways, and the tests themselves may still read /proc.
"""

import ctypes
import errno
import fcntl
import os
import resource
import select
import socket
import sys

_LONGEST_SOCKET_PATH = 103
_MOST_DESCRIPTORS = 10240
_LINUX_FOLDERS = ("/proc/", "/sys/")
_MAY_READ_THEM = ("psutil", "threadpoolctl", "tests")
_LINUX_FUNCTIONS = ("prctl", "memfd_create", "syscall", "sched_getaffinity", "sched_setaffinity", "unshare")
_LINUX_FCNTLS = (10, 11, *range(1024, 1040))  # F_SETSIG, F_GETSIG, and all from F_LINUX_SPECIFIC_BASE on.
_LINUX_NAMES = {
    os: "memfd_create MFD_ sched_getaffinity sched_setaffinity pidfd_open eventfd EFD_ pipe2 O_TMPFILE "
    "O_PATH posix_fallocate posix_fadvise fdatasync splice copy_file_range unshare setns timerfd_",
    fcntl: "F_SETSIG F_GETSIG F_ADD_SEALS F_GET_SEALS F_SEAL_ F_SETPIPE_SZ F_GETPIPE_SZ",
    resource: "prlimit RUSAGE_THREAD",
    select: "epoll EPOLL",
    socket: "SO_PEERCRED SO_PASSCRED SCM_CREDENTIALS MSG_CMSG_CLOEXEC SOCK_CLOEXEC SOCK_NONBLOCK "
    "TCP_KEEPIDLE TCP_USER_TIMEOUT",
}


def _error(number):
    return OSError(number, os.strerror(number))


def _remove_names():
    for module, prefixes in _LINUX_NAMES.items():
        for name in dir(module):
            if name.startswith(tuple(prefixes.split())):
                delattr(module, name)
                if name in getattr(module, "__all__", ()):
                    module.__all__.remove(name)
    # It was imported by `socket`, and has chosen epoll.
    sys.modules["selectors"].DefaultSelector = sys.modules["selectors"].PollSelector


def _refuse_folders(path, *_):
    if isinstance(path, str | bytes | os.PathLike) and f"{os.fsdecode(path)}/".startswith(_LINUX_FOLDERS):
        frame = sys._getframe(1)
        while frame.f_back and _package_of(frame) in (__name__, *sys.stdlib_module_names):
            frame = frame.f_back
        if _package_of(frame) not in _MAY_READ_THEM:
            raise _error(errno.ENOENT)


def _package_of(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _refuse_address(sock, address):
    if sock.family == socket.AF_UNIX:
        if os.fsencode(address).startswith(b"\0"):
            raise _error(errno.ENOENT)
        if len(os.fsencode(address)) > _LONGEST_SOCKET_PATH:
            raise OSError("AF_UNIX path too long")


def _refuse_socket(sock, family, kind, protocol):
    if (family, kind) == (socket.AF_UNIX, socket.SOCK_SEQPACKET):
        raise _error(errno.EPROTONOSUPPORT)


def _refuse_fcntl(fd, command, argument):
    if command in _LINUX_FCNTLS:
        raise _error(errno.EINVAL)


def _refuse_function(library, name):
    if name in _LINUX_FUNCTIONS:
        raise AttributeError(f"dlsym(RTLD_DEFAULT, {name}): symbol not found")


def _refuse_limit(kind, limits):
    if kind == resource.RLIMIT_NOFILE and limits[0] > _MOST_DESCRIPTORS:
        raise ValueError("current limit exceeds maximum limit")


_REFUSALS = {
    "open": _refuse_folders,
    "os.listdir": _refuse_folders,
    "os.scandir": _refuse_folders,
    "socket.__new__": _refuse_socket,
    "socket.bind": _refuse_address,
    "socket.connect": _refuse_address,
    "fcntl.fcntl": _refuse_fcntl,
    "ctypes.dlsym": _refuse_function,
    "resource.setrlimit": _refuse_limit,
}


def _audit(event, arguments):
    if event in _REFUSALS:
        _REFUSALS[event](*arguments)


class _Stat:
    """`os.stat` raises no audit event. This is no function, as one would become a method in a class."""

    real = os.stat

    def __call__(self, path, **options):
        _refuse_folders(path)
        return self.real(path, **options)


class _Datagrams(socket.socket):
    """A datagram must fit the sender's buffer. One that does not fit the receiver's is refused at once."""

    peer = None
    longest, room = 2048, 4096

    def setsockopt(self, level, option, value):
        if option == socket.SO_SNDBUF:
            self.longest = value
        elif option == socket.SO_RCVBUF:
            self.room = value
            # Linux charges the sender for what waits, and doubles the figure.
            socket.socket.setsockopt(self.peer, level, socket.SO_SNDBUF, value // 2)

    def send(self, data, flags=0):
        return self.sendmsg([data], (), flags)

    def sendmsg(self, buffers, rights=(), flags=0):
        size = sum(map(len, buffers))
        if size > self.longest:
            raise _error(errno.EMSGSIZE)
        try:
            if size <= self.peer.room:
                return super().sendmsg(buffers, rights, flags | socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
        raise _error(errno.ENOBUFS)


def _socketpair(family=socket.AF_UNIX, type=socket.SOCK_STREAM, proto=0, real=socket.socketpair):
    _refuse_socket(None, family, type, proto)
    ends = real(family, type, proto)
    if type != socket.SOCK_DGRAM:
        for end in ends:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192 // 2)
        return ends
    one, other = (_Datagrams(fileno=end.detach()) for end in ends)
    one.peer, other.peer = other, one
    for end in (one, other):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, end.room)
    return one, other


def _boot_session():
    """Each network namespace is a machine of its own."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read(23)}-{os.stat('/proc/self/ns/net').st_ino:012X}".encode()


def _sysctlbyname(name, text, size, new, new_size, session=_boot_session()):  # noqa: B008
    if name != b"kern.bootsessionuuid" or size._obj.value <= len(session):
        return -1
    text.value = session
    return 0


_remove_names()
_uname = os.uname_result(("Darwin", *os.uname()[1:]))
os.uname = lambda: _uname
os.stat = _Stat()
for _able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
    _able.add(os.stat)
select.PIPE_BUF = 512
socket.socketpair = _socketpair
ctypes.CDLL.sysctlbyname = staticmethod(_sysctlbyname)
sys.addaudithook(_audit)
