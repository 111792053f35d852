"""A private step of distilgpt2 beside the plain one. With transformers, checks the logits too."""

import argparse
import importlib.util
import pathlib
import runpy

import jax
import numpy as np
import optax
from private_step import mean_seconds, ours, plain
from private_workloads import Workload
from timing import hardware

NAME = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args()
    gpt2 = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "examples" / "gpt2.py"))
    model, params, tokenizer = gpt2["load"](NAME)
    print(hardware())
    if importlib.util.find_spec("transformers"):
        import torch
        import transformers

        ids = np.array([tokenizer.encode("The noise is added once, to the sum of the batch.").ids])
        theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME)(torch.tensor(ids))
        theirs = theirs.logits.detach().numpy()
        error = np.abs(jax.jit(model.apply)(params, ids) - theirs).max()
        print(f"Logits of up to {np.abs(theirs).max():.0f} are within {error:.1e} of PyTorch's")

    def loss(params: optax.Params, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    tokens = jax.random.randint(jax.random.key(0), (args.batch_size, args.length + 1), 0, 50_000)
    work = Workload(loss, params, (tokens[:, :-1], tokens[:, 1:]))
    steps = {"plain": plain(work), "optix_ops": ours(work)}
    seconds = mean_seconds(steps, 12, 0)
    for name, step in steps.items():
        print(
            f"{name:10} {seconds[name]:6.2f} s ({seconds[name] / seconds['plain']:.2f}x)  "
            f"{step.megabytes:6.0f} MB of temporaries  compiles in {step.compile_seconds:.1f} s"
        )


if __name__ == "__main__":
    main()
