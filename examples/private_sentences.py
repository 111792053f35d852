"""Privately fine-tunes a pretrained encoder to classify the sentences in a folder.

FOLDER holds train.tsv or train.csv, in UTF-8, with a header and two columns: "label" and the text.
Each of its rows is protected. If FOLDER also holds dev.tsv or dev.csv, that is taken to be public,
and the accuracy on it is shown. OUTPUT gets the model, the ledger and the privacy statement.
It needs the extra `pretrained`.
"""

import argparse
import csv
import pathlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import bert
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from tqdm import tqdm

import optix_ops as ox

LEARNING_RATE, LORA_LEARNING_RATE = 1.5e-3, 1e-2
# The head starts from zero, and the encoder learns nothing until it has grown.
HEAD_LEARNING_RATE = 1e-2
WARM_UP = 0.08
# The loss of a guess between two labels is 0.69. Those above this count as this in the progress.
LARGEST_LOSS = 3.0


class Sentences(NamedTuple):
    tokens: list[list[int]]
    labels: np.ndarray


Step = Callable[[bert.Params, optax.OptState, ox.Batch], tuple[bert.Params, optax.OptState]]


def find(folder: pathlib.Path, name: str) -> pathlib.Path | None:
    paths = sorted(folder.glob("*"), reverse=True)
    return next((x for x in paths if x.name.lower() in (f"{name}.tsv", f"{name}.csv")), None)


def read(
    path: pathlib.Path, labels: Sequence[str], column: str | None
) -> tuple[list[str], np.ndarray]:
    """The sentences, and the place of each one's label among `labels`."""
    # A stray quote in a TSV must not swallow the rows after it. And "null" and "NA" are text.
    is_tsv = path.suffix.lower() == ".tsv"
    dialect = {"sep": "\t", "quoting": csv.QUOTE_NONE} if is_tsv else {}
    expected = (
        f"{path} must be in UTF-8, parted by {'tabs' if is_tsv else 'commas'}, and start with a "
        'header that has "label" and a column of text'
    )
    try:
        table = pd.read_csv(path, header=None, dtype=str, na_filter=False, **dialect)
    except ValueError as error:
        raise SystemExit(f"{expected}. {error}") from None
    table = table.map(str.strip).replace(r'^"([^"]*)"$', r"\1", regex=True)
    names = table.iloc[0].str.lower().tolist()
    texts = [name for name in names if name not in ("label", "") and column in (None, name)]
    texts = [name for name in texts if name in ("sentence", "text")] or texts
    if names.count("label") != 1 or len(texts) != 1:
        raise SystemExit(f"{expected}, got {names}. Of several, choose one with --column.")

    rows = table.iloc[1:][(table.iloc[1:] != "").any(axis=1)]
    if rows.empty:
        raise SystemExit(f"{path} has no rows below its header.")
    # A spreadsheet may write the label 1 as 1.0.
    places = {f"{x}.0": i for i, x in enumerate(labels)} | {x: i for i, x in enumerate(labels)}
    sentences, found = rows[names.index(texts[0])], rows[names.index("label")]
    for row, sentence, label in zip(rows.index, sentences, found, strict=True):
        if label not in places:
            raise SystemExit(f"{path}, row {row}: the label {label!r} is not in --labels {labels}.")
        if not sentence:
            raise SystemExit(f"{path}, row {row}: there is no text.")
    return sentences.tolist(), found.map(places).to_numpy()


def is_trained(params: bert.Params) -> dict[str, bool]:
    """The head, and LoRA or else the layers. Few steps would give the embeddings mostly noise."""
    has_lora = any(".lora_" in name for name in params)
    return {
        name: name.startswith("head.") or (".lora_" if has_lora else "encoder.") in name
        for name in params
    }


