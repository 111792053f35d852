"""A plan counts the batches that it hands out, and has room for `runs` times `steps` of them."""

import collections
import concurrent.futures
import functools
import itertools
import pickle

import hypothesis
import jax
import numpy as np
import optax
import pytest
from hypothesis import strategies

import optix_ops as ox
from optix_ops._privacy._counting._spans import Spans
from tests.privacy.checked import make_plan, opened
from tests.privacy.counted import X, covered, epsilon_of, in_a_forked_child, init, take, train


def no_room(left):
    return pytest.raises(ox.RefusedError, match=f"room for {left} more.*runs=.*Budget.*\\[:n\\]")


def prefetched(batches, depth):
    queue = collections.deque()
    for batch in batches:
        queue.append(batch)
        if len(queue) > depth:
            yield queue.popleft()
    yield from queue


@pytest.mark.parametrize("key", [None, 3])
@pytest.mark.parametrize("again", ["a new init", "the first state"])
def test_a_second_run_is_refused_unless_the_plan_has_room_for_it(again, key):
    plan = make_plan(runs=2)
    first = init(plan, key)
    for runs in 1, 2:
        last = take(plan, first if again == "the first state" else init(plan, key))
        assert plan.epsilon_spent(last) == epsilon_of(4 * runs)
    assert plan.epsilon == epsilon_of(8)
    with no_room(0):
        take(plan, first if again == "the first state" else init(plan, key))


def test_a_loader_that_does_not_fit_is_refused_at_its_first_batch_and_a_slice_that_fits_is_not():
    plan = make_plan(steps=10)
    take(plan, init(plan), 4)
    state = init(plan)
    loader = plan.load(X, state)
    with no_room(6):
        loader[0]
    with no_room(6):
        next(iter(loader[:7]))
    assert plan.epsilon_spent(train(loader[:6], state)) == plan.epsilon


def test_forks_are_counted_and_the_best_checkpoint_owes_the_later_steps():
    plan = make_plan(steps=10, runs=2)
    best = take(plan, init(plan), 3)
    one = take(plan, best)
    assert plan.epsilon_spent(one) == epsilon_of(10)
    other = take(plan, take(plan, best, 2), 3)
    assert plan.epsilon_spent(one) == plan.epsilon_spent(other) == epsilon_of(15)
    assert plan.epsilon_spent(best) == epsilon_of(3)
    assert covered(plan, best) == 15
    assert "15 steps on" in plan.report(best) and "This state has taken 3" in plan.report(best)


def test_with_no_state_or_an_unknown_one_the_report_covers_the_whole_plan():
    elsewhere, plan = make_plan(steps=10), make_plan(steps=10, runs=2)
    state = take(elsewhere, init(elsewhere), 3)
    assert covered(plan, None) == covered(plan, state) == 20
    assert plan.epsilon_spent(state) == epsilon_of(3)
    assert len(list(plan.load(X, init(plan)))) == len(list(plan.load(X, init(plan)))) == 10
    assert covered(plan, state) == 23


def test_a_run_from_another_process_brings_its_steps_and_is_marked():
    earlier, plan = make_plan(steps=10), make_plan(steps=10)
    checkpoint = take(earlier, init(earlier), 6)
    last = take(plan, checkpoint)
    assert plan.epsilon_spent(last) == plan.epsilon
    assert plan.epsilon_spent(checkpoint) == epsilon_of(6)
    assert "was resumed" in plan.report(last) and "was resumed" not in earlier.report(checkpoint)
    with no_room(0):
        take(plan, init(plan), 2)


def test_a_run_can_go_to_another_process_and_come_back():
    plan = make_plan(steps=10)
    state = take(make_plan(steps=10), take(plan, init(plan), 3), 4)
    assert plan.epsilon_spent(take(plan, state)) == plan.epsilon


def test_indexing_again_gives_the_same_batch_and_counts_once():
    plan = make_plan()
    state = init(plan)
    loader = plan.load(X, state)
    np.testing.assert_array_equal(opened(loader[1])[0], opened(loader[1:][0])[0])
    assert covered(plan, state) == 1


def test_a_second_pass_is_refused_at_its_second_batch():
    plan = make_plan()
    state = init(plan)
    loader = plan.load(X, state)
    next(iter(loader))
    train(loader[2:], train(loader[:2], state))
    for again in loader, pickle.loads(pickle.dumps(loader)):
        batches = iter(again)
        next(batches)
        with pytest.raises(ox.RefusedError, match="second pass"):
            next(batches)


