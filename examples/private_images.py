"""Trains an image classifier with DP-SGD in Flax.

By default an MLP learns scikit-learn's digits. With `--data FOLDER`, the CNN of Tramer and Boneh
(ICLR 2021) learns Fashion-MNIST or MNIST from IDX files, by default with their settings. The loss
that it shows is the plan's noisy one, which epsilon covers.
"""

import argparse
import pathlib
import sys
from typing import NamedTuple

import flax.linen as nn
import image_data
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from tqdm import tqdm

import optix_ops as ox

# A guess among ten classes has a loss of 2.3. Each example's loss counts as at most 4.
LOSS_RANGE = 0.0, 4.0
# The loss is shown as the mean of so many steps, which has less noise than one.
SMOOTHING = 10


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(10)(nn.tanh(nn.Dense(64)(x.reshape(len(x), -1) - 0.3)))


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.max_pool(nn.tanh(nn.Conv(16, (8, 8), 2, padding=2)(x)), (2, 2))
        x = nn.max_pool(nn.tanh(nn.Conv(32, (4, 4), 2, padding="VALID")(x)), (2, 2))
        return nn.Dense(10)(nn.tanh(nn.Dense(32)(x.reshape(len(x), -1))))


class Settings(NamedTuple):
    model: nn.Module
    batch_size: int
    learning_rate: float
    microbatch_size: int | None


class History(NamedTuple):
    """What is plotted, with NaN for what is still to come. It is saved with the state.

    Attributes:
      losses: the private loss of each step.
      curve: epsilon and the held-out accuracy at each of `marks_of`.
    """

    losses: np.ndarray
    curve: np.ndarray


def main() -> None:
    args = parse_arguments()
    if args.data:
        data, settings = image_data.idx_folder(args.data), Settings(CNN(), 2048, 4.0, 64)
    else:
        data, settings = image_data.digits(), Settings(MLP(), 250, 0.4, None)
    data, model = data.for_validation() if args.validate else data, settings.model
    held_out = "Validation" if args.validate else "Test"
    plan = ox.PrivacyPlan(
        num_examples=len(data.train_y),
        batch_size=args.batch_size or settings.batch_size,
        epochs=args.epochs,
        clip_norm=args.clip_norm,
        clip_quantile=args.clip_quantile,
        delta=1e-5,
        epsilon=None if args.noise_multiplier else args.epsilon,
        noise_multiplier=args.noise_multiplier,
        bands=args.bands,
        metrics={"loss": LOSS_RANGE},
    )

    def loss(params: optax.Params, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    grad = plan.clipped_grad(loss, microbatch_size=settings.microbatch_size)
    rate, falling = args.learning_rate or settings.learning_rate, int(args.decay * plan.steps)
    schedule = optax.linear_schedule(rate, 0, falling, plan.steps - falling) if falling else rate
    tx = plan.optimizer(optax.sgd(schedule, momentum=0.9))

    @jax.jit
    def step(state: TrainState, batch: ox.Batch) -> TrainState:
        return state.apply_gradients(grads=grad.at(state)(state.params, batch))

    @jax.jit
    def accuracy(params: optax.Params) -> jax.Array:
        return (model.apply(params, data.test_x).argmax(1) == data.test_y).mean()

    params = jax.jit(model.init)(jax.random.key(args.seed), data.train_x[:1])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    marks = marks_of(plan)
    history = History(np.full(plan.steps, np.nan), np.full((len(marks), 2), np.nan))
    if args.checkpoints:
        import orbax.checkpoint as ocp

        manager = ocp.CheckpointManager(
            args.checkpoints.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=1)
        )
        if manager.latest_step() is not None:
            state, history = manager.restore(None, args=ocp.args.StandardRestore((state, history)))

    start, measured = int(state.step), ""
    batches = plan.load((data.train_x, data.train_y), state)
    with tqdm(batches, initial=start, total=plan.steps, file=sys.stdout) as progress:
        for number, batch in enumerate(progress, start + 1):
            state = step(state, batch)
            history.losses[number - 1] = plan.metrics(state)["loss"]
            if number in marks:
                point = plan.epsilon_spent(state), float(accuracy(state.params))
                history.curve[marks.index(number)] = point
                measured = ", epsilon {:.2f}, accuracy {:.1%}".format(*point)
            recent = history.losses[:number][-SMOOTHING:].mean()
            progress.set_postfix_str(f"private loss {recent:.2f}{measured}", refresh=False)
            if number in marks and args.checkpoints:
                manager.save(number, args=ocp.args.StandardSave((state, history)))
                manager.wait_until_finished()
    print(f"{held_out} accuracy after the last step: {accuracy(state.params):.2%}")
    if args.clip_quantile:
        print(f"The bound went from {plan.clip_norm:.3g} to {plan.current_clip_norm(state):.3g}.")
    print(plan.report(state))
    if args.plot:
        plot(plan, history, held_out, args.plot)
        print(f"The private loss and the accuracy are plotted in {args.plot}.")


