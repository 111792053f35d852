"""The safeguards of the accountant."""

BY_FILE = {
    "_privacy/_accounting/_losses.py": [
        (
            "truncation is accounted",
            "if limit is None or limit >= n:",
            "if True:",
            "dp_accounting_gets_the_same_epsilon_with_heavy",
        ),
        (
            "a replacement moves the sum twice",
            "(noise / 2, gets_in",
            "(noise, gets_in",
            "dp_accounting_gets_the_same_epsilon_with_heavy",
        ),
        (
            "a changed row shifts both ways",
            "rate * replaces",
            "0",
            "a_row_can_turn_the_gradient",
        ),
        (
            "rare truncation counts",
            "x.infinite + is_full",
            "x.infinite",
            "truncation_that_is_too_rare",
        ),
    ],
    "_privacy/_accounting/_epsilon.py": [
        (
            "both directions count",
            "return max(_composition.epsilon_at",
            "return min(_composition.epsilon_at",
            "calibration_gives_what_it_gave",
        ),
        (
            "like releases add up",
            "counts[release] += count",
            "counts[release] = count",
            "a_budget_covers_the_earlier",
        ),
        (
            "the grid follows the request",
            "if refine and (factor",
            "if False and (factor",
            "many_small_losses_are_within",
        ),
        (
            "a changed row reaches twice as far",
            "(2 if step.replaces else 1)",
            "1",
            "a_changed_row_reaches",
        ),
        (
            "the noise's end counts",
            "x.infinite + unmasked",
            "x.infinite",
            "the_end_of_the_noises_tail",
        ),
    ],
    "_privacy/_accounting/_calibration.py": [
        (
            "calibration is verified",
            "while goal.spent(noise, limited=True) > goal.epsilon:",
            "while False:",
            "calibration_adds_noise",
        ),
        (
            "a budget covers the earlier releases",
            "releases = *self.earlier, (scheme.release(noise), self.times)",
            "releases = ((scheme.release(noise), self.times),)",
            "a_budget_covers_the_earlier",
        ),
    ],
    "_privacy/_accounting/_events.py": [
        (
            "a run on examples is refused for people",
            'case StepsOnExamples() if unit == "person":',
            "case StepsOnExamples() if False:",
            "a_run_on_examples_says_nothing",
        ),
        (
            "a row changes what its person adds",
            "release._replace(replaces=True)",
            "release",
            "a_row_can_turn_the_gradient",
        ),
        (
            "an event knows its unit",
            'StepsOnPeople if unit == "person" else StepsOnExamples',
            "dp.SelfComposedDpEvent",
            "a_run_on_examples_says_nothing",
        ),
    ],
    "_privacy/_settings.py": [
        (
            "earlier releases count",
            "self.earlier + self.releases(cycles)",
            "self.releases(cycles)",
            "earlier_releases_count",
        ),
        (
            "calibration covers all runs",
            "_room(scheme, length, int(runs))",
            "_room(scheme, length, 1)",
            "runs_share_the_budget",
        ),
        (
            "each run's last cycle counts",
            "runs * -(-steps // scheme.cycle)",
            "-(-runs * steps // scheme.cycle)",
            "each_of_several_banded_runs",
        ),
    ],
    "_privacy/_accounting/_composition.py": [
        (
            "rounding counts",
            "infinite + _ALLOWANCE",
            "infinite",
            "full_batches_give_the_closed_form_from_above",
        )
    ],
}
