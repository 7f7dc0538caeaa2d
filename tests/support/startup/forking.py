"""Spares the tests' many processes the seconds that importing torch and Determined takes.

A server imports those libraries once, and nothing of unite. When one of `PROGRAMS` starts, or any
program with `-X forked`, it hands its arguments, variables and open files to a fork of the server.
It then stands in for that fork: it passes signals on, and ends with the fork's status.

A fork is not the child of the test, nor in its process group. So a test of a process's family, its
memory or its imports calls `leave_out`. `make test-all` uses no server.
A fork dies a moment after its stand-in is killed. To wait for that, read its output to the end.
"""

import atexit
import fcntl
import gc
import marshal
import os
import runpy
import signal
import site
import socket
import sys
from contextlib import contextmanager, suppress
from importlib import import_module

VARIABLE = "UNITE_TESTS_FORK_SERVER"
PROGRAMS = {
    *("unite", "unite.py", "det", "determined.cli"),
    *("determined.exec.launch", "determined.exec.harness", "torch.distributed.run"),
    *("determined.launch.torch_distributed", "determined.launch.wrap_rank"),
    *("determined.exec.pid_server", "determined.exec.pid_client"),
}
# Not timm or huggingface_hub, which read a test's variables as they are imported.
LIBRARIES = (
    *("torch._dynamo", "torch.distributed.run", "torch.utils.tensorboard", "torchvision"),
    *("determined.pytorch", "determined.cli.experiment", "matplotlib.figure"),
    *("scipy.ndimage", "scipy.stats", "optuna"),
)
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def serving(folder):
    """Run a server during the block, for the processes that inherit this one's variables."""
    import subprocess

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := os.path.join(folder, "socket"))
        listener.listen()
        command = [sys.executable, "-u", "-c", "import forking; forking.serve()"]
        with subprocess.Popen(command, stdin=listener, cwd=folder) as server:
            os.environ[VARIABLE] = address
            try:
                yield
            finally:
                del os.environ[VARIABLE]
                server.kill()


def leave_out(environment):
    """Make the processes that get `environment` start in the ordinary way."""
    environment.pop(VARIABLE, None)


def hand_over():
    """Have a fork run this process's program and never return, if the program is one for that."""
    words = sys.orig_argv[1:]
    words = words[1:] if words[:1] == ["-B"] else words  # which multiprocessing passes on
    asked = words[:2] == ["-X", "forked"]
    words = words[2:] if asked else words
    name = words[1] if words[:1] == ["-m"] else os.path.basename("".join(words[:1]))
    is_worker = words[::2] == ["-c", "--multiprocessing-fork"]
    if not (asked or is_worker or name in PROGRAMS):
        return
    files = [int(n) for n in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{n}")]
    lifeline, _ = os.pipe()
    server = socket.socket(socket.AF_UNIX)
    server.connect(os.environ[VARIABLE])
    socket.send_fds(server, [b"."], [lifeline, *files])
    request = (files, words, sys.orig_argv, sys.executable, dict(os.environ), os.getcwd())
    server.sendall(marshal.dumps(request))
    replies = server.makefile()
    fork = int(replies.readline())
    for number in SIGNALS:
        signal.signal(number, lambda number, _: _signal(fork, number))
    status = int(replies.readline())
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _signal(process, number):
    with suppress(ProcessLookupError):
        os.kill(process, number)


def serve():
    """Fork for each request on the socket that is standard input, until pytest has ended."""
    listener, parent = socket.socket(fileno=os.dup(0)), os.getppid()
    listener.settimeout(1)
    while os.getppid() == parent:
        try:
            client, _ = listener.accept()
        except TimeoutError:
            continue
        for name in LIBRARIES:  # only now, since many selections of tests start no process
            import_module(name)
        gc.freeze()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        with client:
            if not os.fork():
                try:
                    listener.close()
                    _supervise(client)
                finally:
                    os._exit(0)


def _supervise(client):
    _, (lifeline, *received), *_ = socket.recv_fds(client, 1, 250)
    files, *program = marshal.load(client.makefile("rb"))
    if fork := os.fork():
        client.sendall(b"%d\n" % fork)
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
        return
    os.close(client.detach())
    status = 1
    try:
        _take_files(lifeline, received, files)
        _take_environment(*program[1:])
        status = _run(program[0])
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.modules["threading"]._shutdown()
        atexit._run_exitfuncs()
        os._exit(status)


def _take_files(lifeline, received, numbers):
    """Give the files their numbers, and have the kernel kill this fork if its stand-in dies."""
    lifeline_copy, *copies = (
        fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1) for file in (lifeline, *received)
    )
    for file in (lifeline, *received):
        os.close(file)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)
    fcntl.fcntl(lifeline_copy, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline_copy, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_copy, fcntl.F_SETFL, os.O_ASYNC)


def _take_environment(original_words, python, variables, folder):
    """Start again as `python` would have, whose packages may differ from the server's."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.orig_argv, sys.executable, sys.is_fork = original_words, python, True
    standard = [p for p in sys.path if p.startswith(sys.base_prefix) and "site-packages" not in p]
    sys.path[:] = [*variables["PYTHONPATH"].split(os.pathsep), *standard]
    sys.meta_path[:] = [f for f in sys.meta_path if not f.__module__.startswith("__editable__")]
    del sys.modules["sitecustomize"]
    site.main()
    sys.modules["tempfile"].tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


def _run(words):
    """Run the program as Python's command line does, and return its exit status."""
    try:
        if words[0] == "-c":
            sys.path.insert(0, "")
            sys.argv = ["-c", *words[2:]]
            exec(words[1], vars(sys.modules["__main__"]))
        elif words[0] == "-m":
            sys.path.insert(0, os.getcwd())
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(words[0])))
            sys.argv = words
            runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    return 0
