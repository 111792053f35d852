"""A budget is charged before anything is released, and never counts less than that."""

import concurrent.futures
import copy
import functools
import json
import logging
import pickle
import re
import signal
import subprocess
import sys

import dp_accounting
import markdown_it
import numpy as np
import pytest

import optix_ops as ox
from tests.privacy.checked import Source, make_plan
from tests.privacy.counted import X, covered, epsilon_of, in_a_forked_child, init, take, train
from tests.processes import worker_environment

LARGE = 1000.0


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.jsonl"


def process(path, epsilon=LARGE, /, **changes):
    """A budget and a plan, as a new process makes them."""
    budget = ox.Budget(epsilon, 1e-5, path)
    return budget, make_plan(**{"steps": 100, "budget": budget} | changes)


def charged(budget):
    return [x["charged_steps"] for x in budget.statement().to_dict()["releases"]]


def a_mean(budget, epsilon=0.5, **options):
    return budget.mean(lambda x: x.mean(), X, bounds=(0, 60), epsilon=epsilon, **options)


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_runs_and_means_add_up_as_dp_accounting_has_it(on_disk, path):
    budget, plan = process(path if on_disk else None, steps=10)
    assert budget.epsilon_spent == 0
    for _ in range(2):
        take(plan, init(plan), 2)
    other = make_plan(budget=budget, noise_multiplier=3.0, bands=2)
    list(other.load(X, init(other)))
    noises = [a_mean(budget, epsilon).noise * 60 / 30 for epsilon in (0.5, 1.0)]
    events = [make_plan(steps=20).dp_event(), other.dp_event()]
    events += [dp_accounting.GaussianDpEvent(float(noise)) for noise in noises]
    accountant = dp_accounting.pld.PLDAccountant().compose(dp_accounting.ComposedDpEvent(events))
    assert budget.epsilon_spent == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-4)
    assert charged(budget) == [10, 10, 2, 1, 1]


def test_a_run_is_on_disk_whole_before_its_first_batch_and_not_before_that(path):
    _, plan = process(path)
    loader = plan.load(X, init(plan))[:1]
    assert process(path)[0].epsilon_spent == 0
    loader[0]
    assert process(path)[0].epsilon_spent == plan.epsilon


def test_what_does_not_fit_is_refused_before_any_data_is_read(path):
    budget, plan = process(path, epsilon_of(150))
    take(plan, init(plan), 2)
    source, text = Source(), path.read_text()
    with pytest.raises(ox.RefusedError, match=r"Budget has room for 0 .* charged whole"):
        plan.load(source, init(plan))
    with pytest.raises(ox.RefusedError, match="with this mean it would be"):
        budget.mean(lambda b: b[0].mean(), source, bounds=(0, 1), epsilon=10.0)
    assert source.read == [] and path.read_text() == text


def test_of_two_loaders_that_each_fit_alone_the_second_is_refused_at_its_first_batch(path):
    plans = [process(path, epsilon_of(150))[1] for _ in range(2)]
    loaders = [plan.load(X, init(plan)) for plan in plans]
    loaders[0][0]
    with pytest.raises(ox.RefusedError, match="Budget has room for 0"):
        loaders[1][0]


def test_a_plan_and_a_mean_may_each_take_a_whole_budget():
    budget, plan = process(None, 1.0, epsilon=1.0, noise_multiplier=None, steps=4)
    plan.load(X, init(plan))[0]
    a_mean(other := ox.Budget(1.0, 1e-5), 1.0)
    assert min(budget.epsilon_spent, other.epsilon_spent) > 0.99


def killed(path, after, checkpoint, epsilon=LARGE, **changes):
    _, plan = process(path, epsilon, **changes)
    state = init(plan)
    loader = plan.load(X, state)
    batches = [loader[i] for i in range(after)]
    return train(batches[:checkpoint], state)


