import functools
import math
import pickle
import re

import dp_accounting as dp
import numpy as np
import pytest
from scipy import fft, optimize, stats

import optix_ops as ox
from optix_ops._privacy._accounting import _calibration, _composition, _epsilon
from optix_ops._privacy._accounting._losses import GaussianStep, Losses
from optix_ops._privacy._accounting._units import StepsOnPeople
from optix_ops._privacy._schemes import _poisson
from tests.privacy import checked
from tests.privacy.checked import DATA, PARAMS, optimizer, start, straight

make_plan = functools.partial(checked.make_plan, runs=1)
PEOPLE = {"num_examples": None, "num_people": 60, "rows_per_person": 2}


def by_dp_accounting(event, delta=1e-5, relation=dp.NeighboringRelation.ADD_OR_REMOVE_ONE):
    return dp.pld.PLDAccountant(relation).compose(event).get_epsilon(delta)


def gaussian_epsilon(mu, delta):
    """Balle and Wang, ICML 2018, Theorem 8."""
    cdf = stats.norm.cdf
    return optimize.brentq(
        lambda e: cdf(mu / 2 - e / mu) - math.exp(e) * cdf(-mu / 2 - e / mu) - delta, 0, 700
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("examples", "batch", "epochs", "epsilon", "delta", "noise", "limit"),
    [  # The noise is what the first release calibrated, with dp-accounting.
        (60_000, 2048, 40, 3, 1e-5, 1.81, 2240),
        (60_000, 512, 10, 3, 1e-5, 0.78746, 648),
        (10**7, 4096, 40, 1, 1e-8, 0.92327, 4512),
        (1500, 250, 40, 3, 1e-5, 3.742, 320),
        (200, 20, 1, 0.1, 1e-5, 10.187, 40),
    ],
)
def test_calibration_gives_what_it_gave(examples, batch, epochs, epsilon, delta, noise, limit):
    plan = ox.PrivacyPlan(
        num_examples=examples,
        batch_size=batch,
        epochs=epochs,
        epsilon=epsilon,
        delta=delta,
        clip_norm=1,
    )
    assert plan.noise_multiplier == noise
    assert f"at most {limit}." in plan.report()


@pytest.mark.parametrize(
    ("examples", "batch", "steps", "delta", "expected"),
    [(10**7, 4096, 10**5, 1e-11, 1.084), (10**6, 1000, 10**4, 1e-12, 1.185)],
)
def test_small_deltas_after_many_steps(examples, batch, steps, delta, expected):
    plan = make_plan(
        num_examples=examples, batch_size=batch, steps=steps, delta=delta, noise_multiplier=1
    )
    assert plan.epsilon == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("steps", "noise"), [(1, 0.2), (1, 5.0), (100, 3.0), (10**5, 100.0)])
@pytest.mark.parametrize("delta", [1e-13, 1e-5, 0.05])
def test_full_batches_give_the_closed_form_from_above(steps, noise, delta):
    plan = make_plan(batch_size=60, steps=steps, noise_multiplier=noise, delta=delta)
    exact = gaussian_epsilon(math.sqrt(steps) / noise, delta)
    assert exact <= plan.epsilon <= 1.001 * exact + 1e-4


@pytest.mark.parametrize(("epsilon", "steps"), [(0.01, 10**4), (0.1, 10**5)])
def test_many_small_losses_are_within_a_hundredth_of_the_closed_form(epsilon, steps):
    plan = make_plan(batch_size=60, steps=steps, noise_multiplier=None, epsilon=epsilon)
    exact = gaussian_epsilon(math.sqrt(steps) / plan.noise_multiplier, plan.delta)
    assert 0.99 * epsilon < exact <= plan.epsilon <= epsilon


def test_runs_share_the_budget():
    budget = {"noise_multiplier": None, "epsilon": 1.0}
    plan = make_plan(**budget, batch_size=60, runs=5)
    exact = gaussian_epsilon(math.sqrt(5 * 4) / plan.noise_multiplier, plan.delta)
    assert 0.99 < exact <= plan.epsilon <= 1
    assert (plan.steps, plan.runs, plan.dp_event().count) == (4, 5, 20)
    assert "20 steps" in plan.report() and "5 runs" in plan.report()