def marks_of(plan: ox.PrivacyPlan, count: int = 20) -> list[int]:
    """Evenly spaced steps, after which the run is measured and saved. The last is the run's last.

    Each ends a cycle of the bands, since a run that resumes within a cycle must skip its rest.
    """
    cycles = np.ceil(np.linspace(0, plan.steps / plan.bands, count + 1)[1:]).astype(int)
    return np.unique(np.minimum(cycles * plan.bands, plan.steps)).tolist()


def smoothed_loss(plan: ox.PrivacyPlan, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each step's loss with those before it, and the deviation of that mean's error.

    A step errs by its noise, and by the luck of its sample. An example is at most half the range
    from its middle, so the second deviation is at most that over the root of the batch size.
    """
    window = np.ones(SMOOTHING)
    counts = np.minimum(np.arange(len(losses)) + 1, SMOOTHING)
    of_sample = np.ptp(LOSS_RANGE) / 2 / np.sqrt(plan.batch_size)
    of_step = np.hypot(plan.metrics_noise["loss"], of_sample)
    return np.convolve(losses, window)[: len(losses)] / counts, of_step / np.sqrt(counts)


def plot(plan: ox.PrivacyPlan, history: History, held_out: str, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps, (means, deviations) = np.arange(plan.steps) + 1, smoothed_loss(plan, history.losses)
    left.plot(steps, means, label=f"Mean of {SMOOTHING} steps")
    band = means - 2 * deviations, means + 2 * deviations
    left.fill_between(steps, *band, alpha=0.25, linewidth=0, label="Two standard errors")
    left.set(xlabel="Step", ylabel="Private training loss")
    left.legend()
    epsilons, accuracies = history.curve.T
    right.plot(epsilons, 100 * accuracies, marker=".")
    right.set(xlabel="Epsilon spent, at delta = 1e-5", ylabel=f"{held_out} accuracy (%)")
    for axes in left, right:
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=130)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=pathlib.Path, help="a folder of the four IDX files")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--epsilon", type=float, default=3.0)
    budget.add_argument("--noise-multiplier", type=float, help="fix the noise, not epsilon")
    parser.add_argument("--epochs", type=float, default=40)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--clip-norm", type=float, default=0.1)
    parser.add_argument(
        "--clip-quantile", type=float, help="let the bound follow this quantile of the norms"
    )
    parser.add_argument(
        "--decay", type=float, default=0, help="the share of the run over which the rate falls to 0"
    )
    parser.add_argument(
        "--bands",
        type=lambda text: text if text == "auto" else int(text),
        default=1,
        help="correlate the noise over so many steps, or auto",
    )
    parser.add_argument(
        "--validate", action="store_true", help="measure on a part of the training set, for tuning"
    )
    parser.add_argument("--checkpoints", type=pathlib.Path, help="save here, and resume from here")
    parser.add_argument("--plot", type=pathlib.Path, help="draw the loss and the accuracy here")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights")
    return parser.parse_args()


if __name__ == "__main__":
    main()