def test_a_resume_is_charged_the_steps_that_it_takes_again_and_keeps_its_length(path):
    checkpoint = killed(path, after=41, checkpoint=30)
    budget, plan = process(path)
    last = take(plan, checkpoint)
    assert (last.private_steps, charged(budget)) == (100, [112])
    assert plan.epsilon_spent(last) == budget.epsilon_spent == epsilon_of(112)
    assert "also counts 12 steps" in plan.report(last)
    assert process(path)[1].epsilon_spent(last) == epsilon_of(112)


def test_a_resume_with_too_little_room_is_shorter_once(path, caplog):
    room = epsilon_of(105)
    state = killed(path, after=41, checkpoint=30, epsilon=room)
    budget, plan = process(path, room)
    while loader := plan.load(X, state):
        state = train(loader[:25], state)
    assert (state.private_steps, state.lost_steps, charged(budget)) == (93, 7, [105])
    assert ["shorter by 7 steps" in record.message for record in caplog.records] == [True]
    assert len(process(path, room)[1].load(X, state)) == 0


@pytest.mark.parametrize(("after", "left"), [(60, 40), (62, None)])
def test_with_less_than_half_of_the_room_that_it_needs_a_resume_is_refused(after, left, path):
    checkpoint = killed(path, after, checkpoint=20, epsilon=epsilon_of(100))
    _, plan = process(path, epsilon_of(100))
    if left:
        assert len(plan.load(X, checkpoint)) == left
    else:
        with pytest.raises(ox.RefusedError, match="room for 38 of these 80"):
            plan.load(None, checkpoint)


@pytest.mark.slow
def test_a_cut_cycle_is_charged_and_the_run_keeps_its_length(path):
    settings = {"steps": 12, "bands": 4}
    checkpoint = killed(path, after=5, checkpoint=5, **settings)
    budget, plan = process(path, **settings)
    last = take(plan, checkpoint, data=X[::-1])
    assert (last.private_steps, last.lost_steps, charged(budget)) == (12, 0, [4])
    assert make_plan(**settings).epsilon_spent(last) == budget.epsilon_spent


def test_forks_and_rollbacks_are_charged_and_loads_for_each_epoch_are_not(path):
    budget, plan = process(path)
    checkpoint = take(plan, take(plan, init(plan), 30), 30)
    plan.epsilon_spent(take(plan, checkpoint))
    assert charged(budget) == [100]
    fork = take(plan, checkpoint, 10)
    assert charged(budget) == [110] and covered(plan, fork) == 110
    assert 50 <= path.read_text().count('"handed_out"') <= 60


def test_a_look_with_a_state_that_is_thrown_away_is_given_back(path):
    budget, plan = process(path, epsilon_of(100))
    look = plan.load(X, init(plan))
    look[0]
    take(plan, init(plan), 2)
    assert charged(budget) == [100]
    with pytest.raises(ox.RefusedError, match="Budget has room for 0"):
        look[1]


def test_steps_that_were_taken_without_the_budget_are_recorded_though_they_do_not_fit(path):
    without = make_plan(steps=100)
    budget, plan = process(path, epsilon_of(20))
    with pytest.raises(ox.RefusedError):
        plan.load(X, take(without, init(without), 30))
    assert charged(budget) == [30]
    assert "More was spent than the budget" in str(budget.statement())


@pytest.mark.slow
def test_copies_of_a_plan_do_not_share_what_was_granted(path):
    budget, plan = process(path, steps=1000)
    first = init(plan)
    loader = plan.load(X, first)
    state = train([loader[0], loader[1]], first)
    del loader
    list(pickle.loads(pickle.dumps(plan)).load(X, state))
    assert charged(budget) == [1018]
    assert in_a_forked_child(lambda: plan.load(X, state)[0]) == "works"
    assert charged(budget) == [2016]


