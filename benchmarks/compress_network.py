"""Bytes and time of a whole training step between two hosts, dense and at 99.9% sparsity.

The hosts are two processes in two network namespaces that this script makes, joins by a virtual
cable and removes. Bytes are read from the interface's own counter. It needs Linux, root, and `ip`
and `tc` from iproute2.
"""

import argparse
import contextlib
import itertools
import os
import pathlib
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from timing import hardware, time_in_turn

import optix_ops as ox

ADDRESSES = ("10.0.0.1", "10.0.0.2")
WIDTHS = (784, 2048, 2048, 10)
EXAMPLES_PER_WORKER = 64
STEPS_PER_TURN = 3
# At 100 Mbit/s the burst is smaller than a sparse message, so that one is held to the rate too.
LINKS = {
    "uncapped": "pfifo",
    "1 Gbit/s": "tbf rate 1gbit burst 256kb latency 50ms",
    "100 Mbit/s": "tbf rate 100mbit burst 16kb latency 50ms",
}


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def loss(params: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    x, labels = batch
    for kernel, bias in params[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    logits = x @ params[-1][0] + params[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def turn_of(
    tx: optax.GradientTransformation, grad: Callable[[Any, Any], Any], params: Any, batches: list
) -> Callable[[], Any]:
    """A function that trains on for one step on each of the batches."""

    def step(carry: Any, batch: Any) -> Any:
        params, state = carry
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=0)
    carry = jax.tree.map(jax.numpy.copy, params), tx.init(params)

    def turn() -> Any:
        nonlocal carry
        for batch in batches:
            carry = jax.block_until_ready(compiled(carry, batch))
        return carry

    return turn


def bytes_sent() -> int:
    return int(pathlib.Path("/sys/class/net/wire/statistics/tx_bytes").read_text())


def work(rank: int) -> None:
    signal.alarm(300)  # Ends this process if the other is lost.
    socket.sethostname(ADDRESSES[rank])  # Gloo listens where the host name points.
    coordinator = f"{ADDRESSES[0]}:7000"
    jax.distributed.initialize(
        coordinator,
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    mesh = jax.sharding.Mesh(jax.devices(), ("workers",))

    def place(spec: P, local: Any) -> Any:
        return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), local)

    rng = np.random.default_rng(0)
    params = [
        place(P(), (rng.standard_normal((m, n), np.float32) / m**0.5, np.zeros(n, np.float32)))
        for m, n in itertools.pairwise(WIDTHS)
    ]
    rng, size = np.random.default_rng(1 + rank), EXAMPLES_PER_WORKER
    batches = [
        place(P("workers"), (rng.random((size, 784), np.float32), rng.integers(10, size=size)))
        for _ in range(STEPS_PER_TURN)
    ]
    sparse = ox.dgc_momentum(0.001, momentum=0.9, workers=mesh)
    rivals = {
        "dense": turn_of(optax.sgd(0.001, momentum=0.9), jax.grad(loss), params, batches),
        "sparse": turn_of(sparse, ox.local_grad(loss, mesh), params, batches),
    }

    sent = {}
    for name, turn in rivals.items():
        turn()
        before = bytes_sent()
        for _ in range(3):
            turn()
        sent[name] = (bytes_sent() - before) / (3 * STEPS_PER_TURN)
    lines = [
        hardware(),
        f"Bytes a step: dense {sent['dense']:,.0f}, sparse {sent['sparse']:,.0f}, "
        f"{sent['dense'] / sent['sparse']:.0f}x fewer. "
        f"dgc_traffic predicts {ox.dgc_traffic(params, mesh).total_bytes(1):,}.",
        "link          dense ms  sparse ms  speed-up",
    ]
    for link, queue in LINKS.items():
        run(f"tc qdisc replace dev wire root {queue}")
        # Both processes must take the same number of steps, so a turn is one call.
        seconds = time_in_turn(rivals, rounds=3 if link == "100 Mbit/s" else 7, turn_seconds=0)
        dense, fast = (1e3 * seconds[name] / STEPS_PER_TURN for name in rivals)
        lines.append(f"{link:<12} {dense:>9.0f} {fast:>10.0f} {dense / fast:>8.2f}x")
    if rank == 0:
        print("\n".join(lines))


def main() -> None:
    if os.geteuid() != 0:
        raise SystemExit("Making network namespaces needs root.")
    names = [f"optix-ops-{os.getpid()}-{rank}" for rank in range(2)]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the clean-up runs.
    with contextlib.ExitStack() as cleanup:
        for name in names:
            run(f"ip netns add {name}")
            cleanup.callback(run, f"ip netns delete {name}")
        run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        workers = []
        for rank, name in enumerate(names):
            run(f"ip -n {name} address add {ADDRESSES[rank]}/24 dev wire")
            run(f"ip -n {name} link set wire up")
            run(f"ip -n {name} link set lo up")
            command = ["ip", "netns", "exec", name, "unshare", "--uts", sys.executable, __file__]
            workers.append(subprocess.Popen([*command, f"--rank={rank}"], env=environment))
            cleanup.callback(workers[-1].kill)
        if any(worker.wait() for worker in workers):
            raise SystemExit("A worker failed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    rank = parser.parse_args().rank
    if rank is None:
        main()
    else:
        work(rank)
