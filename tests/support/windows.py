"""Windows, imitated on Linux: without Unix's names, and with Windows' rules for files that are open or mapped.

The libraries have Windows code of their own, so they are imported first. Put `SITE` on the PYTHONPATH of a new
interpreter, as `environment` does.
"""

import builtins
import ctypes
import errno
import io
import mmap
import multiprocessing
import multiprocessing.popen_spawn_posix
import multiprocessing.reduction
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

_fork = os.fork
SITE = Path(__file__).with_name("windows_site")
_UNIX_ONLY = {
    os: (
        *("fork", "forkpty", "register_at_fork", "killpg", "setsid", "nice", "getuid", "geteuid", "statvfs", "sysconf"),
        *("pread", "pwrite", "preadv", "pwritev", "sendfile", "fdatasync", "posix_fallocate", "posix_fadvise", "lockf"),
        *("memfd_create", "sched_getaffinity", "O_DSYNC", "O_SYNC", "O_DIRECTORY"),
    ),
    signal: ("SIGKILL", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGCHLD", "SIGPIPE", "SIGQUIT", "alarm"),
    mmap: ("MAP_SHARED", "MAP_PRIVATE", "MAP_POPULATE", "MADV_HUGEPAGE", "PROT_READ", "PROT_WRITE"),
    socket: ("AF_UNIX",),
    multiprocessing.reduction: ("sendfds", "recvfds"),
}


def environment():
    paths = [str(SITE), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def _is_open(path):
    """Whether this process has the file, or one in the folder, open."""
    path = os.path.realpath(path)
    opened = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            opened.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return any(each == path or each.startswith(path + os.sep) for each in opened)


def _in_use(path):
    error = PermissionError(errno.EACCES, "The file is being used by another process", os.fspath(path))
    error.winerror = 32
    return error


def _refusing_open_files(change, replaces=True):
    def strict(*paths, **options):
        # These two run their Unix code here, which removes a file before closing it.
        callers = sys._getframe(1).f_globals["__name__"], sys._getframe(2).f_globals["__name__"]
        for path in [] if any(name.startswith(("filelock", "tempfile")) for name in callers) else paths:
            if _is_open(path):
                raise _in_use(path)
        if not replaces and os.path.lexists(paths[1]):
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists", paths[1])
        return change(*paths, **options)

    return strict


def _restrict_files():
    os.replace = _refusing_open_files(os.replace)
    os.rename = _refusing_open_files(os.rename, replaces=False)
    os.unlink = os.remove = _refusing_open_files(os.unlink)
    shutil._use_fd_functions = shutil._USE_CP_SENDFILE = False
    open_descriptor = os.open
    open_file = builtins.open
    named = tempfile.NamedTemporaryFile
    exclusive = set()

    def no_folders(path, *args, **options):
        if os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Permission denied", os.fspath(path))
        return open_descriptor(path, *args, **options)

    def temporary_file(*args, **options):
        file = named(*args, **options)
        exclusive.update([file.name] if options.get("delete", True) else [])
        return file

    def not_twice(file, *args, **options):
        if isinstance(file, str | Path) and str(file) in exclusive:
            raise _in_use(file)
        return open_file(file, *args, **options)

    tempfile._O_TMPFILE_WORKS = False
    os.open = no_folders
    builtins.open = not_twice
    tempfile.NamedTemporaryFile = temporary_file


def start_quickly(module):
    """Stands in for `start_interpreter`: a worker behind the same two pipes, without ten seconds of imports."""
    from sentence_transformers.accelerated.encoding.engines import channels

    (source, to_worker) = os.pipe()
    (from_worker, sink) = os.pipe()
    if (pid := _fork()) == 0:
        os.close(to_worker)
        sys.modules[module].main([source, sink])
        os._exit(0)
    os.close(source)
    os.close(sink)
    process = mock.Mock(pid=pid, terminate=lambda: os.kill(pid, signal.SIGTERM))
    process.poll = lambda: 1 if os.waitpid(pid, os.WNOHANG)[0] else None
    return process, channels.StreamChannel(io.FileIO(from_worker, "r"), io.FileIO(to_worker, "w"))


def install():
    with mock.patch.dict(os.environ, SENTENCE_TRANSFORMERS_ACCELERATED="0"):
        import sentence_transformers
        import torch.distributed
    assert not hasattr(sentence_transformers, "accelerated")
    for module, names in _UNIX_ONLY.items():
        for name in names:
            vars(module).pop(name, None)
    del torch.distributed.HashStore
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
    multiprocessing.set_start_method("spawn", force=True)
    _restrict_files()
    start = subprocess.Popen.__init__
    load = ctypes.CDLL.__init__

    def without_descriptors(process, *args, **options):
        assert not options.get("pass_fds"), "pass_fds not supported on Windows."
        start(process, *args, **options)

    def by_name_only(library, name, *args, **options):
        if name is None:
            raise TypeError("argument of type 'NoneType' is not iterable")
        load(library, name, *args, **options)

    subprocess.Popen.__init__ = without_descriptors
    ctypes.CDLL.__init__ = by_name_only
    os.symlink = mock.Mock(side_effect=OSError("A required privilege is not held by the client"))
    mock.patch("platform.libc_ver", return_value=("", "")).start()
    import sentence_transformers.accelerated