def test_a_budget_without_a_path_stays_in_its_process():
    budget, plan = process(None)
    state = init(plan)
    for thing in budget, plan:
        with pytest.raises(TypeError, match="Give it a path"):
            copy.deepcopy(thing)
    assert in_a_forked_child(lambda: plan.load(X, state)[0]) == "fails"
    assert len(pickle.loads(pickle.dumps(plan.load(X, state)))) == 100


def test_another_unit_size_or_promise_is_an_error(path):
    budget, plan = process(path)
    take(plan, init(plan), 2)
    for changes, message in [
        ({"num_examples": 61}, "data of the size 60"),
        ({"num_examples": None, "num_people": 60, "rows_per_person": 1}, "protects one example"),
    ]:
        other = process(path, **changes)[1]
        with pytest.raises(ValueError, match=message):
            other.load(None, init(other))
    with pytest.raises(ValueError, match="protects one example"):
        a_mean(budget, people=np.arange(60))
    with pytest.raises(ValueError, match=r"is for epsilon=1000\.0"):
        process(path, 2000.0)
    with pytest.raises(ValueError, match="budget= or spent="):
        make_plan(budget=budget, spent=plan.dp_event())


@functools.cache
def two_runs(folder):
    for noise in 2.0, 3.0:
        _, plan = process(folder / "two", noise_multiplier=noise, name="é")
        plan.load(X, init(plan))[0]
    return (folder / "two").read_bytes()


@pytest.fixture
def text(tmp_path_factory):
    return two_runs(tmp_path_factory.getbasetemp())


def test_a_ledger_that_is_torn_anywhere_counts_its_whole_records_and_goes_on(path, text, caplog):
    ends = [match.end() for match in re.finditer(rb'"kind": "release".*}', text)]
    for cut in {*range(0, len(text), 37), *(end + i for end in ends for i in (-1, 0, 1, 9))}:
        caplog.clear()
        path.write_bytes(text[:cut])
        budget, plan = process(path)
        is_torn = cut and not text[:cut].endswith((b"\n", b'"}'))
        assert [x.levelno for x in caplog.records] == [logging.WARNING] * bool(is_torn)
        plan.load(X, init(plan))[0]
        reopened = process(path)[0]
        assert len(reopened._ledger.entries) == sum(cut >= end for end in ends) + 1
        assert reopened._ledger.torn_lines == bool(is_torn)
        assert budget._ledger.entries == reopened._ledger.entries


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(b'"charged": 100', b'"charged": 10', 1),
        lambda text: text.replace(b"3.0", b"30.0"),
        lambda text: b"\n".join(text.replace(b"3.0", b"30.0").splitlines()[:-1]),
        lambda text: b"".join(text.splitlines(True)[:1] + text.splitlines(True)[2:]),
        lambda text: text + text,
        lambda text: text[:300] + b"\n" + text[300:],
        lambda _: b"my notes",
        lambda _: b"\xff\xfe[]\n",
    ],
    ids=range(8),
)
def test_an_edited_ledger_is_an_error_and_stays_as_it_is(edit, path, text):
    path.write_bytes(text)
    budget, _ = process(path)
    path.write_bytes(edit(text))
    for use in lambda: process(path), lambda: a_mean(budget):
        with pytest.raises(ValueError, match=r"Budget: the ledger .* not known"):
            use()
    assert path.read_bytes() == edit(text)


def test_other_line_ends_are_no_edit(path, text):
    path.write_bytes(text.replace(b"\n", b"\r\n"))
    assert charged(process(path)[0]) == [100, 100]


def test_threads_with_budgets_of_their_own_never_overspend_one_file(path):
    def tries(_):
        _, plan = process(path, epsilon_of(12), steps=4)
        try:
            return bool(plan.load(X, init(plan))[3])
        except ox.RefusedError:
            return False

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(tries, range(6))) == 3


WORKER = """
import sys, numpy as np, optax, optix_ops as ox
from tests.privacy.checked import make_plan
plan = make_plan(steps=500, budget=ox.Budget(1e6, 1e-5, sys.argv[1]))
state = plan.optimizer(optax.identity(), key=0).init(np.zeros(()))
print(flush=True), input()
while True:
    for batch in plan.load(np.zeros(60), state):
        print(flush=True)
"""


