"""A loss that mixes its examples is refused, and no other. Nothing here is compiled."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optix_ops as ox
from optix_ops import ragged
from optix_ops._clipping._loss_check import _walk
from tests.clipping.losses import assert_followed, check, load
from tests.privacy.reference import normal

N, T, D, C = 40, 5, 6, 4
KEY = jax.random.key(0)
PARAMS = {"w": normal(D, C), "square": normal(D, D), "table": normal(9, D), "e": normal(C, D, D)}
PARAMS = jax.tree.map(jnp.asarray, PARAMS)
DATA = {
    "x": normal(N, D),
    "y": np.arange(N, dtype=np.int32) % C,
    "r": normal(N),
    "sequence": normal(N, T, D),
    "tokens": np.arange(N * T, dtype=np.int32).reshape(N, T) % C,
    "mask": np.ones((N, T), np.float32),
    "lengths": np.full(N, 3, np.int32),
    "id": np.arange(N, dtype=np.int32),
}
CLASS_WEIGHTS = jnp.array([1.0, 5.0, 2.0, 0.5])
entropy = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(scope="module")
def batch():
    return load(DATA, num_examples=N)


def logits(p, b):
    return b["x"] @ p["w"]


def each(p, b):
    return entropy(logits(p, b), b["y"])


def each_token(p, b):
    return entropy(p["table"][b["tokens"]] @ p["w"], b["tokens"])


def weighted(losses, weights):
    return jnp.sum(weights * losses) / jnp.sum(weights)


def table(losses):
    named = losses if isinstance(losses, dict) else {f.__name__: f for f in losses}
    return pytest.mark.parametrize("loss", named.values(), ids=list(named))


# Losses that mix. The comment marks the line that the error must name, and the operation.


def cox(p, b):
    risk = logits(p, b)[:, 0]
    at_risk = b["r"][None] >= b["r"][:, None]  # ge
    return -jnp.mean(risk - jnp.log(jnp.sum(at_risk * jnp.exp(risk)[None], 1)))


def sorted_cox(p, b):
    risk = logits(p, b)[:, 0][jnp.argsort(-b["r"])]  # sort
    return -jnp.mean(risk - lax.cumlogsumexp(risk))


def presorted_cox(p, b):
    risk = logits(p, b)[:, 0]
    return -jnp.mean(risk - jnp.log(jnp.cumsum(jnp.exp(risk))))  # cumsum


def rolled_negatives(p, b):
    z = b["x"] @ p["square"]
    negatives = jnp.roll(z, 1, 0)  # roll
    return jnp.mean(jax.nn.relu(1 + jnp.sum(z * negatives - z * b["x"], 1)))


def reversed_negatives(p, b):
    z = b["x"] @ p["square"]
    return jnp.mean(z * b["x"][::-1])  # rev


def indexed_negatives(p, b):
    z, size = b["x"] @ p["square"], len(b["x"])
    return jnp.mean(z * z[(jnp.arange(size) + 1) % size])  # gather


def mixup(p, b):
    others = b["x"][jax.random.permutation(KEY, len(b["x"]))]  # gather
    return each(p, b | {"x": 0.7 * b["x"] + 0.3 * others}).mean()


def random_negatives(p, b):
    z = b["x"] @ p["square"]
    return jnp.mean(z * z[jax.random.randint(KEY, (len(z),), 0, len(z))])  # gather


def normalized_advantages(p, b):
    advantages = (b["r"] - b["r"].mean()) / (b["r"].std() + 1e-8)  # reduce_sum
    return jnp.mean(advantages * each(p, b))


def centred_advantages(p, b):
    return jnp.mean(lax.stop_gradient(b["r"] - jnp.mean(b["r"])) * each(p, b))  # reduce_sum


def contrastive(p, b):
    pairs = (b["x"] @ p["square"]) @ b["x"].T  # dot_general
    return entropy(pairs, jnp.arange(len(pairs))).mean()


def contrastive_without_the_diagonal(p, b):
    pairs = (b["x"] @ p["square"]) @ b["x"].T  # dot_general
    return jax.nn.logsumexp(jnp.where(jnp.eye(len(pairs), dtype=bool), -jnp.inf, pairs), 1).mean()


def two_views(p, b):
    both = jnp.concatenate([b["x"] @ p["square"], b["x"]])
    return jax.jit(lambda z: jax.nn.logsumexp(z @ z.T))(both)  # dot_general


def class_weights(p, b):
    weights = CLASS_WEIGHTS[b["y"]]
    return jnp.sum(weights * each(p, b)) / jnp.sum(weights)  # div


def class_weights_by_where(p, b):
    return jnp.average(each(p, b), weights=jnp.where(b["y"] == 1, 5.0, 1.0))  # div


def class_weights_by_formula(p, b):
    weights = 1 + 4 * (b["y"] == 1)
    return jnp.sum(weights * each(p, b)) / jnp.sum(weights)  # div


def class_weights_by_one_hot(p, b):
    weights = jax.nn.one_hot(b["y"], C) @ CLASS_WEIGHTS
    return weights @ each(p, b) / jnp.maximum(weights.sum(), 1)  # max


def class_weights_from_counts(p, b):
    weights = len(b["y"]) / jnp.bincount(b["y"], length=C)
    return jnp.mean(weights[b["y"]] * each(p, b))  # gather


def divided_by_class_counts(p, b):
    return jnp.sum(each(p, b) / jnp.bincount(b["y"], length=C)[b["y"]])  # div


def relative_error(p, b):
    return jnp.sum((b["x"] @ p["square"] - b["x"]) ** 2) / jnp.sum(b["x"] * b["x"])  # div


def convolution_over_the_batch(p, b):
    h = lax.conv_general_dilated(b["x"].T[None], p["e"], (1,), "SAME")  # conv_general_dilated
    return jnp.mean(h**2)


def pooling_over_the_batch(p, b):
    h = logits(p, b)
    return lax.reduce_window(h, -jnp.inf, lax.max, (2, 2), (2, 2), "SAME").mean()  # reduce_window


def sample_weights(p, b):
    return jnp.sum(b["r"] * each(p, b)) / (jnp.sum(b["r"]) + 1e-8)  # div


def root_of_a_mean(p, b):
    return jnp.sqrt(jnp.mean(logits(p, b) ** 2))  # sqrt


def perplexity(p, b):
    return jnp.exp(weighted(each_token(p, b), b["mask"]))  # exp


def worst_example(p, b):
    return each(p, b).max()  # reduce_max


def hardest_example(p, b):
    return lax.top_k(each(p, b), 1)[0].mean()  # top_k


def median(p, b):
    return jnp.median(each(p, b))  # median


def batch_norm(p, b):
    return entropy(jax.nn.standardize(logits(p, b), 0), b["y"]).mean()  # standardize


def softmax_over_the_batch(p, b):
    return jnp.sum(jax.nn.softmax(b["r"]) * each(p, b))  # reduce_max


def dice(p, b):
    chance, truth = jax.nn.softmax(logits(p, b)), jax.nn.one_hot(b["y"], C)
    return 1 - 2 * jnp.sum(chance * truth) / jnp.sum(chance + truth)  # div


def balance_of_experts(p, b):
    gates = jax.nn.softmax(b["sequence"].reshape(-1, D) @ p["w"])
    load = jax.nn.one_hot(gates.argmax(1), C).mean(0)
    return each(p, b).mean() + 0.01 * jnp.sum(load * gates.mean(0))  # mul


def broadcast_by_mistake(p, b):
    return jnp.mean((logits(p, b)[:, :1] - b["r"][None]) ** 2)  # sub


def scrambled_by_a_reshape(p, b):
    return jnp.mean(jnp.tanh(b["x"].T.reshape(-1, D) @ p["w"]))  # dot_general


def recurrence_over_the_batch(p, b):
    def step(h, x):
        return (jnp.tanh(h @ p["square"] + x),) * 2  # add

    return lax.scan(step, jnp.zeros(D), b["x"])[1].mean()


def mixing_in_layers(p, b):
    def layer(h, w):
        return jnp.tanh((h - h.mean(0, keepdims=True)) @ w), None  # reduce_sum

    return lax.scan(jax.checkpoint(layer), b["x"], p["e"])[0].mean()


def mixing_in_a_branch(p, b):
    return lax.cond(p["w"][0, 0] > 0, jnp.mean, lambda x: jnp.var(x), each(p, b))  # var


def mixing_under_vmap(p, b):
    def centred(x):
        return jnp.square(x - lax.pmean(x, "batch"))  # psum

    return jax.vmap(centred, axis_name="batch")(logits(p, b)).mean()


def means_of_classes(p, b):
    centres = jax.ops.segment_sum(logits(p, b), b["y"], C)  # scatter-add
    return jnp.mean(jnp.square(centres))


@table(
    [
        *(cox, sorted_cox, presorted_cox, rolled_negatives, reversed_negatives, indexed_negatives),
        *(mixup, normalized_advantages, centred_advantages, contrastive, two_views, class_weights),
        *(class_weights_by_where, class_weights_by_formula, class_weights_by_one_hot),
        *(sample_weights, root_of_a_mean, perplexity, worst_example, hardest_example, median),
        *(batch_norm, softmax_over_the_batch, dice, balance_of_experts, broadcast_by_mistake),
        *(scrambled_by_a_reshape, recurrence_over_the_batch, mixing_in_layers, mixing_in_a_branch),
        *(mixing_under_vmap, means_of_classes, contrastive_without_the_diagonal),
        *(random_negatives, class_weights_from_counts, divided_by_class_counts, relative_error),
        *(convolution_over_the_batch, pooling_over_the_batch),
    ]
)
def test_a_loss_that_mixes_is_refused_with_the_operation_and_its_line(loss):
    lines, first = inspect.getsourcelines(loss)
    [(number, line)] = [pair for pair in enumerate(lines, first) if "  # " in pair[1]]
    place = rf"{line.split('  # ')[1].strip()}[^\n]* at {re.escape(__file__)}:{number} "
    with pytest.raises(ValueError, match=f"(?s)grad: the loss mixes its examples.*{place}"):
        check(loss, PARAMS, DATA)


# Right losses, as one number for each example or token.


def attention(p, b):
    heads = b["sequence"].reshape(-1, T, 2, D // 2)
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).sum((2, 3))


def merged_heads(p, b):
    heads = b["sequence"].reshape(-1, T, 2, D // 2).transpose(0, 2, 1, 3).reshape(-1, T, D // 2)
    scores = jnp.where(jnp.tri(T, dtype=bool)[None], heads @ heads.mT, -1e9)
    return jnp.square(jax.nn.softmax(scores) @ heads)


def time_first(p, b):
    def step(h, x):
        return (jnp.tanh(h @ p["square"] + x),) * 2

    steps = b["sequence"].swapaxes(0, 1)
    return jnp.square(lax.scan(step, jnp.zeros_like(b["x"]), steps)[1].reshape(-1, D) @ p["w"])


def written_step_by_step(p, b):
    def step(t, h):
        return h.at[:, t].set(jnp.tanh(h[:, t - 1] @ p["square"]))

    return lax.fori_loop(1, T, step, b["sequence"])


def twin_networks(p, b):
    left, right = jnp.split(jnp.concatenate([b["x"], b["sequence"][:, 0]]) @ p["w"], 2)
    return jnp.square(left - right)


def repeated_and_averaged(p, b):
    views = jnp.tanh(jnp.repeat(b["x"], 3, 0) @ p["w"]).reshape(-1, 3, C).mean(1)
    return jnp.square(views + jnp.tile(logits(p, b), (2, 1)).reshape(2, -1, C).mean(0))


def experts_by_sorting(p, b):
    tokens = b["sequence"].reshape(-1, D)
    expert = (tokens @ p["w"]).argmax(1)
    order = jnp.argsort(expert)
    outputs = lax.ragged_dot(tokens[order], p["e"], jnp.bincount(expert, length=C))
    return jnp.square(outputs[jnp.argsort(order)] - tokens)


def experts_by_gates(p, b):
    gates, chosen = lax.top_k(jax.nn.softmax(b["sequence"] @ p["w"]), 2)
    return jnp.einsum("btk,btd,btkde->bte", gates, b["sequence"], p["e"][chosen]) ** 2


def convolution(p, b):
    h = lax.conv_general_dilated(b["sequence"].mT, p["e"], (1,), "SAME")
    return lax.reduce_window(h, -jnp.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID")


def windows_within_packed_rows(p, b):
    h = lax.conv_general_dilated(b["sequence"].reshape(1, -1, D).mT, p["e"][..., :T], (T,), "VALID")
    h = jnp.repeat(h, 2, 2)
    return lax.reduce_window(h, -jnp.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID")


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))


def gaussian(p, b):
    covariance = b["sequence"].mT @ b["sequence"] + (p["square"] @ p["square"].T)[None]
    whitened = jnp.linalg.solve(jnp.linalg.cholesky(covariance), b["x"][..., None])
    return jnp.square(whitened).sum((1, 2)) + jnp.linalg.slogdet(covariance)[1]


def gradient_penalty(p, b):
    slopes = jax.grad(lambda x: jnp.tanh(x @ p["w"]).sum())(b["x"])
    return (jnp.linalg.norm(slopes, axis=1) - 1) ** 2


def adversarial(p, b):
    slopes = jax.grad(lambda x: each(p, b | {"x": x}).mean())(b["x"])
    return each(p, b | {"x": b["x"] + 0.1 * lax.stop_gradient(jnp.sign(slopes))})


def until_all_are_small(p, b):
    return lax.while_loop(lambda x: (x > 1).any(), lambda x: jnp.where(x > 1, x / 2, x), b["x"])


def own_keys(p, b):
    keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, b["id"])
    return each(p, b) * jax.vmap(jax.random.uniform)(keys)


def by_a_loop(p, b):
    losses = jnp.square(logits(p, b))
    return lax.fori_loop(0, len(losses), lambda i, total: total + jnp.exp(losses[i]), jnp.zeros(C))


def arange(b):
    return jnp.arange(len(b["x"]))


OF_EACH = {
    f.__name__: f
    for f in (
        *(each, each_token, attention, merged_heads, time_first, written_step_by_step),
        *(twin_networks, repeated_and_averaged, experts_by_sorting, experts_by_gates, convolution),
        *(gaussian, gradient_penalty, adversarial, until_all_are_small, own_keys, by_a_loop),
    )
} | {
    "packed windows": windows_within_packed_rows,
    "squared norm": lambda p, b: jnp.linalg.norm(logits(p, b)) ** 2,
    "diagonal weights": lambda p, b: each(p, b) @ jnp.diag(b["r"]) @ each(p, b),
    "mixing switched off": lambda p, b: each(p, b).mean() + 0.0 * cox(p, b),
    "indexed by arange": lambda p, b: jnp.exp(logits(p, b)[arange(b), b["y"]]),
    "indexed by NumPy": lambda p, b: jnp.exp(logits(p, b)[np.arange(len(b["y"])), b["y"]]),
    "set by arange": lambda p, b: jnp.exp(logits(p, b).at[arange(b), b["y"]].set(-9.0)).sum(1),
    "last token": lambda p, b: jnp.tanh(b["sequence"][arange(b), b["lengths"] - 1] @ p["w"]),
    "tokens merged": lambda p, b: entropy(b["sequence"].reshape(-1, D), b["tokens"].ravel()),
    "shifted tokens": lambda p, b: each_token(p, b) * jnp.roll(b["mask"], 1, 1),
    "batch last": lambda p, b: jnp.tanh(p["w"].T @ b["x"].T).max(0),
    "sorted within": lambda p, b: jnp.cumsum(jnp.sort(logits(p, b)), 1) ** 2,
    "vmap": lambda p, b: jax.vmap(lambda x, y: -jax.nn.log_softmax(x @ p["w"])[y])(b["x"], b["y"]),
    "lax.map": lambda p, b: lax.map(lambda x: jnp.tanh(x @ p["w"]).max(), b["x"]),
    "lax.map in chunks": lambda p, b: lax.map(jax.nn.logsumexp, logits(p, b), batch_size=4),
    "Python loop": lambda p, b: jnp.stack([jnp.tanh(x @ p["w"]).max() for x in b["x"]]),
    "cond": lambda p, b: lax.cond(p["w"][0, 0] > 0, jnp.sin, jnp.cos, logits(p, b)),
    "cond of each": lambda p, b: jax.vmap(lambda r: lax.cond(r > 0, jnp.sin, jnp.cos, r))(b["r"]),
    "remat": jax.checkpoint(each),
    "custom_vjp": lambda p, b: straight_through(logits(p, b)) ** 2,
    "dropout": lambda p, b: each(
        p, b | {"x": b["x"] * jax.random.bernoulli(KEY, 0.5, b["x"].shape)}
    ),
    "weights that stay": lambda p, b: CLASS_WEIGHTS[b["y"]] * b["r"] * each(p, b),
    "own mean of tokens": lambda p, b: jnp.average(each_token(p, b), 1, b["sequence"][..., 0]),
    "layer norm": lambda p, b: jax.nn.standardize(logits(p, b)) ** 3,
    "resized": lambda p, b: jax.image.resize(b["sequence"], (len(b["x"]), 8, 8), "linear") ** 2,
    "spectrum": lambda p, b: jnp.abs(jnp.fft.rfft(b["x"] @ p["square"])),
    "associative scan": lambda p, b: lax.associative_scan(jnp.multiply, b["sequence"], axis=1),
    "CTC": lambda p, b: optax.ctc_loss(b["sequence"], 1 - b["mask"], b["tokens"], 1 - b["mask"]),
    "focal": lambda p, b: optax.sigmoid_focal_loss(logits(p, b), jax.nn.one_hot(b["y"], C)),
    "ranking": lambda p, b: optax.losses.ranking_softmax_loss(b["x"] @ p["square"], b["x"]),
}


@table(OF_EACH)
def test_the_rows_of_a_right_loss_are_followed_to_its_end(loss):
    assert_followed(loss, PARAMS, DATA)


def guarded(losses, mask):
    count = mask.sum()
    return jnp.where(count > 0, jnp.sum(losses * mask) / jnp.where(count == 0, 1, count), 0.0)


def counted_in_a_scan(p, b):
    def step(totals, x):
        return (totals[0] + jnp.sum(x[0] * x[1]), totals[1] + x[1].sum()), None

    return jnp.divide(*lax.scan(step, (0.0, 0.0), (each_token(p, b).T, b["mask"].T))[0])


def packed_attention(p, b):
    tokens, owner = b["sequence"].reshape(-1, D), jnp.repeat(arange(b), T)
    scores = jnp.where(owner[:, None] == owner[None], tokens @ p["square"] @ tokens.T, -jnp.inf)
    return jnp.mean(jnp.square(jax.nn.softmax(scores) @ tokens))


def graphs_as_one(p, b):
    nodes, offsets = b["sequence"].reshape(-1, D) @ p["square"], T * arange(b)[:, None]
    senders, receivers = (b["tokens"] + offsets).ravel(), (b["tokens"][:, ::-1] + offsets).ravel()
    return jnp.mean(jnp.tanh(jax.ops.segment_sum(nodes[senders], receivers, len(nodes))))


def masked_tokens(p, b):
    return weighted(each_token(p, b), jax.random.bernoulli(KEY, 0.15, b["mask"].shape) * b["mask"])


WHOLE = {
    f.__name__: f for f in (counted_in_a_scan, packed_attention, graphs_as_one, masked_tokens)
} | {
    "sum": lambda p, b: each(p, b).sum(),
    "not reduced": each,
    "diagonal of pairs": lambda p, b: jnp.exp(jnp.diag(b["x"] @ p["square"] @ b["x"].T)),
    "trace of pairs": lambda p, b: jnp.trace(b["x"] @ p["square"] @ b["x"].T),
    "mask of floats": lambda p, b: weighted(each_token(p, b), b["mask"]),
    "mask of padding": lambda p, b: weighted(each_token(p, b), 1.0 - b["mask"]),
    "mask of tokens": lambda p, b: weighted(each_token(p, b), (b["tokens"] != 0).astype("f")),
    "mask by where": lambda p, b: weighted(each_token(p, b), jnp.where(b["tokens"] > 0, 1.0, 0.0)),
    "mask of labels": lambda p, b: weighted(each(p, b), b["y"] >= 0),
    "mask of lengths": lambda p, b: each_token(p, b).sum() / b["lengths"].sum(),
    "mask by sign": lambda p, b: weighted(each(p, b), jnp.sign(jnp.abs(logits(p, b)).sum(1))),
    "where=": lambda p, b: each_token(p, b).mean(where=b["tokens"] > 0),
    "nanmean": lambda p, b: jnp.nanmean(each(p, b) - b["r"]),
    "average": lambda p, b: jnp.average(each_token(p, b), weights=b["mask"]),
    "maximum": lambda p, b: each_token(p, b).sum() / jnp.maximum(b["mask"].sum(), 1e-5),
    "floats counted": lambda p, b: jnp.sum(b["r"] * each(p, b)) / jnp.maximum(b["r"].sum(), 1),
    "clip": lambda p, b: each_token(p, b).sum() / jnp.clip(jnp.count_nonzero(b["tokens"]), 1),
    "eps": lambda p, b: each_token(p, b).sum() * (1 / (b["mask"].sum() + 1e-8)),
    "count first": lambda p, b: jnp.sum(each_token(p, b) * (b["mask"] / b["mask"].sum())),
    "count of features": lambda p, b: each_token(p, b).sum() / (b["mask"].sum() * D),
    "guarded": lambda p, b: guarded(each_token(p, b), b["mask"]),
    "nan_to_num": lambda p, b: jnp.nan_to_num(weighted(each_token(p, b), b["mask"])),
    "if any": lambda p, b: lax.cond(b["mask"].any(), jnp.mean, lambda _: 0.0, each(p, b)),
    "two tasks": lambda p, b: each(p, b).mean() + weighted(each_token(p, b), b["mask"]) / 2,
    "penalty": lambda p, b: each(p, b).mean() + jnp.sqrt(optax.tree.norm(p, squared=True)),
    "learned scale": lambda p, b: each(p, b).mean() * jnp.exp(-p["w"][0, 0]) + p["w"][0, 0],
    "half precision": lambda p, b: each(p, b).astype(jnp.bfloat16).mean().astype("f"),
    "sum by a product": lambda p, b: jnp.vdot(logits(p, b), logits(p, b)) / len(b["x"]),
    "first row": lambda p, b: jnp.sqrt(jnp.sum((b["x"][0] @ p["w"] - b["r"][0]) ** 2)),
    "first result": lambda p, b: jnp.sqrt(each(p, b)[0]),
    "no data": lambda p, b: jnp.sum(p["w"] ** 2),
}


@table(WHOLE)
def test_a_right_loss_passes(loss):
    check(loss, PARAMS, DATA)


@pytest.mark.parametrize("length", [17, 19, 17 * 19, N])
def test_an_axis_of_the_model_is_not_taken_for_the_batchs(length):
    def scores(w, x):
        return jax.nn.softmax(jnp.einsum("bsd,btd->bst", x @ w, x @ w))

    assert_followed(scores, PARAMS["w"], normal(N, length, D))


# Through the public calls.


@pytest.mark.parametrize("make", [ox.clipped_grad, ox.clipped_value_and_grad])
def test_the_check_is_on_unless_it_is_turned_off(make, batch):
    for data in batch, DATA:
        with pytest.raises(ValueError, match=f"(?s){make.__name__}: the loss mixes.*check_loss=F"):
            jax.jit(make(root_of_a_mean, 1.0)).trace(PARAMS, data)
    jax.eval_shape(make(root_of_a_mean, 1.0, check_loss=False), PARAMS, batch)
    with pytest.raises(TypeError, match="check_loss must be True or False"):
        make(root_of_a_mean, 1.0, check_loss="no")


def test_aux_may_mix(batch):
    grad = ox.clipped_grad(lambda p, b: (each(p, b).mean(), cox(p, b)), 1.0, has_aux=True)
    assert jax.eval_shape(grad, PARAMS, batch)[1].shape == batch.mask.shape


def test_a_loss_need_only_work_on_one_example():
    grad = ox.clipped_grad(lambda w, x: jnp.sqrt(w * x.reshape(())), 9.0)
    assert jax.eval_shape(grad, jnp.ones(()), np.float32([1, 2])).value.shape == ()


def test_the_rows_of_people_are_checked():
    people = load(DATA, np.arange(N) // 2, num_people=N // 2, rows_per_person=2)
    assert_followed(each, PARAMS, people)
    with pytest.raises(ValueError, match="each example of the data set"):
        check(lambda p, b, y: each(p, b).mean() * y.mean(), PARAMS, people, DATA["r"])


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_the_loss_is_checked_on_a_mesh(kind):
    grad, mesh = ox.clipped_grad(root_of_a_mean, 1.0), jax.make_mesh((4,), ("data",))
    rows = jax.P("data")
    data = jax.device_put(DATA, jax.NamedSharding(mesh, rows))
    if kind == "shard_map":
        grad = jax.shard_map(grad, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="mixes its examples"):
        jax.eval_shape(grad, PARAMS, data)


def test_an_operation_that_jax_spells_otherwise_passes(monkeypatch):
    monkeypatch.setitem(_walk._RULES, "sqrt", lambda step: step.eqn.params["renamed"])
    assert (
        jax.eval_shape(ox.clipped_grad(root_of_a_mean, 1.0), PARAMS, DATA).keys() == PARAMS.keys()
    )


# Documents.


def cell(p):
    return lambda h, x: (jnp.tanh(h @ p["square"] + x),) * 2


WORDS = ragged.pack([normal(n % 3 + 1, D) for n in range(N)])
SENTENCES = ragged.pack([[normal(2, D)] * (n % 2 + 1) for n in range(N)])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("loss", "documents"),
    [
        (lambda p, xs: ragged.pool(xs, "mean") @ p["w"], WORDS),
        (lambda p, xs: ragged.pool(xs.map(lambda v: jnp.tanh(v @ p["w"])), "max"), WORDS),
        (lambda p, xs: ragged.pool(ragged.pool(xs, "sum"), "last") @ p["w"], SENTENCES),
        (lambda p, xs: jnp.tanh(ragged.to_padded(xs, max_lengths=[4])[0] @ p["w"]).max(1), WORDS),
    ],
    ids=["mean", "max", "nested", "padded"],
)
def test_documents_are_followed(loss, documents):
    assert_followed(lambda p, xs: jnp.square(loss(p, xs)), PARAMS, documents)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "loss",
    [
        lambda p, xs: jnp.mean(ragged.scan(cell(p), jnp.zeros(D), xs)[0] ** 2),
        lambda p, xs: jnp.sum(ragged.pool(xs, "sum") @ p["w"]) / xs.lengths[0].sum(),
    ],
    ids=["scan", "count of words"],
)
def test_a_right_loss_of_documents_passes(loss):
    check(loss, PARAMS, WORDS)


# Arrays with a row for each example of the data set.

X = jnp.asarray(DATA["x"])
READS = {
    "its mean": lambda p, b, x: jnp.mean((b["x"] - x.mean(0)[None]) @ p["w"]),
    "its first row": lambda p, b, x: jnp.mean(b["x"] @ p["square"] @ x[0]),
    "a kernel": lambda p, b, x: jnp.mean(jnp.exp(b["x"] @ p["square"] @ x.T)),
    "as labels": lambda p, b, x: jnp.mean((logits(p, b)[:, 0] - x[:, 0]) ** 2),
    "beside the batch": lambda p, b, x: each(p, b).mean() + jnp.mean(jnp.tanh(x @ p["w"])),
    "centred, then indexed": lambda p, b, x: jnp.mean((x - x.mean(0)[None])[b["id"]] @ p["w"]),
    "columns indexed": lambda p, b, x: jnp.mean(x[:, b["y"]]) * p["w"].sum(),
    "at a place of the model's": lambda p, b, x: jnp.mean(x[p["w"].argmax()] @ p["w"]),
    "at random": lambda p, b, x: jnp.mean(x[jax.random.randint(KEY, (3,), 0, N)] @ p["w"]),
    "as a mask": lambda p, b, x: jnp.where(x.max() > 1, each(p, b), 0).mean(),
}
LOOKS_UP = {
    "index": lambda p, b, x: jnp.mean(x[b["id"]] @ p["w"]),
    "take": lambda p, b, x: jnp.mean(jnp.take(x, b["id"], 0) @ p["w"]),
    "one example": lambda p, b, x: jnp.mean(x[b["id"].reshape(())] @ p["w"]),
    "vmap": lambda p, b, x: jax.vmap(lambda i: x[i] @ p["w"])(b["id"]).mean(),
    "row by row first": lambda p, b, x: jnp.mean(jnp.tanh(x / 255 @ p["w"])[b["id"], b["y"]]),
    "reshaped": lambda p, b, x: jnp.mean(x.reshape(N, 2, 3)[b["id"]]) * p["w"].sum(),
    "unused": lambda p, b, x: each(p, b).mean() / len(x),
}


@pytest.mark.sweep
@table(READS)
def test_a_loss_that_reads_the_whole_data_set_is_refused(loss, batch):
    message = rf"array float32\[40,6\].* each example of the data set, in .* {re.escape(__file__)}"
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(ox.clipped_grad(loss, 1.0), PARAMS, batch, X)


@pytest.mark.sweep
@table(LOOKS_UP)
def test_the_batch_may_index_the_data_set(loss, batch):
    assert jax.eval_shape(ox.clipped_grad(loss, 1.0), PARAMS, batch, X).keys() == PARAMS.keys()


def test_the_data_set_is_found_wherever_it_comes_from(batch):
    def closed(p, b):
        return READS["its mean"](p, b, X)

    for loss, kwargs in (closed, {}), (jax.jit(closed), {}), (READS["its mean"], {"x": DATA["x"]}):
        with pytest.raises(ValueError, match="each example of the data set"):
            check(loss, PARAMS, batch, **kwargs)


def test_the_labels_of_the_data_set_beside_a_batch_are_refused():
    batch = load(DATA["x"], num_examples=N)
    grad = ox.clipped_grad(lambda w, x, y: jnp.mean(((x @ w)[:, 0] - y) ** 2), 1.0)
    with pytest.raises(ValueError, match=r"float32\[40\].* in sub at .*plan\.load\(\(x, y\)"):
        jax.eval_shape(grad, PARAMS["w"], batch, DATA["r"])


def test_a_parameter_may_have_a_row_for_each_example(batch):
    def loss(p, b):
        return READS["its mean"](p, b, p["codes"] * p["counts"])

    check(loss, PARAMS | {"codes": X, "counts": np.ones((N, D), np.int32)}, batch)


def test_a_data_set_of_millions_is_followed():
    ids = jnp.arange(2_000_000)
    batch = load(ids, num_examples=len(ids))
    check(lambda w, i, x: jnp.mean((x / 2)[i]) * w.sum(), PARAMS["w"], batch, ids)
    with pytest.raises(ValueError, match="each example of the data set"):
        check(lambda w, i, x: jnp.mean(x[i] / x.max()) * w.sum(), PARAMS["w"], batch, ids)


@pytest.mark.parametrize("size", [7, 17])
def test_labels_passed_beside_the_batch_are_refused(size):
    grad = ox.clipped_grad(lambda w, x, y: jnp.mean((x @ w - y) ** 2), 1.0)
    with pytest.raises(ValueError, match=r"write grad\(params, \(x, y\)\)"):
        jax.eval_shape(grad, PARAMS["w"], normal(size, D), normal(size, C))


def test_a_public_matrix_may_have_as_many_rows_as_the_batch():
    for reshape in (lambda x: x), (lambda x: x.reshape(D)):
        grad = ox.clipped_grad(lambda w, x, f, cut=reshape: jnp.mean(cut(x) @ f @ w), 1.0)
        assert jax.eval_shape(grad, PARAMS["w"], normal(D, D), normal(D, D)).value.shape == (D, C)
