"""The job of examples/private_sentences.py without privacy, beside Opacus, and with LoRA.

FOLDER is as for that example. The part "opacus" needs opacus and transformers.
"""

import argparse
import functools
import itertools
import pathlib
import sys
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax
from timing import hardware, time_in_turn

import optix_ops as ox

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import bert
import private_sentences as example

LABELS, BATCH_SIZE = ["0", "1"], 512
PLAIN_BATCH_SIZE, PLAIN_LEARNING_RATE = 64, 1e-4
# The tokens, the lengths and the labels of some sentences.
Padded = tuple[np.ndarray, np.ndarray, np.ndarray]


def sentences(model: bert.Bert, folder: pathlib.Path, name: str) -> example.Sentences:
    texts, labels = example.read(example.find(folder, name), LABELS, None)
    return example.Sentences(model.tokenize(texts), labels)


def make_plan(data: example.Sentences) -> ox.PrivacyPlan:
    return ox.PrivacyPlan(
        epsilon=8.0,
        delta=1e-5,
        num_examples=len(data.labels),
        batch_size=BATCH_SIZE,
        epochs=1,
        clip_norm=1.0,
        metrics={"loss": (0, example.LARGEST_LOSS)},
    )


def padded(data: example.Sentences, rows: np.ndarray, width: int) -> Padded:
    tokens = [data.tokens[i] for i in rows]
    filled = [ids + [0] * (width - len(ids)) for ids in tokens]
    return np.array(filled), np.array(list(map(len, tokens))), data.labels[rows]


def by_size(data: example.Sentences, rows: np.ndarray) -> dict[int, np.ndarray]:
    """`rows`, by the first of 8, 16, 32 and so on that holds each."""
    sizes = np.array([max(8, 1 << (len(data.tokens[i]) - 1).bit_length()) for i in rows])
    return {int(size): rows[sizes == size] for size in np.unique(sizes)}


def plain_step(model: bert.Bert, params: bert.Params, tx: optax.GradientTransformation) -> tuple:
    """The trained leaves, and a step on a list of padded pieces."""
    flags = example.is_trained(params)
    frozen = {name: x for name, x in params.items() if not flags[name]}

    def loss(trained: bert.Params, frozen: bert.Params, pieces: list[Padded]) -> jax.Array:
        each = [
            optax.softmax_cross_entropy_with_integer_labels(model.logits(trained | frozen, *x), y)
            for *x, y in pieces
        ]
        return jax.numpy.concatenate(each).mean()

    @jax.jit
    def step(
        frozen: bert.Params, trained: bert.Params, state: optax.OptState, pieces: list[Padded]
    ) -> tuple[bert.Params, optax.OptState]:
        updates, state = tx.update(jax.grad(loss)(trained, frozen, pieces), state, trained)
        return optax.apply_updates(trained, updates), state

    return {name: x for name, x in params.items() if flags[name]}, functools.partial(step, frozen)


def without_privacy(folder: pathlib.Path, rounds: int) -> None:
    """One epoch, in batches that each have one size."""
    model, params = bert.load(bert.MINI_LM, LABELS)
    data, random = sentences(model, folder, "train"), np.random.default_rng(0)
    batches = [
        padded(data, rows[start : start + PLAIN_BATCH_SIZE], size)
        for size, rows in by_size(data, random.permutation(len(data.labels))).items()
        for start in range(0, len(rows) - PLAIN_BATCH_SIZE + 1, PLAIN_BATCH_SIZE)
    ]
    tx = example.optimizer(PLAIN_LEARNING_RATE, len(batches))
    trained, step = plain_step(model, params, tx)
    state = tx.init(trained)
    for i in random.permutation(len(batches)):
        trained, state = jax.block_until_ready(step(trained, state, [batches[i]]))
    accuracy = example.accuracy(model, params | trained, sentences(model, folder, "dev"))
    print(f"Without privacy: {accuracy:.2%}")


def our_steps(model: bert.Bert, params: bert.Params, data: example.Sentences) -> Iterator[object]:
    """The example's run, a step at a time."""
    plan = make_plan(data)
    init, step = example.private_step(model, plan, example.LEARNING_RATE)
    state = init(params)
    for batch in plan.load(data, state):
        params, state = step(params, state, batch)
        yield jax.block_until_ready(state)


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def beside_opacus(folder: pathlib.Path, rounds: int) -> None:
    import private_finetune_opacus as rival

    model, params = bert.load(bert.MINI_LM, LABELS)
    data = sentences(model, folder, "train")
    trials = {}
    for way in itertools.product(("ghost", "hooks"), (8, 16, 64)):
        trials[way] = rival.seconds_an_example(bert.MINI_LM, data, *way)
        print(f"Opacus, {way[0]}, {way[1]} at once: {1e3 * trials[way]:.0f} ms an example")
    theirs = rival.steps(bert.MINI_LM, data, BATCH_SIZE, *min(trials, key=trials.get))
    runs = {"optix_ops": our_steps(model, params, data), "Opacus": theirs}
    times = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(rounds + 1), runs.items()):
        times[name].append(seconds_of(functools.partial(next, run)))
    steps, jobs = make_plan(data).steps, {}
    for name, (first, *later) in times.items():
        jobs[name] = first + (steps - 1) * np.mean(later)
        print(f"{name}: first step {first:.0f} s, then {np.mean(later):.1f} s", end="")
        print(f", so {jobs[name] / 60:.1f} minutes for {steps} steps")
    print(f"The job takes {jobs['optix_ops'] / jobs['Opacus']:.2f} of Opacus's time")


def with_lora(folder: pathlib.Path, rounds: int) -> None:
    """All rivals take the same sentences again and again."""
    model, params = bert.load(bert.MINI_LM, LABELS, lora_rank=16)
    random = np.random.default_rng(0)
    params = {
        name: x if x.any() else 0.01 * np.float32(random.normal(size=x.shape))
        for name, x in params.items()
    }
    data = sentences(model, folder, "train")
    plan = make_plan(data)
    init, private = example.private_step(model, plan, example.LORA_LEARNING_RATE)
    state = init(params)
    batch = plan.load(data, state)[0]
    (tokens, labels), mask = ox.reveal((batch.data, batch.mask))
    rows = zip(tokens.values[mask], tokens.lengths[0][mask], strict=True)
    sample = example.Sentences([ids[:n].tolist() for ids, [n] in rows], labels[mask])
    everyone = np.arange(mask.sum())

    tx = example.optimizer(example.LORA_LEARNING_RATE, plan.steps)
    trained, plain = plain_step(model, params, tx)
    plain = functools.partial(plain, trained, tx.init(trained))
    longest = [padded(sample, everyone, max(map(len, sample.tokens)))]
    sized = [padded(sample, rows, size) for size, rows in by_size(sample, everyone).items()]
    rivals = {
        # Copied, since the step takes over its arguments.
        "private": lambda: private(*jax.tree.map(jax.numpy.array, (params, state)), batch),
        "plain, padded to the longest": lambda: plain(longest),
        "plain, in the same sizes": lambda: plain(sized),
    }
    seconds = time_in_turn(rivals, rounds)
    for name, x in seconds.items():
        print(f"LoRA, {name}: {x:.1f} s. The private step takes {seconds['private'] / x:.2f} of it")


def main() -> None:
    parts = {"plain": without_privacy, "opacus": beside_opacus, "lora": with_lora}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    print(hardware())
    for part in args.parts:
        parts[part](args.folder, args.rounds)


if __name__ == "__main__":
    main()
