"""No state, plan or log holds a secret, and no two loads share one."""

import pickle

import jax
import numpy as np
import optax
import pytest

from optix_ops._privacy._run._message import body_of
from tests.privacy.checked import DATA, GRAD, PARAMS, make_plan, opened, optimizer, train


def secrets_of(batch):
    body = body_of(GRAD(PARAMS, batch)["w"].receipt.message)
    return np.concatenate([body.noise_secret, body.memory_secret])


@pytest.mark.sweep
@pytest.mark.parametrize("bands", [1, 2])
def test_nothing_that_is_saved_or_printed_holds_a_secret_or_a_hash_of_the_data(bands):
    plan = make_plan(bands=bands)
    tx = optimizer(plan, None)
    state = tx.init(PARAMS)
    loader = plan.load(DATA, state)
    *batches, last = loader
    _, state = train(batches, state, update=jax.jit(tx.update))
    hidden = [loader._shared.batches.secret, *map(secrets_of, [*batches, last])]
    hidden.append(np.frombuffer(loader._shared.batches.data.fingerprint(), np.uint32))
    saved = pickle.dumps((jax.device_get(state), plan))
    printed = f"{state} {plan} {plan.report(state)} {loader} {last} {GRAD(PARAMS, last)}"
    for words in hidden:
        assert not any(pair.tobytes() in saved for pair in words.reshape(-1, 2))
        assert not any(str(word) in printed for word in words if word > 10**8)


def test_the_bookkeeping_of_a_state_is_the_same_for_any_data():
    tx = make_plan(bands=2).optimizer(optax.sgd(0.1), key=3)
    state, update, states = tx.init(PARAMS), jax.jit(tx.update), []
    for data in DATA, tuple(-x[::-1] for x in DATA):
        states.append(train(make_plan(bands=2).load(data, state), state, update=update)[1])
    assert pickle.dumps(jax.device_get(states[0])) == pickle.dumps(jax.device_get(states[1]))


def test_forks_of_one_checkpoint_have_their_own_samples_and_noise():
    plan = make_plan(runs=2)
    tx, w = plan.optimizer(optax.identity()), np.zeros(4000, "f")
    state, nothing = tx.init(w), jax.jit(plan.clipped_grad(lambda w, x: 0 * w.sum()))
    forks = [plan.load(np.arange(60), state)[0] for _ in range(2)]
    assert not np.array_equal(*(opened(batch)[0] for batch in forks))
    noises = [tx.update(nothing(w, batch), state)[0] for batch in forks]
    assert abs(np.corrcoef(noises)[0, 1]) < 0.1
    np.testing.assert_allclose(np.std(noises, 1), 2.0 / 12, rtol=0.1)


def test_a_batch_holds_the_secret_of_no_other_steps_noise():
    plan = make_plan()
    noise_secrets = [secrets_of(b)[:8] for b in plan.load(DATA, optimizer(plan).init(PARAMS))]
    assert len(np.unique(noise_secrets)) == 4 * 8


def test_batches_that_were_kept_fit_no_other_run():
    plan = make_plan()
    tx = optimizer(plan, None)
    [kept, *_] = plan.load(DATA, tx.init(PARAMS))
    with pytest.raises(ValueError, match="made before a restore, an init"):
        tx.update(GRAD(PARAMS, kept), tx.init(PARAMS))


def test_with_a_key_the_report_guarantees_nothing():
    plan = make_plan()
    assert plan.report(optimizer(plan, 0).init(PARAMS)).startswith("Nothing is guaranteed")
    assert plan.report(optimizer(plan, None).init(PARAMS)).startswith("DP-SGD with epsilon")