@pytest.mark.sweep
@pytest.mark.parametrize("bands", [1, 3])
def test_sixteen_looks_are_free(bands):
    plan = make_plan(bands=bands)
    state = init(plan)
    for i in range(16):
        plan.load(X, state if i % 2 else init(plan))[0]
    spoiled = pickle.loads(pickle.dumps(plan))
    last = take(plan, state)
    assert plan.epsilon_spent(last) == plan.epsilon
    assert "16 more batches" in plan.report(last)
    spoiled.load(X, state)[0]
    with pytest.raises(ox.RefusedError, match="room for"):
        take(spoiled, state)


def test_looks_in_the_middle_of_a_run_are_free():
    plan = make_plan(steps=10)
    state = init(plan)
    for batch in plan.load(X, state):
        state = train([batch], state)
        if state.private_steps < 9:
            plan.load(X, state)[0]
    assert covered(plan, state) == 10


def test_a_batch_that_a_state_has_used_is_no_look():
    plan = make_plan()
    first = init(plan)
    plan.epsilon_spent(take(plan, first, 1))
    with no_room(3):
        take(plan, first)
    hidden = take(plan, first, 1)
    take(plan, first, 2)
    assert covered(plan, first) == 3
    assert covered(plan, hidden) == 4


def test_the_last_batch_of_a_run_is_no_look():
    plan = make_plan(steps=1)
    take(plan, init(plan))
    with no_room(0):
        take(plan, init(plan))


def test_loaders_that_take_turns_are_no_looks():
    plan = make_plan(runs=2)
    state = init(plan)
    list(zip(plan.load(X, state), plan.load(X, state), strict=True))
    assert covered(plan, state) == 8


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(("epoch", "depth"), [(1, 0), (5, 0), (5, 2), (5, 5), (17, 16)])
def test_one_load_for_each_epoch_with_a_prefetcher(bands, epoch, depth):
    plan = make_plan(steps=40, bands=bands)
    state = init(plan)
    while loader := plan.load(X, state):
        state = train(itertools.islice(prefetched(loader, depth), epoch), state)
    assert state.private_steps == 40
    assert plan.epsilon_spent(state) == plan.epsilon


@pytest.mark.parametrize(("used", "taken", "free"), [(20, 40, 16), (3, 13, 3), (0, 2, 0)])
def test_prefetched_batches_are_free_up_to_sixteen_and_the_states_advance(used, taken, free):
    plan = make_plan(steps=50)
    state = init(plan)
    state = train(list(plan.load(X, state)[:taken])[:used], state)
    for _ in range(2):  # Asking again frees no more.
        with no_room(50 - taken + free):
            take(plan, state)
    assert covered(plan, state) == taken


def test_batches_that_a_shown_state_has_used_are_not_taken_for_prefetched():
    plan = make_plan(steps=10)
    first = init(plan)
    loader = plan.load(X, first)
    checkpoint = train(loader[:5], first)
    plan.epsilon_spent(train(loader[5:8], checkpoint))
    with no_room(2):
        take(plan, checkpoint)


def test_batches_that_were_taken_for_prefetched_count_again_once_a_state_shows_their_use():
    plan = make_plan(steps=10)
    first = init(plan)
    loader = plan.load(X, first)
    checkpoint = train(loader[:5], first)
    hidden = train(loader[5:8], checkpoint)
    assert covered(plan, take(plan, checkpoint)) == 10
    assert covered(plan, hidden) == 13


def test_threads_count_each_batch_once():
    plan = make_plan(steps=200)
    state = init(plan)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(plan.load(X, state).__getitem__, [*range(200)] * 2))
    assert covered(plan, state) == 200


def test_a_pickled_loader_or_slice_counts_as_handed_out_once():
    plan = make_plan(steps=10)
    state = init(plan)
    loader = plan.load(X, state)
    copies = [pickle.loads(pickle.dumps(loader[:6])) for _ in range(3)]
    assert covered(plan, state) == 6
    assert covered(plan, train(copies[0], state)) == 6
    with no_room(4):
        pickle.dumps(plan.load(X, state))


def test_a_loader_that_is_alive_at_a_fork_counts_and_one_that_does_not_fit_is_refused_there():
    plan = make_plan(steps=10)
    state = init(plan)
    older, newer = plan.load(X, state), plan.load(X, state)[:6]
    assert in_a_forked_child(lambda: list(newer)) == "works"
    assert in_a_forked_child(lambda: older[:2][0]) == "is refused"
    assert covered(plan, state) == 6


def test_with_bands_forks_that_hit_one_group_cost_a_cycle_each():
    plan = make_plan(steps=12, bands=4)
    state = take(plan, init(plan), 1)
    plan.epsilon_spent(state)
    for forks in 1, 2, 3:
        fork = take(plan, state, 2)
        assert covered(plan, fork) == forks
    with no_room(0):
        take(plan, state, 2)


def test_with_bands_runs_add_their_cycles():
    plan = make_plan(steps=5, bands=4, runs=2)
    take(plan, init(plan))
    assert covered(plan, take(plan, init(plan), 2)) == 3
    assert plan.epsilon == epsilon_of(16, bands=4)