def test_each_of_several_banded_runs_pays_for_its_last_cycle():
    """7 steps are 3 chances for the first group. Each group is a whole batch."""
    plan = make_plan(noise_multiplier=None, epsilon=1.0, batch_size=20, bands=3, steps=7, runs=2)
    exact = gaussian_epsilon(math.sqrt(2 * 3) / plan.noise_multiplier, plan.delta)
    assert 0.99 < exact <= plan.epsilon <= 1


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs 80-bit floats")
@pytest.mark.parametrize(
    ("noise", "rate", "steps"), [(1.0, 1e-3, 1000), (2.0, 0.1, 50), (4.0, 1, 1)]
)
def test_the_rounding_of_the_transforms_is_within_its_allowance(noise, rate, steps):
    for losses in GaussianStep(noise, rate).losses(1e-4):
        points = _composition.window([(losses, steps)])
        actual = _composition.compose([(losses, steps)], points)
        size = fft.next_fast_len(len(points), real=True)
        circle = np.zeros(size, np.longdouble)
        np.add.at(circle, losses.points % size, losses.chances)
        exact = fft.irfft(fft.rfft(circle / circle.sum()) ** steps, size)
        exact = np.roll(exact, -points.start)[: len(points)]
        errors, tails = (np.cumsum(x[::-1]) for x in (actual.chances - exact, exact))
        assert np.all(abs(errors) < actual.infinite / 2 + 1e-10 * tails)


def test_the_end_of_the_noises_tail_counts_in_delta():
    settings = {"batch_size": 60, "steps": 1, "noise_multiplier": 0.08}
    assert make_plan(**settings, delta=1e-3).epsilon < 125
    # The noise ends at a radius of 17.66, so the chance is exp(-(17.66 - 1 / 0.08)^2 / 2) = 1.6e-6.
    assert make_plan(**settings, delta=1.7e-6).epsilon < math.inf
    assert make_plan(**settings, delta=1.6e-6).epsilon == math.inf


def test_a_changed_row_reaches_the_end_of_the_tail_from_twice_as_far():
    # exp(-(11.596 - 2 / 0.4)^2 / 2) = 3.56e-10
    step = GaussianStep(0.4, replaces=True)
    assert _epsilon.epsilon(((step, 1),), 3.6e-10) < math.inf
    assert _epsilon.epsilon(((step, 1),), 3.5e-10) == math.inf


def test_a_tiny_rate_gets_an_answer_and_too_many_steps_a_refusal():
    assert 0 < make_plan(num_examples=10**8, batch_size=64, steps=10**7, delta=1e-9).epsilon < 0.1
    endless = make_plan(steps=10**12)
    assert endless.epsilon_spent(straight()[1]) == make_plan().epsilon
    for request in (
        lambda: endless.epsilon,
        lambda: endless.load(DATA, start()[0]),
        lambda: make_plan(steps=10**12, noise_multiplier=None, epsilon=1),
    ):
        with pytest.raises(ValueError, match="at most 1,000,000,000 steps"):
            request()


@pytest.mark.slow
def test_dp_accounting_gets_the_same_epsilon_from_the_event():
    plan = make_plan(steps=9)
    assert by_dp_accounting(plan.dp_event()) == pytest.approx(plan.epsilon, rel=1e-6)
    state = straight()[1]
    spent = plan.epsilon_spent(state, delta=1e-3)
    assert by_dp_accounting(make_plan().dp_event(state), 1e-3) == pytest.approx(spent, rel=1e-6)
    first, _ = start()
    plan.load(DATA, first)
    assert by_dp_accounting(plan.dp_event(first)) == 0


def test_dp_accounting_gets_the_same_epsilon_with_heavy_truncation():
    step = GaussianStep(noise_multiplier=2.0, rate=0.2, population=60, max_batch_size=14)
    expected = by_dp_accounting(dp.TruncatedSubsampledGaussianDpEvent(60, 0.2, 14, 2.0))
    assert _epsilon.epsilon(((step, 1),), 1e-5) == pytest.approx(expected, rel=1e-6)


