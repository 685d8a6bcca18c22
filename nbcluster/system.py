"""Every call that only Linux has, each with a plain fallback for macOS."""

import contextlib
import errno
import fcntl
import gc
import mmap
import os
import re
import resource
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

LINUX = os.uname().sysname == "Linux"
CAN_PIN = hasattr(os, "sched_setaffinity")
_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR")
THREAD_VARIABLES = (*(f"{pool}_NUM_THREADS" for pool in _THREAD_POOLS), "VECLIB_MAXIMUM_THREADS")
_PR_SET_CHILD_SUBREAPER = 36
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
# Python has these only if it was built against a recent C library, which conda's is not.
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW, _F_SEAL_WRITE, _F_SEAL_FUTURE_WRITE = 1033, 2, 4, 8, 16
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_HUGE_PAGE = 2 * 1024 * 1024
_LEAST_HUGE = 4 * _HUGE_PAGE
_CORE_CLAIM = "nbcluster-core"
_DATAGRAM_ROOM = 256 * 1024


@cache
def _libc() -> Any:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def c_flusher() -> Callable[[None], object]:
    """C's `fflush`. Called with None, it empties what C code has printed into a buffer."""
    import ctypes

    flush: Callable[[None], object] = ctypes.CDLL(None).fflush  # Saving `errno` would double its cost.
    return flush


def collect_garbage_rarely() -> None:
    """For a process that runs no user code. Else it searches each burst of tasks for cycles many times."""
    gc.freeze()
    gc.set_threshold(20_000)


def allowed_cores() -> list[int]:
    if CAN_PIN:
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def pin(pid: int, cores: Iterable[int]) -> None:
    """Confine every thread of a process. Affinity is per thread, and threads keep their own."""
    if not CAN_PIN:
        return
    mask = set(cores)
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.sched_setaffinity(int(thread), mask)


def core_claims() -> set[tuple[int, int]]:
    """The core and the number of every claim that `claim_core` has made on this machine."""
    try:
        with open("/proc/net/unix", errors="replace") as file:
            found = re.findall(rf"@{_CORE_CLAIM}-(\d+)-(\d+)$", file.read(), re.MULTILINE)
    except OSError:
        return set()
    return {(int(core), int(number)) for core, number in found}


def claim_core(core: int, number: int) -> socket.socket | None:
    """Make a claim that lasts until the socket is closed. Raises FileExistsError if another has made it.

    It is only a name, on which nothing listens. Unlike a lock file it works between users and leaves nothing.
    """
    if not LINUX:
        return None
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0{_CORE_CLAIM}-{core}-{number}")
    except OSError as error:
        claim.close()
        if error.errno == errno.EADDRINUSE:
            raise FileExistsError(core, number) from None
        return None
    return claim


def anonymous_memory(pid: int) -> int:
    """A process's resident bytes, less mapped files and shared memory. 0 once it has ended."""
    import psutil

    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(info.rss - getattr(info, "shared", 0))


def reset_peak_memory() -> bool:
    """Have `peak_memory` count from now. False where the system cannot."""
    try:
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
    except OSError:
        return False
    return True


def peak_memory() -> int:
    """The most bytes that this process has had resident. 0 where the system does not tell."""
    (figures,) = _memory_figures(os.getpid(), "status", "VmHWM")
    return sum(figures)


def _memory_figures(pid: int, file_name: str, *names: str) -> list[list[int]]:
    """For each name, its bytes in each of the file's mappings."""
    try:
        with open(f"/proc/{pid}/{file_name}", errors="replace") as file:
            text = file.read()
    except OSError:
        text = ""
    return [[1024 * int(size) for size in re.findall(rf"\n{name}:\s+(\d+) kB", text)] for name in names]


def memory_charged_to_others(pid: int) -> int:
    """The part of `anonymous_memory` that is other processes' share of the pages that a fork left in common.

    It takes time in proportion to the process's size, and is 0 where the system does not tell.
    """
    whole, own = _memory_figures(pid, "smaps_rollup", "Anonymous", "Pss_Anon")
    if not own:  # Older kernels have no such sum.
        whole, own = _memory_figures(pid, "smaps", "Anonymous", "Pss")
    return sum(max(0, size - share) for size, share in zip(whole, own, strict=False))


def descendants(pid: int) -> list[int]:
    """The processes below one, without reading the whole process table where that can be avoided."""
    if not os.path.exists("/proc/thread-self/children"):
        import psutil

        try:
            return [child.pid for child in psutil.Process(pid).children(recursive=True)]
        except psutil.Error:
            return []
    found = [pid]
    for parent in found:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with contextlib.suppress(OSError), open(f"/proc/{parent}/task/{thread}/children") as file:
                    found.extend(map(int, file.read().split()))
    return found[1:]