def test_with_bands_rows_that_were_shuffled_between_loads_are_an_error():
    plan = make_plan(steps=12, bands=4, runs=2)
    state = take(plan, init(plan), 6)
    with pytest.raises(ox.RefusedError, match="same order"):
        plan.load(X[::-1], state)
    assert take(plan, state, data=X.tolist()).private_steps == 12
    assert take(plan, init(plan), data=X[::-1]).private_steps == 12


@pytest.mark.parametrize("new_process", [lambda _: make_plan(steps=14, bands=4), pickle.loads])
def test_with_bands_a_new_process_goes_on_with_the_next_cycle(new_process, caplog):
    earlier = make_plan(steps=14, bands=4)
    state = take(earlier, init(earlier), 5)
    plan = new_process(pickle.dumps(earlier))
    last = take(plan, take(plan, state, 1, X[::-1]), data=X[::-1])
    assert (last.private_steps, last.lost_steps) == (11, 3)
    assert [record.message.count("shorter by 3 steps") for record in caplog.records] == [1]
    assert "shorter by 3 steps" in plan.report(last)
    assert (
        plan.epsilon_spent(last) == make_plan(steps=14, bands=4).epsilon_spent(last) == plan.epsilon
    )


def test_with_bands_a_source_whose_order_cannot_be_seen_goes_on_with_the_next_cycle():
    class Augmented(list):
        def __getitem__(self, i):
            return np.float32(super().__getitem__(i) + rng.random())

    rng, plan = np.random.default_rng(0), make_plan(steps=14, bands=4)
    state = take(plan, init(plan), 5, Augmented(X))
    assert len(plan.load(Augmented(X), state)) == 6


def test_with_bands_a_loader_from_before_a_cut_cycle_fits_no_more():
    earlier = make_plan(steps=14, bands=4)
    first = init(earlier)
    old = earlier.load(X, first)
    state = take(make_plan(steps=14, bands=4), train(old[:5], first), 1)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="made before a restore"):
        jax.block_until_ready(train(old[6:7], state))


@pytest.mark.parametrize("seed", range(8))
def test_with_bands_no_example_has_more_chances_than_are_counted(seed):
    """At a rate of 1 each chance is taken. Every restart shuffles, and stops anywhere."""
    rng, taken = np.random.default_rng(seed), np.zeros(60)
    plan = make_plan(steps=30, bands=5)
    state, data = init(plan), X
    while batches := list(plan.load(data, state)[: rng.integers(1, 9)]):
        for rows, mask in map(opened, batches):
            taken[rows[mask].astype(int)] += 1
        state = train(batches, state)
        assert taken.max() <= covered(plan, state) <= 6
        if rng.random() < 0.5:
            plan, data = make_plan(steps=30, bands=5), rng.permutation(X)


@pytest.mark.slow
def test_a_plan_adopts_the_noise_of_a_run_if_that_fits_its_budget():
    plan = make_plan(epsilon=1.0, noise_multiplier=None)
    for factor, fits in (1.5, True), (0.9, False):
        earlier = make_plan(noise_multiplier=factor * plan.noise_multiplier)
        state = earlier.optimizer(optax.identity()).init(np.zeros(4000, "f"))
        if not fits:
            with pytest.raises(ValueError, match="another plan, with noise_multiplier="):
                plan.load(X, state)
            continue
        tx, nothing = plan.optimizer(optax.identity()), plan.clipped_grad(lambda w, x: 0 * w.sum())
        noise, state = tx.update(nothing(np.zeros(4000, "f"), plan.load(X, state)[0]), state)
        assert noise.std() * 12 == pytest.approx(earlier.noise_multiplier, rel=0.06)
        assert plan.epsilon_spent(state) == epsilon_of(1, noise_multiplier=earlier.noise_multiplier)
        assert f"multiplier {earlier.noise_multiplier!r}" in plan.report(state)
        assert plan.epsilon <= 1.0


SETS = strategies.sets(strategies.integers(0, 20))


@hypothesis.given(SETS, SETS, strategies.integers(1, 7))
def test_spans_are_sets(a, b, cycle):
    def spans(steps):
        return functools.reduce(Spans.__or__, (Spans.between(i, i + 1) for i in steps), Spans())

    assert [spans(a) | spans(b), spans(a) & spans(b), spans(a) - spans(b)] == [
        *map(spans, (a | b, a & b, a - b))
    ]
    assert {i for i in range(-1, 22) if i in spans(a)} == a and len(spans(a)) == len(a)
    turns = np.array([i % cycle for i in a], int)
    np.testing.assert_array_equal(spans(a).by_turn(cycle), np.bincount(turns, minlength=cycle))
