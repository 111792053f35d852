"""The safeguards of a run: its samples, noise, receipts and count."""

BY_FILE = {
    "_privacy/_sampling.py": [
        (
            "the accountant is told of the limit",
            "self.group_size, self.max_batch_size)",
            "self.group_size)",
            "a_batch_is_cut_at_the_limit",
        ),
        (
            "a large batch is cut at random",
            "chosen[np.sort(order[:limit])]",
            "chosen[:limit]",
            "truncation_keeps_a_uniform",
        ),
        (
            "a group's last turn counts",
            "-(-steps // self.groups)",
            "steps // self.groups",
            "epsilon_follows_from_the_updates",
        ),
        (
            "each step has its own sample",
            'step.to_bytes(8, "little")',
            'b""',
            "batches_are_independent_poisson",
        ),
        (
            "the groups take turns",
            "(step - starts.astype(np.int64))",
            "(starts.astype(np.int64))",
            "epsilon_follows_from_the_updates",
        ),
    ],
    "_privacy/_privatize.py": [
        (
            "the least noise is kept",
            "jnp.minimum(state.noise_multiplier, jnp.float32(self._noise_multiplier))",
            "state.noise_multiplier",
            "a_state_remembers_its_worst",
        ),
        (
            "the highest rate is kept",
            "self._highest_rate(state.sampling_rate)",
            "state.sampling_rate",
            "a_state_remembers_its_worst",
        ),
        (
            "a full count stops",
            "jnp.where(count > state.count, self._noise_multiplier, jnp.nan)",
            "self._noise_multiplier",
            "a_step_count_that_cannot_grow",
        ),
        (
            "shards are summed first",
            "_gradient_input.check_summed_over_shards(self._bounds.function, sums)",
            "pass",
            "inside_shard_map_the_sums",
        ),
    ],
    "_privacy/_plan.py": [
        (
            "batches are cut at the limit",
            "chosen = self._settings.sampler.sample(",
            "chosen = dataclasses.replace(self._settings.sampler, max_batch_size=size).sample(",
            "a_batch_is_cut_at_the_limit",
        ),
        (
            "a run keeps its limit",
            "sampler = self._settings.sampler_of(progress.terms)\n        size",
            "sampler = self._settings.sampler\n        size",
            "a_batch_is_cut_at_the_limit",
        ),
        (
            "a second run is told",
            "self._served.add(_fingerprint(progress))",
            "pass",
            "a_second_init_is_warned",
        ),
    ],
    "_privacy/_loading/_loader.py": [
        (
            "loaded batches are cut at the limit",
            "self._sampler.sample(",
            "dataclasses.replace(self._sampler, max_batch_size=self._size).sample(",
            "a_batch_is_cut_at_the_limit",
        )
    ],
    "_privacy/_run/_optimizer.py": [
        (
            "the receipt is checked",
            "(x == tag for x in receipts)",
            "(True for x in receipts)",
            "a_wrong_gradient_raises",
        ),
        (
            "every leaf's receipt is checked",
            "for receipt in distinct.values()]",
            "for receipt in distinct.values()][:1]",
            "a_wrong_gradient_raises",
        ),
        (
            "the state's plan is checked",
            "is_same_plan & (state.next_tag == tag)",
            "state.next_tag == tag",
            "a_wrong_state_gets_no_step",
        ),
        (
            "the state's tag is checked",
            "is_same_plan & (state.next_tag == tag)",
            "is_same_plan",
            "a_wrong_state_gets_no_step",
        ),
        (
            "a refusal lasts",
            "jnp.where(state.refusal == _refusal.ACCEPTED, refusal, state.refusal)",
            "refusal",
            "where_nothing_can_raise",
        ),
        (
            "a refused step hides the data",
            "jnp.where(is_accepted, self.terms.noise_multiplier, jnp.nan)",
            "self.terms.noise_multiplier",
            "a_refused_step_shows",
        ),
        (
            "a refused update is NaN",
            "jnp.where(is_accepted, x, jnp.nan)",
            "x",
            "a_refused_step_shows",
        ),
        (
            "each step has its own noise",
            "gaussian_like(state.secret, step,",
            "gaussian_like(state.secret, 0 * step,",
            "through_the_optimizer_every_part",
        ),
        (
            "checked shards are summed first",
            "_gradient_input.check_summed_over_shards(_NAME, sums)",
            "pass",
            "shards_with_parameters_of_their_own",
        ),
    ],
    "_privacy/_mechanism.py": [
        (
            "the noise's memory is sealed",
            "return memory.memory_seal == _seal(",
            "return True or _seal(",
            "a_memory_that_was_changed",
        ),
        (
            "the bands' norm is at most 1",
            "np.nextafter(rounded, np.float32(0))",
            "np.nextafter(rounded, np.float32(2))",
            "the_stored_coefficients",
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
            "another plan's state has no epsilon",
            "    _check_same_plan(function, recorded, planned)\n",
            "",
            "the_error_names_the_setting",
        ),
        (
            "an unchecked state is accountable",
            "check_accountable(function, state, planned.noise_multiplier, sampler)",
            "pass",
            "a_plan_that_would_under_report",
        ),
    ],
    "_privacy/_gradient_input.py": [
        (
            "the bound fits the noise",
            "not is_traced(limit) and not bound <=",
            "False and not bound <=",
            "what_shows_before_anything_runs",
        ),
        (
            "two trees have two bounds",
            "bound * math.sqrt(trees)",
            "bound",
            "gradients_that_would_break",
        ),
    ],
    "_privacy/_random/_keys.py": [
        (
            "a compiled init draws anew",
            "if not traced and not is_compiled:",
            "if True:",
            "every_init_draws_a_secret",
        ),
        (
            "devices share one secret",
            "jax.lax.psum(secret, axes) if axes else secret",
            "secret",
            "every_init_draws_a_secret",
        ),
    ],
    "_privacy/_random/_normal.py": [
        (
            "leaves have their own numbers",
            "(low + entries, high) if slabs <= 1",
            "(low, high) if slabs <= 1",
            "no_two_entries_share_a_number",
        ),
        (
            "a run starts at its own entry",
            "[skipped : skipped + count]",
            "[:count]",
            "a_later_run_goes_on",
        ),
        (
            "a block's rows go to different entries",
            "block[4 * i : 4 * i + 4]",
            "block[:4]",
            "the_noise_is_standard_normal",
        ),
        (
            "little noise has a long tail",
            "[: self.blocks_per_radius]",
            "[:1]",
            "the_noise_ends_where",
        ),
        (
            "the long tail has words of its own",
            "low | np.uint32(_BLOCKS)",
            "low",
            "a_second_block_gives",
        ),
    ],
}
