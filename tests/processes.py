"""Runs a script in several real processes that `jax.distributed` joins over loopback."""

import concurrent.futures
import ipaddress
import os
import pathlib
import signal
import socket
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[1]

# The alarm ends a stuck process even if the test that started it is gone.
_BOOTSTRAP = """
import runpy, signal, socket, sys
_, timeout, rename, address, count, rank, *sys.argv = sys.argv
signal.alarm(int(timeout))
if rename == "True":
    socket.sethostname("127.0.0.1")
import jax
jax.distributed.initialize(
    address, int(count), int(rank),
    cluster_detection_method="deactivate", coordinator_bind_address=address,
)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_processes(script, count, *args, timeout=300, killed=None):
    """Runs `script` with `args` in `count` processes, and returns what each printed, by rank.

    The script starts with `jax.distributed` initialized and one CPU device to a process. That of
    the rank `killed` must end by a signal.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # Gloo listens where the host name points. If that is not loopback, use a private host name.
    rename = not host_name_is_loopback()
    prefix = ["unshare", "--map-root-user", "--uts"] if rename else []

    def start(rank):
        arguments = map(str, (timeout, rename, address, count, rank, script, *args))
        command = [*prefix, sys.executable, "-c", _BOOTSTRAP, *arguments]
        environment, pipe = worker_environment(), subprocess.PIPE
        return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True)

    def has_failed(process):
        is_to_die = processes.index(process) == killed
        return process.returncode != (-signal.SIGKILL if is_to_die else 0)

    def finish(process):
        output = process.communicate()
        if has_failed(process):  # The others would wait for it.
            for other in processes:
                other.kill()
        return output

    processes = [start(rank) for rank in range(count)]
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        outputs = list(pool.map(finish, processes))
    assert not any(map(has_failed, processes)), "\n".join(
        f"Process {rank} ended with {process.returncode}:\n{out}{err}"
        for rank, (process, (out, err)) in enumerate(zip(processes, outputs, strict=True))
    )
    return [out for out, _ in outputs]


def worker_environment():
    """One CPU device to a process, this checkout on the path, and no proxy between workers."""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    return environment


def host_name_is_loopback():
    try:
        found = socket.getaddrinfo(socket.gethostname(), None)
    except socket.gaierror:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
