"""A whole step of a recommender under decayed Adagrad, with lazy rows and with dense ones."""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import hardware, time_in_turn

import optix_ops as ox

WIDTH, BATCH = 32, 1024


def loss(params: optax.Params, batch: tuple[jax.Array, ...]) -> jax.Array:
    users, items, ratings = batch
    guesses = (params["users"][users] * params["items"][items]).sum(1) + params["bias"]
    return jnp.mean((guesses - ratings) ** 2)


def stepper(rows: int, lazy: bool) -> Callable[[], object]:
    rng = np.random.default_rng(0)
    tx, grad = ox.decayed_adagrad(0.01, lazy=lazy), (ox.sparse_grad if lazy else jax.grad)(loss)
    params = {name: jnp.full((rows, WIDTH), 0.1, np.float32) for name in ("users", "items")}
    params["bias"] = jnp.zeros(())
    batches = [
        jax.device_put((*rng.integers(rows, size=(2, BATCH)), rng.random(BATCH, np.float32)))
        for _ in range(64)
    ]

    @jax.jit(donate_argnums=0)
    def step(run: tuple, batch: tuple[jax.Array, ...]) -> tuple:
        params, state = run
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    run = params, tx.init(params)

    def next_step() -> object:
        nonlocal run
        run = step(run, batches[rng.integers(len(batches))])
        return run

    return next_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    rows = parser.parse_args().rows
    rivals = {
        "dense": stepper(rows, False),
        "lazy": stepper(rows, True),
        "large": stepper(10 * rows, True),
    }
    dense, lazy, large = time_in_turn(rivals).values()
    print(hardware())
    print(
        f"{rows:,} rows: dense {dense * 1e3:.1f} ms, lazy {lazy * 1e3:.2f} ms ({dense / lazy:.0f}x)"
    )
    print(f"{10 * rows:,} rows: lazy {large * 1e3:.2f} ms ({large / lazy:.2f} times as long)")


if __name__ == "__main__":
    main()