def process_group(group: int) -> set[int]:
    """Its members. Empty if they cannot be listed, as when no descriptor is left."""
    members = set()
    with contextlib.suppress(OSError):
        for pid in _all_processes():
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == group:
                    members.add(pid)
    return members


def _all_processes() -> list[int]:
    if LINUX:
        return [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    import psutil

    return [pid for pid in psutil.pids() if pid]  # To `getpgid`, 0 means the caller.


def command_line(pid: int) -> list[str]:
    """Empty once it has ended."""
    if LINUX:
        try:
            with open(f"/proc/{pid}/cmdline", errors="replace") as file:
                return file.read().split("\0")[:-1]
        except OSError:
            return []
    import psutil

    try:
        return psutil.Process(pid).cmdline()
    except (psutil.Error, OSError):
        return []


def adopt_orphans() -> None:
    """Become the parent of descendants whose parent ends, so that `setsid` hides none of them."""
    if LINUX:
        _libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def datagram_pair() -> tuple[socket.socket, socket.socket]:
    """Sockets that keep messages apart. When they are full, macOS raises ENOBUFS, and `poll` cannot tell."""
    if LINUX:
        return socket.socketpair(type=socket.SOCK_SEQPACKET)
    ends = socket.socketpair(type=socket.SOCK_DGRAM)
    for end in ends:  # Left alone, they take 2 kB in a datagram and 4 kB in all.
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _DATAGRAM_ROOM)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _DATAGRAM_ROOM)
    return ends


def kill_group_on_close(read_end: int, group: int) -> None:
    """Have the system kill a process group once nothing can write to this pipe.

    Unlike a parent-death signal it covers subprocesses, and unlike a thread it needs no GIL. Where the
    system has no such call, a shell waits on the pipe. It is left an orphan, so that nobody has to reap it.
    """
    if LINUX:
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
        return
    import subprocess

    script = f"exec 3<&0; (read _ <&3; kill -s KILL -- -{group}) >/dev/null 2>&1 &"
    subprocess.run(["/bin/sh", "-c", script], stdin=read_end, start_new_session=True)


def birth(pid: int) -> str | None:
    """What tells a process from a later one with the same id; None once it has ended."""
    if LINUX:
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
        except OSError:
            return None
        return None if not fields or fields[0] in b"ZX" else fields[19].decode()
    import psutil

    try:
        process = psutil.Process(pid)
        # The hash covers its start. `create_time` would change whenever the clock is set.
        return None if process.status() == psutil.STATUS_ZOMBIE else str(hash(process))
    except psutil.Error:
        return None


def _boot_session() -> str:
    """macOS's name for the time since it last started. Empty on any other system."""
    import ctypes

    text = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(text))
    if read := getattr(_libc(), "sysctlbyname", None):
        read(b"kern.bootsessionuuid", text, ctypes.byref(size), None, ctypes.c_size_t(0))
    return text.value.decode()


@cache
def machine_id() -> str:
    """Equal for two processes only if they see the same process ids and the same network."""
    try:
        namespaces = [str(os.stat(f"/proc/self/ns/{kind}").st_ino) for kind in ("pid", "net")]
    except OSError:
        namespaces = []
    return ":".join([boot_id(), *namespaces])


def boot_id() -> str:
    """It changes when the machine starts again."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return _boot_session() or socket.gethostname()  # A Mac's name changes with its network.


def _memfd_create() -> int:
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    if hasattr(os, "memfd_create"):
        return os.memfd_create("nbcluster", flags)
    import ctypes

    number = _MEMFD_CREATE.get(os.uname().machine) if LINUX else None
    if number is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    fd: int = _libc().syscall(ctypes.c_long(number), b"nbcluster", ctypes.c_long(flags))
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


@cache
def has_memory_files() -> bool:
    try:
        os.close(_memfd_create())
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.EPERM)  # Any other is a passing shortage.
    return True


def memory_file() -> int:
    """A nameless file that ends with its last holder. /dev/shm's size does not cap it.

    It is in memory if the system `has_memory_files`, and otherwise in the temporary folder.
    """
    if has_memory_files():
        return _memfd_create()
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def use_huge_pages(fd: int, size: int) -> None:
    """Before a memory file is filled: on huge pages, writing, mapping and freeing it take half the time.

    Only a collapse gives them under the usual settings. Before Linux 6.1 it fails, and does no harm.
    """
    whole = size - size % _HUGE_PAGE
    if not LINUX or whole < _LEAST_HUGE:
        return
    import ctypes

    os.ftruncate(fd, size)
    for offset in range(0, whole, _HUGE_PAGE):
        os.pwrite(fd, b"\0", offset)  # A range without any page is not collapsed.
    with mmap.mmap(-1, whole + _HUGE_PAGE, flags=mmap.MAP_PRIVATE) as room:
        start = ctypes.addressof(ctypes.c_char.from_buffer(room))
        start += -start % _HUGE_PAGE
        if _libc().mmap(start, whole, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) == start:
            _libc().madvise(start, whole, _MADV_COLLAPSE)


def has_loaded_cuda() -> bool:
    """Whether this process has loaded NVIDIA's driver, without which it can hold no GPU memory."""
    import ctypes

    try:
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def seal(fd: int, against_others: bool = False) -> None:
    """With `against_others`, a mapping that exists already can still change the file."""
    if has_memory_files():
        writing = _F_SEAL_FUTURE_WRITE if against_others else _F_SEAL_WRITE
        fcntl.fcntl(fd, _F_ADD_SEALS, writing | _F_SEAL_GROW | _F_SEAL_SHRINK)


