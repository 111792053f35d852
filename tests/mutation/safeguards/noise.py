"""The safeguards of samples, clipped sums and noise, with bands or without."""

BY_FILE = {
    "_privacy/_schemes/_poisson.py": [
        (
            "the accountant is told of the limit",
            "self.candidates, self.max_batch_size)",
            "self.candidates)",
            "a_batch_is_cut_at_the_limit",
        ),
        (
            "a batch is cut at the limit",
            "truncated(secret, step, chosen, self.max_batch_size)",
            "chosen",
            "truncation_keeps_a_uniform",
        ),
    ],
    "_privacy/_schemes/_sampling.py": [
        (
            "a large batch is cut at random",
            "chosen[np.sort(order[:limit])]",
            "chosen[:limit]",
            "truncation_keeps_a_uniform",
        ),
    ],
    "_privacy/_schemes/_banded.py": [
        (
            "the groups take turns",
            "(step - starts.astype(np.int64))",
            "(starts.astype(np.int64))",
            "epsilon_follows_from_the_updates",
        ),
        (
            "the noise's memory is sealed",
            "return memory.memory_seal ==",
            "return True or memory.memory_seal ==",
            "a_memory_that_was_changed",
        ),
        (
            "the bands' norm is at most 1",
            "np.nextafter(rounded, np.float32(0))",
            "np.nextafter(rounded, np.float32(2))",
            "the_stored_coefficients",
        ),
        (
            "a load starts from zero",
            "jnp.where(moment.is_first, moment.step, self.correlated_since)",
            "self.correlated_since",
            "each_load_starts_its_correlation",
        ),
        (
            "a refused step stores no noise",
            "jnp.where(is_accepted, new, old)",
            "new",
            "a_refused_step_stores_nothing",
        ),
    ],
    "_privacy/_schemes/_redrawn.py": [
        (
            "redrawn: a load starts from zero",
            "jnp.where(step >= since, by_age[age], 0)",
            "by_age[age]",
            "redrawn_noise_follows_its_formula",
        ),
        (
            "redrawn: a block has one key",
            "        return self.cycle\n",
            "        return 1\n",
            "redrawn_noise_follows_its_formula",
        ),
    ],
    "_privacy/_schemes/_block_strategy.py": [
        (
            "redrawn: no column is longer than 1",
            "weights = _rounded(",
            "weights = np.float32(",
            "no_column_of_the_strategy",
        ),
    ],
    "_privacy/_random/_cipher.py": [
        (
            "past noise is encrypted",
            "x ^ pad for",
            "x for",
            "past_noise_is_stored_under_pads",
        ),
        (
            "each step has its own pads",
            "step.astype(np.uint32)",
            "np.uint32(0)",
            "past_noise_is_stored_under_pads",
        ),
        (
            "the next key is no block of noise",
            "*np.zeros(4, np.uint32)",
            "*np.ones(4, np.uint32)",
            "each_step_of_privatize_replaces",
        ),
    ],
    "_privacy/_random/_chacha.py": [
        (
            "the next key cannot be undone",
            "lax.concatenate(rows, 0) + start",
            "lax.concatenate(rows, 0)",
            "each_step_of_privatize_replaces",
        ),
    ],
    "_privacy/_random/_words.py": [
        (
            "each step has its own sample",
            'step.to_bytes(8, "little")',
            'b""',
            "batches_are_independent_poisson",
        ),
    ],
    "_privacy/_random/_keys.py": [
        (
            "a compiled init draws anew",
            "if not traced and not is_compiled:",
            "if True:",
            "every_init_draws_words",
        ),
        (
            "devices share what init draws",
            "jax.lax.psum(drawn, axes) if axes else drawn",
            "drawn",
            "every_init_draws_words",
        ),
    ],
    "_privacy/_random/_normal.py": [
        (
            "parts of a model have their own noise",
            "repr(list(names)).encode()",
            'b""',
            "one_key_on_two_parts",
        ),
    ],
    "_privacy/_random/_tiles.py": [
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
            "[: self.kind.blocks]",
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
    "_privacy/_loading/_batches.py": [
        (
            "each load has its own pads",
            'secret_words(self.secret, 0, b"memory"',
            'secret_words(0 * self.secret, 0, b"memory"',
            "past_noise_is_stored_under_pads",
        ),
    ],
    "_privacy/_run/_optimizer.py": [
        (
            "another load's past noise is not read",
            "jnp.any(body.load_id != state.load_id) | (step == first_step)",
            "step == first_step",
            "a_step_starts_from_zero_after",
        ),
        (
            "a load with a key starts from zero",
            "jnp.any(body.load_id != state.load_id) | (step == first_step)",
            "jnp.any(body.load_id != state.load_id)",
            "each_load_starts_its_correlation",
        ),
        (
            "each step has its own noise",
            "gaussian_like(key, step,",
            "gaussian_like(body.memory_secret, 0 * step,",
            "through_the_optimizer_every_part",
        ),
    ],
    "_privacy/_transforms.py": [
        (
            "each step replaces the key",
            "next_secret(key))",
            "key)",
            "each_step_of_privatize_replaces",
        ),
        (
            "a cast key is refused",
            "        _check_state(self._bounds.function, state)\n",
            "",
            "a_key_that_was_cut_or_cast",
        ),
        (
            "shards are summed first",
            "_sums.check_summed_over_shards(self._bounds.function, sums)",
            "pass",
            "inside_shard_map_the_sums",
        ),
    ],
    "_privacy/_sums.py": [
        (
            "the bound fits the noise",
            "not is_traced(limit) and not bound <=",
            "False and not bound <=",
            "gradients_that_would_break",
        ),
        (
            "two trees have two bounds",
            "bound * math.sqrt(trees)",
            "bound",
            "gradients_that_would_break",
        ),
    ],
}