def test_truncation_that_is_too_rare_to_model_counts_as_an_infinite_loss():
    is_full = stats.binom.sf(209, 9999, 0.01)
    assert 1e-23 < is_full < 1e-21
    whole, cut = (GaussianStep(1.0, 0.01, 10_000, limit).losses(1e-3) for limit in (None, 210))
    for before, after in zip(whole, cut, strict=True):
        assert after.infinite - before.infinite == pytest.approx(is_full, rel=1e-6, abs=0)


def test_calibration_adds_noise_until_truncation_fits_the_budget(monkeypatch):
    monkeypatch.setattr(_poisson, "batch_limit", lambda *_: 22)
    monkeypatch.setattr(
        "optix_ops._privacy._settings.calibrate", _calibration.calibrate.__wrapped__
    )
    assert 0.5 < make_plan(noise_multiplier=None, epsilon=1.0).epsilon <= 1.0


@pytest.mark.slow
def test_the_report_has_all_that_gives_its_epsilon():
    report = make_plan(spent=[dp.GaussianDpEvent(7.0)]).report(straight()[1])
    pattern = (
        r"epsilon = (\S+) at delta = (\S+)\. .* (\d+) steps on (\d+) examples.*size (\d+)\).*"
        r"at most (\d+)\..*multiplier (\S+)\. .*releases: (\S+)\. "
    )
    *numbers, earlier = re.search(pattern, report).groups()
    epsilon, delta, steps, size, batch, limit, noise = map(float, numbers)
    step = dp.TruncatedSubsampledGaussianDpEvent(int(size), batch / size, int(limit), noise)
    events = [eval(earlier, vars(dp)), dp.SelfComposedDpEvent(step, int(steps))]
    assert 0 <= epsilon - by_dp_accounting(dp.ComposedDpEvent(events), delta) < 1e-3
    assert "key=" in report
    assert "key=" not in make_plan().report(optimizer(key=None).init(PARAMS))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "event",
    [
        dp.LaplaceDpEvent(2.0),
        dp.SelfComposedDpEvent(
            dp.ComposedDpEvent([dp.LaplaceDpEvent(9.0), dp.GaussianDpEvent(9.0)]), 3
        ),
        dp.PoissonSampledDpEvent(0.3, dp.GaussianDpEvent(3.0)),
        dp.TruncatedSubsampledGaussianDpEvent(100, 0.2, 22, 4.0),
        dp.NoOpDpEvent(),
    ],
    ids=["laplace", "nested", "sampled", "truncated", "nothing"],
)
def test_earlier_releases_count_as_dp_accounting_counts_them(event):
    plan = make_plan(batch_size=60, noise_multiplier=6.0, spent=[event])
    expected = dp.ComposedDpEvent([event, dp.GaussianDpEvent(3.0)])
    assert plan.epsilon == pytest.approx(by_dp_accounting(expected), rel=1e-5)
    first = optimizer(plan).init(PARAMS)
    assert plan.epsilon_spent(first) == pytest.approx(by_dp_accounting(event), rel=1e-5)
    assert make_plan(batch_size=60, noise_multiplier=1e5, spent=plan.dp_event()).epsilon == (
        pytest.approx(plan.epsilon, rel=1e-4)
    )


def test_a_budget_covers_the_earlier_releases():
    first = make_plan()
    second = make_plan(noise_multiplier=None, epsilon=2.0, spent=[first.dp_event()])
    assert 1.99 < second.epsilon <= 2.0
    assert second.noise_multiplier > make_plan(noise_multiplier=None, epsilon=2.0).noise_multiplier
    assert make_plan(spent=first.dp_event()).epsilon == pytest.approx(make_plan(steps=8).epsilon)
    assert make_plan(spent=[dp.NonPrivateDpEvent()]).epsilon == math.inf
    with pytest.raises(ValueError, match=r"leaves nothing of epsilon=0\.5"):
        make_plan(noise_multiplier=None, epsilon=0.5, spent=[first.dp_event()])


def test_a_budget_may_be_little_more_than_many_small_earlier_losses():
    earlier = dp.SelfComposedDpEvent(dp.GaussianDpEvent(24_451.0), 10**4)  # Epsilon 0.00997.
    plan = make_plan(batch_size=60, noise_multiplier=None, epsilon=0.0105, spent=earlier)
    exact = gaussian_epsilon(math.hypot(100 / 24_451, 2 / plan.noise_multiplier), plan.delta)
    assert 0.99 * 0.0105 < exact <= plan.epsilon <= 0.0105