@pytest.mark.slow
@pytest.mark.processes
def test_processes_that_fork_one_run_and_are_killed_have_all_their_batches_counted(path):
    def start():
        command, pipe = [sys.executable, "-c", WORKER, path], subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=worker_environment())

    with start() as one, start() as other, start() as third:
        workers, handed_out = [one, other, third], 0
        try:
            for worker in workers:
                worker.stdout.readline()
            for worker in workers:
                worker.stdin.write(b"\n"), worker.stdin.flush()
            for worker, batches in zip(workers, (333, 777, 1001), strict=True):
                handed_out += sum(bool(worker.stdout.readline()) for _ in range(batches))
                worker.kill()
                handed_out += len(worker.stdout.read())
                assert worker.wait() == -signal.SIGKILL
        finally:
            for worker in workers:
                worker.kill()
    [entry] = ox.Budget(1e6, 1e-5, path)._ledger.entries.values()
    assert handed_out <= entry.handed_out <= min(entry.charged, handed_out + 3 * 10)


@pytest.mark.slow
def test_very_many_kinds_of_run_are_counted_a_little_above_their_epsilon():
    budget = ox.Budget(LARGE, 1e-5)
    ledger, noises = budget._ledger, np.linspace(8, 10, 60)
    plan = make_plan(budget=budget, noise_multiplier=10.0)
    plan.load(X, init(plan))[0]
    [entry] = ledger.entries.values()
    steps = [entry.step._replace(noise_multiplier=float(noise)) for noise in noises]
    more = [entry._replace(id=str(i), step=step) for i, step in enumerate(steps)]
    exact = make_plan(noise_multiplier=10.0, spent=[x.event() for x in steps] * 4).epsilon
    assert len(ledger.releases(more)) <= 32
    assert exact < ledger.spent(more) < 1.01 * exact


def test_the_statement_says_what_a_reviewer_asks(path):
    budget, plan = process(path, 9.0, steps=12, bands=3, name="rate 1e-3", metrics={"loss": (0, 1)})
    assert "epsilon = 0.000" in str(budget.statement())
    plan.load(X, init(plan, key=0))[0]
    statement = budget.statement()
    content = json.loads(json.dumps(statement.to_dict(), allow_nan=False))
    assert (content["epsilon"], content["delta"], content["unit"]) == (
        plan.epsilon,
        1e-5,
        "example",
    )
    found = [x["true_positive_rate"] for x in content["best_attack"]]
    np.testing.assert_allclose(found, 1 - plan.tradeoff([0.001, 0.01, 0.1]))
    for words in (
        "rate 1e-3",
        "Zero-out",
        "Poisson at rate 0.6",
        "3 groups",
        "PLD",
        "not covered",
        "Nothing is guaranteed",
    ):
        assert words in str(statement)


@pytest.mark.parametrize(
    "name",
    [
        "a | b",
        "<script>alert(1)</script> &amp;",
        "**bold** _it_ `code` ~~no~~ snake_case \\*",
        "[link](x) ![image](y) <b@c.d> scheme://e www.f.g",
        'two\n\n# lines\r\u202e"\ud800',
    ],
    ids=range(5),
)
def test_a_name_stays_text(name, path):
    _, plan = process(path, name=name, steps=4)
    plan.load(X, init(plan))[0]
    statement = process(path)[0].statement()
    assert statement.to_dict()["releases"][0]["name"] == name
    tokens = markdown_it.MarkdownIt().enable(["table", "strikethrough"]).parse(str(statement))
    first_cell = tokens[[token.type for token in tokens].index("td_open") + 1]
    visible = name if name.isprintable() else ascii(name)[1:-1]
    assert [(x.type, x.content) for x in first_cell.children] == [("text", visible)]
