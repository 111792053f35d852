"""Trains a transformer on Python's language reference with AdamW, and counts the bytes it sends.

Every method gets the same starting weights and the same tokens. Each worker is a process:

    python examples/compress_language.py --processes 2 --plot chart.png
    python examples/compress_language.py --simulate 4        # 4 workers in this process instead

On real hosts, add --coordinator HOST:PORT --rank RANK, as for compress_workers.py.
"""

import argparse
import functools
import operator
import pathlib
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import compress_workers
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure

import optix_ops as ox

BYTES, WIDTH, HEADS, LAYERS, CONTEXT = 128, 64, 2, 2, 32
BATCH = 16  # Sequences in a step, of all workers together.
STEPS = 1500
REPORTS = 10  # How often the held-out loss is measured.
MIN_SIZE = 1024  # This model's matrices are smaller than the default.
# The arguments of ox.local_steps. DiLoCo's outer optimizer is that of its paper.
ROUNDS = {
    "local_steps": {"every": 4, "sparsity": 0.95, "outer": optax.sgd(3.0)},
    "DiLoCo": {"every": 50, "sparsity": 0.0, "outer": optax.sgd(0.7, 0.9, nesterov=True)},
}
# Each method's peak learning rate: the best of a few that were tried on another seed.
RATES = {"dense": 0.005, "local_steps": 0.002, "DiLoCo": 0.0025, "dgc_momentum": 1.0}
METHODS = tuple(RATES)

Run = tuple[optax.Params, optax.OptState]