@pytest.mark.slow
def test_400_plans_each_in_the_spent_of_the_next():
    spent = ()
    for _ in range(400):
        plan = make_plan(batch_size=60, steps=1, noise_multiplier=200.0, spent=spent)
        spent = [plan.dp_event()]
    exact = gaussian_epsilon(math.sqrt(400) / 200, plan.delta)
    assert exact <= plan.epsilon <= 1.001 * exact
    assert f"epsilon = {math.ceil(1000 * exact) / 1000} " in plan.report()
    assert pickle.loads(pickle.dumps(plan)).epsilon == plan.epsilon


def test_compositions_may_be_nested_to_any_depth():
    event = step = dp.GaussianDpEvent(100.0)
    for _ in range(2499):
        event = dp.ComposedDpEvent([event, step])
    plan = make_plan(batch_size=60, spent=event)
    exact = gaussian_epsilon(math.hypot(50 / 100, 2 / 2.0), plan.delta)
    assert exact <= plan.epsilon <= 1.001 * exact
    assert plan.report().count("GaussianDpEvent") == len(plan.dp_event().events) - 1 == 2500


@pytest.mark.parametrize(
    "carried",
    [
        lambda event: event,
        lambda event: pickle.loads(pickle.dumps(event)),
        lambda event: dp.DpEvent.from_named_tuple(event.to_named_tuple()),
        lambda event: dp.SelfComposedDpEvent(dp.ComposedDpEvent([dp.NoOpDpEvent(), event]), 2),
        lambda event: make_plan(spent=event).dp_event(),
    ],
    ids=["as it is", "pickled", "as a tuple", "nested", "through a plan"],
)
def test_a_run_on_examples_says_nothing_of_a_person(carried):
    with pytest.raises(ValueError, match=r"protected single examples.*both plans with num_people"):
        make_plan(**PEOPLE, spent=carried(make_plan().dp_event()))


def test_runs_on_people_add_up_for_a_person_and_so_does_an_event_with_no_unit():
    twice = make_plan(**PEOPLE, steps=8).epsilon
    event = make_plan(**PEOPLE).dp_event()
    for spent in event, dp.SelfComposedDpEvent(event.event, event.count):
        assert make_plan(**PEOPLE, spent=spent).epsilon == pytest.approx(twice)


def test_a_row_can_turn_the_gradient_of_its_person_around():
    people = make_plan(**PEOPLE, batch_size=60)
    plan = make_plan(batch_size=60, spent=people.dp_event())
    exact = gaussian_epsilon(math.hypot(2 * math.sqrt(4) / 2.0, math.sqrt(4) / 2.0), plan.delta)
    assert exact <= plan.epsilon <= 1.001 * exact
    # The next plan still knows which of the steps were on people.
    later = make_plan(batch_size=60, noise_multiplier=1e5, spent=plan.dp_event())
    assert later.epsilon == pytest.approx(plan.epsilon, rel=1e-4)
    with pytest.raises(ValueError, match="Only for Gaussian steps"):
        make_plan(spent=StepsOnPeople(dp.LaplaceDpEvent(2.0), 1))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "step",
    [
        dp.PoissonSampledDpEvent(0.2, dp.GaussianDpEvent(4.0)),
        dp.TruncatedSubsampledGaussianDpEvent(60, 0.2, 14, 4.0),
    ],
    ids=["sampled", "truncated"],
)
def test_a_run_on_people_costs_a_row_what_dp_accounting_charges_for_a_replacement(step):
    plan = make_plan(spent=StepsOnPeople(step, 3))
    expected = by_dp_accounting(
        dp.SelfComposedDpEvent(step, 3), relation=dp.NeighboringRelation.REPLACE_ONE
    )
    assert plan.epsilon_spent(optimizer(plan).init(PARAMS)) == pytest.approx(expected, rel=1e-6)


def test_a_plan_that_forgets_what_was_spent_refuses_the_state():
    event = dp.GaussianDpEvent(5.0)
    state = optimizer(make_plan(spent=[event])).init(PARAMS)
    assert make_plan(spent=[event, event]).epsilon_spent(state) > 0
    with pytest.raises(ValueError, match="whose spent= held more"):
        make_plan().epsilon_spent(state)


