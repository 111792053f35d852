"""The gradient of `ragged.attention`, against JAX's attention on the padded batch."""

import argparse
import functools

import jax
import numpy as np
from timing import hardware, time_in_turn

import optix_ops as ox


def ragged_loss(values: list[jax.Array], lengths: tuple, causal: bool) -> jax.Array:
    q, k, v = (ox.ragged.Ragged(x, lengths) for x in values)
    return (ox.ragged.attention(q, k, v, causal=causal).values ** 2).sum()


def padded_loss(values: list[jax.Array], lengths: jax.Array, causal: bool) -> jax.Array:
    sizes = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    return (jax.nn.dot_product_attention(*values, is_causal=causal, **sizes) ** 2).sum()


def compare(
    name: str, lengths: np.ndarray, row: tuple[int, int], causal: bool, rounds: int
) -> None:
    rng = np.random.default_rng(0)
    xs = [
        ox.ragged.pack([rng.standard_normal((n, *row), np.float32) for n in lengths]) for _ in "qkv"
    ]
    arguments = {
        ragged_loss: ([x.values for x in xs], xs[0].lengths),
        padded_loss: ([ox.ragged.to_padded(x)[0] for x in xs], lengths),
    }
    calls, megabytes = {}, []
    for loss, on_host in arguments.items():
        args = jax.device_put(on_host)
        compiled = jax.jit(jax.grad(functools.partial(loss, causal=causal))).lower(*args).compile()
        calls[loss.__name__] = functools.partial(compiled, *args)
        megabytes.append(compiled.memory_analysis().temp_size_in_bytes / 1e6)
    ours, padded = time_in_turn(calls, rounds).values()
    print(
        f"| {name} | {'yes' if causal else 'no'} | {padded * 1e3:,.0f} ms | {padded / ours:.2f} "
        f"| {megabytes[0]:,.0f} and {megabytes[1]:,.0f} MB |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    long_tailed = np.random.default_rng(0).lognormal(3.7, 1.0, 64).astype(np.int32).clip(1, 512)
    long_tailed[0] = 512
    cases = {f"64 log-normal, mean {long_tailed.mean():.0f}, up to 512": long_tailed}
    for count, length in ((128, 32), (32, 128), (16, 300), (8, 512), (1, 4096)):
        cases[f"{count} of {length:,}"] = np.full(count, length, np.int32)
    print(hardware())
    print("| Lengths | Causal | Padded | Times as fast | Temporaries: ours and padded |")
    for name, lengths in cases.items():
        for causal in (False, True):
            compare(name, lengths, (args.heads, args.width), causal, args.rounds)


if __name__ == "__main__":
    main()
