"""The safeguards of a run: its secret, the check of each step, and what a refusal leaves."""

BY_FILE = {
    "_privacy/_loading/_secret.py": [
        (
            "each load draws a secret",
            "from_the_system(count)",
            "secret_words(np.array(state.run_id), 0, b'', count)",
            "forks_of_one_checkpoint_have",
        ),
        (
            "a load's id is no part of its secret",
            "words[SECRET_WORDS:], order)",
            "words[:2], order)",
            "nothing_that_is_saved_or_printed",
        ),
        (
            "processes share a secret",
            "return all_words[0],",
            "return words,",
            "two_processes_each_read",
        ),
        (
            "processes share an order",
            "if not all(same_order(",
            "if False and all(same_order(",
            "two_processes_each_read",
        ),
        (
            "processes share a state",
            "if (places != place).any():",
            "if False:",
            "two_processes_each_read",
        ),
    ],
    "_privacy/_loading/_batches.py": [
        (
            "each step's noise has its own key",
            'self.secret, first_with_key, b"noise"',
            'self.secret, 0, b"noise"',
            "a_batch_holds_the_secret_of_no",
        ),
        (
            "batches are cut at the limit",
            "self.scheme.sample(",
            "dataclasses.replace(self.scheme, max_batch_size=self.size).sample(",
            "a_batch_is_cut_at_the_limit",
        ),
        (
            "a run has the noise that it recorded",
            "multiplier_bits(self.state.terms.noise_multiplier)",
            "multiplier_bits(self.planned.noise_multiplier)",
            "a_plan_adopts_the_noise",
        ),
    ],
    "_privacy/_loading/_load.py": [
        (
            "a run keeps its limit",
            "settings.scheme_of(state.terms)",
            "settings.scheme_of(settings.terms)",
            "a_batch_is_cut_at_the_limit",
        ),
    ],
    "_privacy/_settings.py": [
        (
            "an adopted noise fits the budget",
            "and self.epsilon({recorded: self.room}) <= self.target",
            "",
            "a_plan_adopts_the_noise",
        ),
        (
            "a run's last cycle counts",
            "-(-steps // scheme.cycle)",
            "(steps // scheme.cycle)",
            "with_bands_runs_add",
        ),
    ],
    "_privacy/_run/_message.py": [
        (
            "a batch is bound to its run",
            "checksum(run_id, recorded,",
            "checksum(recorded,",
            "batches_that_were_kept",
        ),
        (
            "a batch is bound to its plan's noise",
            "BINDING_TERMS + 1",
            "BINDING_TERMS",
            "the_optimizer_of_a_plan_with_other",
        ),
    ],
    "_privacy/_run/_receipts.py": [
        (
            "every leaf's message is read",
            "*(jnp.all(other == message) for other in other_messages),",
            "",
            "a_wrong_gradient_raises",
        ),
        (
            "all leaves are of one call",
            "*(other == origin for other in other_origins),",
            "",
            "a_wrong_gradient_raises",
        ),
        (
            "floats were not scaled",
            "abs(x - rows) <= _ROUNDING * rows",
            "x == x",
            "a_wrong_gradient_raises",
        ),
        ("no leaf comes twice", "< len(receipts):", "< 0:", "what_shows_before_anything_runs"),
    ],
    "_privacy/_run/_optimizer.py": [
        (
            "the tag is checked",
            "do_receipts_agree & (message[_message.TAG] == tag)",
            "do_receipts_agree",
            "a_wrong_gradient_raises",
        ),
        ("the step is checked", "(step == state.private_steps) & ", "", "a_wrong_gradient_raises"),
        (
            "a cut cycle stays cut",
            " & (skipped_turns >= state.skipped_turns)",
            "",
            "with_bands_a_loader_from_before",
        ),
        (
            "the state's plan is checked",
            "= is_same_plan & is_memory_intact",
            "= is_memory_intact",
            "a_wrong_state_gets_no_step",
        ),
        (
            "the state's seal is checked",
            " & (state.seal == _seal_of(state))",
            "",
            "a_wrong_state_gets_no_step",
        ),
        (
            "a refusal lasts",
            "is_whole & is_current & is_due",
            "is_whole & is_due",
            "a_refused_step_and_all_later",
        ),
        (
            "the first refused batch is recorded",
            "(state.refusal == ACCEPTED) | verdict.is_current",
            "jnp.array(True)",
            "a_refused_step_and_all_later",
        ),
        (
            "a refused step hides the data",
            "_zero_unless(is_accepted, release.means)",
            "release.means",
            "a_refused_step_and_all_later",
        ),
        (
            "a refused update is zero",
            "updates = _zero_unless(is_accepted, updates)",
            "pass",
            "a_refused_step_and_all_later",
        ),
        (
            "a refused step keeps the inner state",
            "_kept_unless(is_accepted, inner, state.inner)",
            "inner",
            "a_refused_step_and_all_later",
        ),
        (
            "no Private reaches the optimizer",
            "check_public(NAME, params=params, **extra_args)",
            "pass",
            "the_batchs_loss_cannot_reach",
        ),
        (
            "checked shards are summed first",
            "_sums.check_summed_over_shards(NAME, sums)",
            "pass",
            "shards_with_parameters_of_their_own",
        ),
    ],
    "_privacy/_run/_refusal.py": [
        (
            "an ensemble has no common batch",
            "    if axes[1] is None:\n        raise refusal_error(SHARED_BATCH)",
            "    if axes[1] is None:\n        return cause, axes[0]",
            "models_under_vmap_cannot",
        ),
        (
            "an ensemble has no copies of a batch",
            ".sum(1) > 1",
            ".sum(1) < 0",
            "models_under_vmap_cannot",
        ),
    ],
    "_raising.py": [
        (
            "donated arguments are not lost",
            " and not _donates(module.module)",
            "",
            "a_step_that_donates",
        ),
    ],
    "_privacy/_run/_progress.py": [
        (
            "an altered state has no epsilon",
            "    _check_intact(function, state)\n",
            "",
            "a_wrong_state_gets_no_step",
        ),
        (
            "a refused state has no epsilon",
            "if is_refused and not retry:",
            "if False:",
            "a_refused_step_and_all_later",
        ),
        (
            "another plan's state has no epsilon",
            "    _check_same_plan(function, recorded, settings)\n",
            "",
            "the_error_names_the_setting",
        ),
    ],
    "_privacy/_run/_find_state.py": [
        (
            "nothing records the gradient in front",
            " or any(map(_records, jax.tree.leaves(link, _records)))",
            "",
            "around_the_others_are_refused",
        ),
        (
            "no wrapper skips steps",
            "and not isinstance(node, _HARMLESS)",
            "and False",
            "around_the_others_are_refused",
        ),
    ],
    "_migrate.py": [
        (
            "an altered old state is not made whole",
            "if tag != _old_tag(secret, words, steps):",
            "if False:",
            "what_does_not_fit_is_an_error",
        ),
        (
            "an old run's rate fits the plan",
            "if np.float32(rate) > np.float32(",
            "if False and np.float32(",
            "what_does_not_fit_is_an_error",
        ),
        (
            "an unchecked run keeps its noise",
            "if noise != np.float32(planned.noise_multiplier):",
            "if False:",
            "a_migrated_run_keeps",
        ),
        (
            "a checked run keeps its terms",
            "planned._replace(**recorded).words()",
            "planned.words()",
            "a_migrated_run_keeps",
        ),
    ],
}