def load_text(file: pathlib.Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Bytes to train on, and held-out sequences from every tenth block of the text."""
    # Some topics repeat others' paragraphs, which would then be on both sides.
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    text = file.read_text(encoding="utf-8") if file else "\n\n".join(paragraphs)
    data = np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)
    block = 32 * (CONTEXT + 1)
    blocks = data[: len(data) // block * block].reshape(-1, block)
    return np.delete(blocks, np.s_[::10], axis=0).ravel(), blocks[::10].reshape(-1, CONTEXT + 1)


def init(seed: int) -> optax.Params:
    rng = np.random.default_rng(seed)

    def matrix(rows: int, columns: int, scale: float = 1.0) -> np.ndarray:
        return rng.standard_normal((rows, columns), np.float32) * scale / rows**0.5

    def layer() -> dict[str, np.ndarray]:
        attention = {"qkv": matrix(WIDTH, 3 * WIDTH), "out": matrix(WIDTH, WIDTH, 0.5)}
        return attention | {"up": matrix(WIDTH, 4 * WIDTH), "down": matrix(4 * WIDTH, WIDTH, 0.5)}

    return {
        "bytes": matrix(BYTES, WIDTH, 2.0),
        "places": matrix(CONTEXT, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "gain": np.ones((1, 1, WIDTH), np.float32),
        "head": matrix(WIDTH, BYTES, 0.5),
    }


def loss(params: optax.Params, text: jax.Array) -> jax.Array:
    """Nats for each byte, of a causal transformer that predicts the next."""
    x = params["bytes"][text[:, :-1]] + params["places"][None]
    is_past = np.tri(CONTEXT, dtype=bool)[None, None]
    for layer in params["layers"]:
        qkv = (normalize(x) @ layer["qkv"]).reshape(len(x), CONTEXT, 3, HEADS, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        weights = jax.nn.softmax(jnp.where(is_past, q @ k.mT / q.shape[-1] ** 0.5, -1e9))
        x += (weights @ v).swapaxes(1, 2).reshape(x.shape) @ layer["out"]
        x += jax.nn.relu(normalize(x) @ layer["up"]) @ layer["down"]
    logits = (normalize(x) * params["gain"]) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


class Method(NamedTuple):
    start: Callable[[optax.Params], Run]
    step: Callable[[Run, jax.Array], Run]
    model: Callable[[Run], optax.Params]  # The parameters to evaluate.
    bytes_after: Callable[[int], int]  # What each worker has sent after so many steps.


def build(name: str, workers: Mesh | int, steps: int) -> Method:
    schedule = optax.warmup_cosine_decay_schedule(0.0, RATES[name], steps // 20, steps)
    # With so small a batch, dense training too does better with little momentum.
    momentum = 0.3 if name == "local_steps" else 0.6
    adamw = optax.adamw(schedule, b1=momentum, b2=0.99, weight_decay=0.1)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), adamw)
    if name in ROUNDS:
        settings = ROUNDS[name] | {"min_size": MIN_SIZE}
        tx = ox.local_steps(adamw, workers, **settings)
        grad = ox.local_grad(loss, workers, replicas=True)
        sizes = {key: settings[key] for key in ("every", "sparsity", "min_size")}
        bytes_after = ox.local_steps_traffic(init(0), workers, **sizes).total_bytes
    elif name == "dgc_momentum":
        sizes = {"sparsity": 0.998, "min_size": MIN_SIZE}
        tx = ox.dgc_momentum(schedule, 0.5, workers=workers, clip_norm=1.0, **sizes)
        grad = ox.local_grad(loss, workers)
        bytes_after = ox.dgc_traffic(init(0), workers, **sizes).total_bytes
    else:
        tx, grad = adamw, jax.grad(loss)
        bytes_after = functools.partial(
            operator.mul, ox.dgc_traffic(init(0), workers).dense_bytes_per_step
        )

    def start(params: optax.Params) -> Run:
        if name in ROUNDS:
            params = ox.replicate(params, workers)
        elif isinstance(workers, Mesh):
            params = jax.device_put(params, NamedSharding(workers, P()))
        return params, tx.init(params)

    def step(run: Run, text: jax.Array) -> Run:
        params, state = run
        updates, state = tx.update(grad(params, text), state, params)
        return optax.apply_updates(params, updates), state

    def model(run: Run) -> optax.Params:
        return jax.device_get(ox.shared_params(run[1], stale=True) if name in ROUNDS else run[0])

    return Method(start, jax.jit(step, donate_argnums=0), model, bytes_after)


def draw(text: np.ndarray, rng: np.random.Generator, workers: Mesh | int) -> jax.Array:
    """A batch of sequences. All processes draw the same, and each keeps its part."""
    batch = text[rng.integers(len(text) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT + 1)]
    if not isinstance(workers, Mesh):
        return jnp.asarray(batch)
    sharding = NamedSharding(workers, P("workers"))
    return jax.make_array_from_callback(batch.shape, sharding, batch.__getitem__)


def train(
    method: Method, workers: Mesh | int, data: tuple[np.ndarray, np.ndarray], steps: int, seed: int
) -> list[float]:
    """The held-out loss after each tenth of the steps."""
    run, rng, losses = method.start(init(seed)), np.random.default_rng(seed), []
    for _ in range(REPORTS):
        for _ in range(steps // REPORTS):
            run = jax.block_until_ready(method.step(run, draw(data[0], rng, workers)))
        model = method.model(run)
        if jax.process_index() == 0:
            losses.append(float(jax.jit(loss)(model, data[1])))
    return losses


def plot(curves: dict[str, tuple[np.ndarray, np.ndarray]], path: str) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, (sent, losses) in curves.items():
        axes.plot(sent / 1e6, losses.mean(axis=0), ".-", label=name)
        axes.fill_between(sent / 1e6, losses.min(axis=0), losses.max(axis=0), alpha=0.2)
    axes.set(xscale="log", xlabel="MB sent by each worker", ylabel="Held-out loss (nats a byte)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def compare(args: argparse.Namespace, workers: Mesh | int) -> None:
    data, curves = load_text(args.text), {}
    for name in args.methods:
        method = build(name, workers, args.steps)
        losses = np.array([train(method, workers, data, args.steps, s) for s in range(args.seeds)])
        ends = args.steps // REPORTS * np.arange(1, REPORTS + 1)
        curves[name] = np.array([method.bytes_after(int(end)) for end in ends]), losses
        if jax.process_index() == 0:
            print(
                f"{name:<13} loss {losses[:, -1].mean():.3f} {losses[:, -1].round(3)} "
                f"after {curves[name][0][-1] / 1e6:,.2f} MB a worker",
                flush=True,
            )
    if args.plot and jax.process_index() == 0:
        plot(curves, args.plot)


def main() -> None:
    parser = compress_workers.parser_for_processes(__doc__)
    parser.add_argument("--simulate", type=int, metavar="WORKERS")
    parser.add_argument("--text", type=pathlib.Path, help="a file to train on instead")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", help="where to save the chart")
    args = parser.parse_args()
    if args.simulate:
        compare(args, args.simulate)
    elif compress_workers.join_or_start_workers(parser, args):
        compare(args, Mesh(jax.devices(), ("workers",)))


if __name__ == "__main__":
    main()
