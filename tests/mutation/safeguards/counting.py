"""The safeguards of the count of the batches that a plan hands out."""

BY_FILE = {
    "_privacy/_loading/_loader.py": [
        (
            "an indexed batch counts",
            "        self._count(Spans.between(position, position + 1))\n",
            "",
            "a_second_run_is_refused",
        ),
        (
            "a pickled loader counts",
            "        self._count(self._span)\n        return Loader",
            "        return Loader",
            "a_pickled_loader_or_slice",
        ),
        (
            "a forked loader counts",
            "loader._count(loader._span)",
            "pass",
            "a_loader_that_is_alive_at_a_fork",
        ),
        (
            "a second pass is refused",
            "if index and position in",
            "if False and position in",
            "a_second_pass_is_refused",
        ),
    ],
    "_privacy/_counting/_tally.py": [
        (
            "the room is checked",
            "if not self.room.take(",
            "if False and not self.room.take(",
            "a_second_run_is_refused",
        ),
        (
            "a child hands out nothing new",
            "if load.process != os.getpid():",
            "if False:",
            "a_loader_that_is_alive_at_a_fork",
        ),
        ("looks are limited", " or len(self._looks) >= _MOST_LOOKS", "", "sixteen_looks_are_free"),
        (
            "a look is one batch",
            "len(other.charged) == 1 and not other.forgiven",
            "True",
            "a_loader_that_does_not_fit",
        ),
        ("a look is not used", " and not is_used", "", "a_batch_that_a_state_has_used"),
        ("a look is not the last batch", " and not is_last", "", "the_last_batch_of_a_run"),
        (
            "a load that goes on was no look",
            "load.forgiven if load in self._looks else NONE",
            "NONE",
            "loaders_that_take_turns",
        ),
        (
            "prefetched batches are few",
            "min(_MOST_PREFETCHED, advance - len(origin.forgiven))",
            "advance",
            "prefetched_batches_are_free",
        ),
        (
            "prefetched batches are earned",
            "min(_MOST_PREFETCHED, advance - len(origin.forgiven))",
            "_MOST_PREFETCHED",
            "prefetched_batches_are_free",
        ),
        (
            "used batches are not spare",
            "origin.charged.since(origin.used_to)",
            "origin.charged.since(state.position)",
            "batches_that_a_shown_state",
        ),
        (
            "used batches count again",
            "self._charge(origin, origin.forgiven.before(state.position))",
            "pass",
            "batches_that_were_taken_for",
        ),
        (
            "steps from elsewhere count",
            "self._charge(run.elsewhere, run.unseen(state))",
            "pass",
            "a_run_from_another_process",
        ),
        (
            "a refusal has one retry",
            "if (state.refusals, state.position) in run.retried:",
            "if False:",
            "a_retry_is_free_once",
        ),
        (
            "a retry starts at the refused batch",
            "max(refused_position, state.position)",
            "state.position",
            "a_retry_frees_nothing_before",
        ),
        (
            "the rows keep their order",
            "if not same_order(order, run.order[0]):",
            "if False:",
            "with_bands_rows_that_were_shuffled",
        ),
        (
            "a cut cycle counts whole",
            "start = end_of_cycle(start, state.terms.bands)",
            "pass",
            "with_bands_a_new_process",
        ),
        (
            "an order that cannot be seen is a new one",
            "    if order is None:\n        return Account.empty(state)",
            "    order = order or bytes(32)",
            "with_bands_a_source_whose_order",
        ),
        (
            "forks that hit one group add up",
            "int(counts.max() - account.counts.max())",
            "int(-(-counts.sum() // len(counts)) + -account.counts.sum() // len(counts))",
            "with_bands_forks_that_hit",
        ),
    ],
    "_privacy/_counting/_history.py": [
        (
            "no fingerprint is pickled",
            'vars(self) | {"order": None}',
            "vars(self)",
            "nothing_that_is_saved_or_printed",
        ),
        (
            "other forks count",
            "load.parent == parent and load.after >= state.position",
            "True",
            "forks_are_counted",
        ),
    ],
    "_privacy/_plan.py": [
        (
            "an unknown run has the whole plan",
            "if state and self._tally.knows(state):",
            "if state:",
            "with_no_state_or_an_unknown",
        ),
    ],
}
