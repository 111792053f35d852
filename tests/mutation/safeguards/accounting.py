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
            "earlier releases count",
            "(*self.earlier, (self.step, self.steps))",
            "((self.step, self.steps),)",
            "earlier_releases_count",
        ),
        (
            "the noise's end counts",
            "x.infinite + unmasked",
            "x.infinite",
            "the_end_of_the_noises_tail",
        ),
        (
            "calibration is verified",
            "while epsilon(with_truncation(noise)) > target:",
            "while False:",
            "calibration_adds_noise",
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
