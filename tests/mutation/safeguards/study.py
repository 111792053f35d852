"""The safeguards of metrics, of the adaptive bound and of a budget."""

BY_FILE = {
    "_clipping/_gauges.py": [
        ("a metric is clipped", "jnp.clip(x, -1, 1)", "x", "one_example_moves_a_metric"),
        ("a NaN metric adds nothing", " & ~jnp.isnan(x)", "", "one_example_moves_a_metric"),
        (
            "a dropped example has no metric",
            "mask & jnp.isfinite(norms)",
            "mask",
            "one_example_moves_a_metric",
        ),
        (
            "padding has no metric",
            "mask & jnp.isfinite(norms)",
            "jnp.isfinite(norms)",
            "without_noise_each_step",
        ),
    ],
    "_clipping/_clipped_grad.py": [
        (
            "only its plan takes an adaptive bound",
            " if self._adapted is None else math.inf",
            "",
            "a_gradient_that_was_clipped_to_another",
        ),
    ],
    "_privacy/_run/_metrics.py": [
        (
            "the gradient pays for the metrics",
            "1 / math.sqrt(1 - self.share)",
            "1.0",
            "the_noise_of_each_part",
        ),
        (
            "metrics share their share",
            "len(self.gauges) / self.share",
            "1 / self.share",
            "the_noise_of_each_part",
        ),
    ],
    "_privacy/_run/_receipts.py": [
        (
            "the readings are the plan's",
            " or readings.gauges != gauges",
            "",
            "a_gradient_without_the_plans",
        ),
    ],
    "_privacy/_run/_optimizer.py": [
        (
            "the bound is the state's",
            "jnp.where(is_right_bound, ACCEPTED, _refusal.WRONG_BOUND)",
            "ACCEPTED",
            "a_gradient_that_was_clipped_to_another",
        ),
        (
            "the noise follows the bound",
            "sums.noised_means(",
            "sums._replace(bound=self.bounds.total).noised_means(",
            "the_noise_of_each_part",
        ),
        (
            "a refused step releases no metric",
            "_kept_unless(is_accepted, release.extras, state.released)",
            "release.extras",
            "a_gradient_that_was_clipped_to_another",
        ),
    ],
    "_privacy/_loading/_load.py": [
        (
            "a budget refuses before the data",
            "by_the_first_process(lambda: tally.check_budget(state), like=None)",
            "pass",
            "what_does_not_fit_is_refused_before",
        ),
    ],
    "_privacy/_counting/_tally.py": [
        (
            "a ledger learns of unseen steps",
            "self.room.record(self._cycles)",
            "pass",
            "steps_that_were_taken_without",
        ),
        (
            "a plan counts the ledger's steps",
            "totals[run.terms] += self._only_in_the_ledger(run)",
            "pass",
            "a_resume_is_charged",
        ),
    ],
    "_privacy/_budget/_room.py": [
        (
            "a run is charged whole",
            "self._whole if own and not is_fact else 0",
            "0",
            "a_run_is_on_disk_whole",
        ),
        (
            "the room is checked under the lock",
            "if not is_fact and not self._ledger.fits(changes):",
            "if False:",
            "of_two_loaders_that_each_fit",
        ),
        (
            "other processes' steps count",
            "max(self.counted_elsewhere(run), wanted[Payer(run, True)])",
            "wanted[Payer(run, True)]",
            "a_resume_is_charged",
        ),
        ("a copy has no grant", '{"_granted": self._used.copy()}', "{}", "copies_of_a_plan"),
        (
            "a child has no grant",
            "if self._process != os.getpid():",
            "if False:",
            "copies_of_a_plan",
        ),
    ],
    "_privacy/_budget/_journal.py": [
        (
            "writers take turns",
            'filelock.FileLock(f"{self._path}.lock")',
            "contextlib.nullcontext()",
            "processes_that_fork_one_run",
        ),
        (
            "an edit shows",
            " if stated == _hash_of(record, hash_before) else None",
            "",
            "an_edited_ledger",
        ),
        ("a missing line shows", "hash_before + json.dumps", "json.dumps", "an_edited_ledger"),
        (
            "a ledger cannot shrink",
            "if not text.startswith(self._text):",
            "if False:",
            "an_edited_ledger",
        ),
        ("only a line of ours is torn", " or not _may_be_torn(last)", "", "an_edited_ledger"),
        (
            "a ledger in memory is not forked",
            "if os.getpid() != self._process:",
            "if False:",
            "a_budget_without_a_path",
        ),
    ],
    "_privacy/_budget/_ledger.py": [
        (
            "a budget has one unit",
            "if self.unit not in (None, unit):",
            "if False:",
            "another_unit_size_or_promise",
        ),
        (
            "a budget has one size",
            "if population is not None and sizes - {population}:",
            "if False:",
            "another_unit_size_or_promise",
        ),
        (
            "noise is rounded down",
            "min(factor ** math.floor(math.log(noise, factor)), noise)",
            "factor ** math.ceil(math.log(noise, factor))",
            "very_many_kinds",
        ),
    ],
    "_privacy/_budget/_mean.py": [
        (
            "a mean's numbers are clipped",
            "np.clip(numbers, low, high)",
            "numbers",
            "each_number_is_clipped",
        ),
        (
            "d numbers have more noise",
            " * math.sqrt(len(self.x))",
            "",
            "the_noise_is_that_of_the_gaussian",
        ),
        (
            "a person counts once",
            "1 / np.bincount(owners)[owners]",
            "np.ones(len(owners))",
            "a_person_counts_once",
        ),
    ],
}