def optimizer(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Adam, with a short warm-up and then a linear decay."""

    def share(step: jax.Array) -> jax.Array:
        rising, falling = (step + 1) / (WARM_UP * steps + 1), (1 - step / steps) / (1 - WARM_UP)
        return jnp.minimum(rising, falling)

    def adam(peak: float) -> optax.GradientTransformation:
        return optax.adam(lambda step: peak * share(step))

    return optax.partition(
        {True: adam(HEAD_LEARNING_RATE), False: adam(learning_rate)},
        lambda params: {name: name.startswith("head.") for name in params},
    )


def loss_of(model: bert.Bert) -> Callable[[bert.Params, Sentences], jax.Array]:
    def loss(params: bert.Params, batch: Sentences) -> jax.Array:
        tokens, (lengths,) = ox.ragged.to_padded(batch.tokens)
        logits = model.logits(params, tokens, lengths)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()

    return loss


def private_step(
    model: bert.Bert, plan: ox.PrivacyPlan, learning_rate: float
) -> tuple[optax.TransformInitFn, Step]:
    tx = plan.optimizer(optimizer(learning_rate, plan.steps), wrt=is_trained)
    grad = plan.clipped_grad(loss_of(model), wrt=is_trained)

    @jax.jit(donate_argnums=(0, 1))
    def step(
        params: bert.Params, state: optax.OptState, batch: ox.Batch
    ) -> tuple[bert.Params, optax.OptState]:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return tx.init, step


def for_loading(data: Sentences) -> Sentences:
    """`plan.load` takes the lists as they are, unless by chance all have one length."""
    is_even = len(set(map(len, data.tokens))) == 1
    return data._replace(tokens=ox.ragged.pack(data.tokens)) if is_even else data


def accuracy(model: bert.Bert, params: bert.Params, data: Sentences) -> float:
    tokens, (lengths,) = ox.ragged.to_padded(
        ox.ragged.pack(data.tokens), max_lengths=[max(map(len, data.tokens))]
    )

    @jax.jit
    def predict(params: bert.Params, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        def one(sentence: tuple[jax.Array, jax.Array]) -> jax.Array:
            return model.logits(params, sentence[0][None], sentence[1][None]).argmax()

        return jax.lax.map(one, (tokens, lengths), batch_size=32)

    return float(np.mean(predict(params, tokens, lengths) == data.labels))


def main() -> None:
    args = parse_arguments()
    train_path, dev_path = find(args.folder, "train"), find(args.folder, "dev")
    if train_path is None:
        raise SystemExit(f"{args.folder} has no train.tsv or train.csv.")
    tables = {path: read(path, args.labels, args.column) for path in (train_path, dev_path) if path}
    model, params = bert.load(args.model, args.labels, args.lora_rank)
    if args.truncate:
        model.tokenizer.enable_truncation(args.truncate)
    data = {
        path: Sentences(model.tokenize(texts), labels) for path, (texts, labels) in tables.items()
    }
    for path, sentences in data.items():
        longest, most = max(map(len, sentences.tokens)), model.config["max_position_embeddings"]
        if longest > most:
            raise SystemExit(
                f"{path} has a text of {longest} tokens, which is longer than the model takes. "
                f"Pass --truncate {most}, or less."
            )

    args.output.mkdir(parents=True, exist_ok=True)
    budget = ox.Budget(args.epsilon, args.delta, args.output / "ledger.jsonl")
    count = len(data[train_path].labels)
    plan = ox.PrivacyPlan(
        epsilon=args.epsilon,
        delta=args.delta,
        num_examples=count,
        batch_size=min(args.batch_size, count),
        epochs=args.epochs,
        clip_norm=args.clip_norm,
        metrics={"loss": (0, LARGEST_LOSS)},
        budget=budget,
        name=f"Fine-tuning of {args.model}",
    )
    init, step = private_step(
        model, plan, args.learning_rate or (LORA_LEARNING_RATE if args.lora_rank else LEARNING_RATE)
    )
    state = init(params)
    progress = tqdm(plan.load(for_loading(data[train_path]), state))
    for batch in progress:
        params, state = step(params, state, batch)
        progress.set_postfix_str(f"private loss {plan.metrics(state)['loss']:.2f}", refresh=False)

    model.save(params, args.output)
    (args.output / "statement.md").write_text(str(budget.statement()), encoding="utf-8")
    print(plan.report(state))
    if dev_path:
        print(f"Accuracy on {dev_path.name}: {accuracy(model, params, data[dev_path]):.2%}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("output", type=pathlib.Path, help="a folder")
    parser.add_argument("--labels", nargs="+", default=["0", "1"], help="the classes: public")
    parser.add_argument("--column", type=str.lower, help="that of the text, if there are several")
    parser.add_argument("--model", default=bert.MINI_LM, help="a BERT: its hub name, or a folder")
    parser.add_argument("--truncate", type=int, help="keep so many tokens of each text")
    parser.add_argument("--lora-rank", type=int, default=0, help="0 trains the layers themselves")
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--epochs", type=float, default=1.0)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--clip-norm", type=float, default=1.0)
    parser.add_argument(
        "--learning-rate", type=float, help=f"{LEARNING_RATE}, or with LoRA {LORA_LEARNING_RATE}"
    )
    return parser.parse_args()


if __name__ == "__main__":
    main()