@pytest.mark.parametrize(
    ("spent", "message"),
    [
        (1.0, "must hold dp-accounting events"),
        ([make_plan()], "must hold dp-accounting events"),
        ([dp.UnsupportedDpEvent()], "cannot account for"),
        ([dp.GaussianDpEvent(math.nan)], "a noise multiplier in spent"),
        ([dp.SelfComposedDpEvent(dp.GaussianDpEvent(1.0), -1)], "a count in spent"),
    ],
)
def test_bad_events(spent, message):
    with pytest.raises((TypeError, ValueError), match=f"PrivacyPlan: .*{message}"):
        make_plan(spent=spent)


def test_the_tradeoff_of_full_batches_is_the_gaussian_one_from_below():
    rates = np.array([[0, 1e-6, 0.01], [0.3, 0.9, 1]])
    exact = stats.norm.cdf(stats.norm.isf(rates) - math.sqrt(4) / 2.0)
    found = make_plan(batch_size=60).tradeoff(rates)
    assert np.all((found <= exact) & (found >= exact - 1e-4))
    assert make_plan(noise_multiplier=0).tradeoff([0.1]).tolist() == [0]


def test_the_tradeoff_of_a_run_that_hides_nearly_all_is_nearly_a_guess():
    rates = np.array([0.1, 0.5, 0.9])
    exact = stats.norm.cdf(stats.norm.isf(rates) - 1 / 20)
    found = make_plan(batch_size=60, steps=1, noise_multiplier=20).tradeoff(rates)
    assert np.all(found <= exact) and found == pytest.approx(exact, abs=1e-4)


def test_the_tradeoff_is_at_least_what_epsilon_alone_gives():
    plan, rates = make_plan(spent=dp.GaussianDpEvent(4.0)), np.linspace(0, 1, 21)
    found = plan.tradeoff(rates)
    assert np.all(found >= 1 - plan.delta - math.exp(plan.epsilon) * rates)
    assert np.all(found <= make_plan().tradeoff(rates))
    assert plan.tradeoff(0.5).shape == ()
    for bad in -0.1, [math.nan], "0.5":
        with pytest.raises(ValueError, match="from 0 to 1"):
            plan.tradeoff(bad)
    with pytest.raises(ValueError, match=r"epsilon_spent: delta must be .* at least 1e-13"):
        plan.epsilon_spent(straight()[1], delta=0)


def test_the_settings_can_be_read_and_not_written():
    plan = make_plan(clip_norm={"w": 1.0}, steps=10)
    plan.clip_norm["w"] = 9.0
    settings = {"num_examples": 60, "batch_size": 12, "clip_norm": {"w": 1.0}, "epochs": 2}
    settings |= {"delta": 1e-5, "noise_multiplier": 2.0, "steps": 10, "spent": (), "runs": 1}
    for name, value in settings.items():
        assert getattr(pickle.loads(pickle.dumps(plan)), name) == value
        with pytest.raises(AttributeError):
            setattr(plan, name, value)
    assert eval(repr(plan), vars(ox)).report() == plan.report()


def test_an_epsilon_far_above_the_reach_of_one_profile():
    exact = gaussian_epsilon(30.0, 1e-5)
    assert exact <= make_plan(batch_size=60, steps=900, noise_multiplier=1).epsilon <= 1.001 * exact


def test_an_earlier_event_that_holds_lists_and_so_has_no_hash():
    event = dp.dp_event.MixtureOfGaussiansDpEvent(50.0, [0.0, 1.0], [0.5, 0.5])
    assert make_plan(spent=event).epsilon > make_plan().epsilon


@pytest.mark.parametrize("first", [-3, 0, 2])
def test_a_profile_follows_the_definition_of_delta(first):
    losses = Losses(0.5, first, np.array([0.1, 0.2, 0.3, 0.15, 0.24]), infinite=0.01)
    epsilons, deltas = _composition.profile(losses, 0)
    excess = np.maximum(0, 1 - np.exp(epsilons[:, None] - 0.5 * losses.points))
    np.testing.assert_allclose(deltas, 0.01 + excess @ losses.chances, atol=1e-15)