@cache
def can_seal_against_others() -> bool:
    """Before Linux 5.5, such a file could not be mapped copy-on-write."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return LINUX and release >= (5, 5) and has_memory_files() and os.path.isdir("/proc/self/fd")


def _map(fd: int, flags: int) -> memoryview:
    """An `mmap` object would hold a descriptor for as long as the value lives.

    It starts on the border of a huge page, or else the file's huge pages would be mapped in small pieces.
    """
    import ctypes
    import weakref

    size, libc, failed = os.fstat(fd).st_size, _libc(), ctypes.c_void_p(-1).value
    slack = _HUGE_PAGE if size >= _LEAST_HUGE else 0  # A process can have only so many mappings.
    room = libc.mmap(None, size + slack, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
    address = room + (slack and -room % slack)
    if room == failed or libc.mmap(address, size, _READ_WRITE, flags | _MAP_FIXED, fd, 0) == failed:
        number = ctypes.get_errno()
        libc.munmap(room, size + slack)
        raise OSError(number, f"cannot map {size} bytes: {os.strerror(number)}")
    # ctypes keeps one array type for each length for ever, so lengths are rounded to a power of two.
    pages = (ctypes.c_char * (1 << size.bit_length())).from_address(address)
    weakref.finalize(pages, libc.munmap, room, size + slack).atexit = False
    return memoryview(pages).cast("B")[:size]


def map_private(fd: int) -> memoryview:
    """Map a file copy-on-write."""
    return _map(fd, mmap.MAP_PRIVATE)


def map_shared(fd: int) -> memoryview:
    return _map(fd, mmap.MAP_SHARED)


def unmap_pages(shared: memoryview) -> None:
    """The file keeps them, and the next access maps them again."""
    import ctypes

    _libc().madvise(ctypes.addressof(ctypes.c_char.from_buffer(shared)), len(shared), mmap.MADV_DONTNEED)


def raise_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    while wanted > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            break
        except (ValueError, OSError):
            wanted //= 2  # macOS refuses more than a limit of its own, which `hard` does not show.
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def python_command(module: str, *arguments: str) -> list[str]:
    """Run `module.main()` with this interpreter and this nbcluster, whatever the working directory holds."""
    import_root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    boot = (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"sys.path += {{{import_root!r}}} - {{*sys.path}}; from {module} import main; main()"
    )
    return [sys.executable, "-c", boot, *arguments]


def private_directory() -> str:
    """A new folder that only this user can enter, with a path short enough to hold Unix sockets."""
    import tempfile

    is_short = len(os.fsencode(tempfile.gettempdir())) < 50
    return tempfile.mkdtemp(prefix="nbcluster-", dir=None if is_short else "/tmp")


def files_being_written(pid: int) -> set[str]:
    """The real paths of the files that a process has open for writing."""
    import psutil

    try:
        return {each.path for each in psutil.Process(pid).open_files() if getattr(each, "mode", "w") != "r"}
    except (psutil.Error, OSError):
        return set()


class FolderWatch:
    """Tells whether anything in some folders may have changed. Without inotify, it always may have."""

    _CHANGES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200 | 0x400 | 0x800

    def __init__(self) -> None:
        self._fd: int = _libc().inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK) if LINUX else -1

    def add(self, folder: str) -> None:
        if self._fd >= 0 and _libc().inotify_add_watch(self._fd, os.fsencode(folder), self._CHANGES) < 0:
            self.close()

    def has_fired(self) -> bool:
        poll, fd = select.poll(), self._fd
        if fd >= 0:
            poll.register(fd, select.POLLIN)
        return fd < 0 or bool(poll.poll(0))

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:  # Closing one takes several milliseconds.
            threading.Thread(target=os.close, args=(fd,), name="nbcluster-unwatch", daemon=True).start()
