"""The safeguards of the bound on an example."""

BY_FILE = {
    "_clipping/_rows.py": [
        ("the checksum covers the data", "jax.tree.leaves(own):", "[]:", "a_wrong_gradient_raises"),
        (
            "the checksum covers the mask",
            "_weighted_sums(self.mask, 1), self.mask",
            "np.uint32(0), self.mask",
            "a_wrong_gradient_raises",
        ),
    ],
    "_clipping/_batch.py": [
        ("a batch's data is Private", "conceal(self._rows.data)", "self._rows.data", "each_use_is"),
        ("a batch's mask is Private", "return Private(np.broad", "return (np.broad", "each_use_is"),
    ],
    "_clipping/_clipped_grad.py": [
        ("losses and aux are Private", "conceal((losses, aux))", "losses, aux", "each_use_is"),
        ("norms are Private", "else Private(norms)", "else norms", "each_use_is"),
    ],
    "_clipping/_call.py": [
        (
            "no Private reaches the loss",
            "check_public(function, params=model,",
            "dict(params=model,",
            "the_data_cannot_go_around",
        )
    ],
    "_clipping/_over_examples.py": [
        (
            "the loss is checked",
            "check_loss(self.function, call, self.has_aux)",
            "pass",
            "the_check_is_on_unless",
        )
    ],
    "_clipping/_loss_check/_check.py": [
        ("a table is refused", "if mark & TABLE:", "if False:", "the_data_set_is_found"),
        (
            "labels beside the batch are refused",
            "        _check_loss_of_one_example(function, call, has_aux, tables)\n",
            "",
            "the_labels_of_the_data_set",
        ),
        (
            "an argument may be a table",
            "if is_exempt else walk.shared(x)",
            "",
            "the_data_set_is_found",
        ),
    ],
    "_clipping/_loss_check/_walk.py": [
        (
            "a closure may hold a table",
            "map(self.shared, program.consts)",
            "map(_values.of_constant, program.consts)",
            "the_data_set_is_found",
        )
    ],
    "_clipping/_loss_check/_indexing.py": [
        (
            "only the batch may index a table",
            " and overall(places.marks) & (ROWS | LOST):",
            ":",
            "a_loss_that_reads_the_whole",
        ),
        (
            "a table's rows stay apart until it is indexed",
            " & (marks & TABLE != TABLE)",
            "",
            "a_loss_that_reads_the_whole",
        ),
    ],
    "_clipping/_loss_check/_marks.py": [
        (
            "a curve of a sum mixes",
            "has_several_rows(marks) | depends_on_count)",
            "depends_on_count)",
            "a_loss_that_mixes_is",
        ),
        (
            "a product of rows mixes",
            "return mixed_where(both, has(a, ROWS) & has(b, ROWS) & has_several_rows(both))",
            "return both",
            "a_loss_that_mixes_is",
        ),
        (
            "a sum of weights is no count",
            "WEIGHT | GIVEN | MIXED)",
            "MIXED)",
            "a_loss_that_mixes_is",
        ),
    ],
    "_clipping/_bounds.py": [
        (
            "approximate arithmetic has room",
            "_APPROXIMATION = 1 + 2.0**-19",
            "_APPROXIMATION = 1",
            "an_accelerator_leaves_room",
        ),
        (
            "clipping aims below the bound",
            "_SLACK = 1 + 2.0**-21",
            "_SLACK = 1",
            "the_rounding_of_the_weight",
        ),
    ],
    "_clipping/_microbatches.py": [
        (
            "what fills a piece is masked",
            "ranks < length",
            "ranks <= length",
            "losses_aux_and_masks",
        )
    ],
    "_per_example/_trace/_isolation.py": [
        (
            "a callback sees one example",
            'inner.params.get("vmap_method") not in _ONE_AT_A_TIME',
            "False",
            "code_with_a_batching_rule_of_its_own",
        ),
        (
            "a batching rule sees one example",
            "or has_users_batching_rule(inner)",
            "",
            "code_with_a_batching_rule_of_its_own",
        ),
        ("rbg keys draw apart", "or _draws_from_the_first_key(inner)", "", "xlas_own_generator"),
    ],
    "_per_example/_gradients.py": [
        (
            "collectives are refused",
            "        refuse_collectives(jaxpr.jaxpr)\n",
            "",
            "a_collective_in_the_loss",
        )
    ],
    "_per_example/_trace/_program.py": [
        (
            "remat keeps its barrier",
            "if _jaxpr.needs_barrier(eqn):",
            "if False:",
            "a_checkpointed_step_is_still",
        )
    ],
    "_per_example/_norms/_holders.py": [
        ("built sums are exact", ', 1, precision="highest"', ", 1", "products_on_a_cpu_ignore"),
        (
            "a built gradient with no weight adds nothing",
            "jnp.where(is_added, self.entries, 0)",
            "self.entries",
            "built_gradients_keep_the_bound",
        ),
        (
            "repeated ids are merged",
            "if self.ids.shape[-1] > 1:",
            "if False:",
            "4096_tokens_that_repeat",
        ),
        (
            "squares that underflow count",
            "cls(squares + lost,",
            "cls(squares,",
            "a_built_leaf_whose_squares_vanish",
        ),
    ],
    "_per_example/_arithmetic.py": [
        (
            "products are exact",
            "at(lax.Precision.HIGHEST)",
            "at(lax.Precision.DEFAULT)",
            "products_on_a_cpu_ignore",
        ),
        (
            "factors are rounded first",
            "x = _rounded_to(widen(x), format)",
            "x = widen(x)",
            "factors_are_rounded_and_computed_once",
        ),
        (
            "NaN is marked",
            "jnp.where(jnp.abs(x) < marker, x, marker)",
            "x",
            "rows_that_are_masked_or_not_finite",
        ),
        (
            "a factor is computed once",
            "lax.optimization_barrier(x.astype(dtype))",
            "x.astype(dtype)",
            "factors_are_rounded_and_computed_once",
        ),
        (
            "long sums go in stages",
            "while (length := x.shape[axis]) > LONGEST_SUM:",
            "while False:",
            "no_sum_of_squares_is_longer",
        ),
    ],
    "_per_example/_norms/_squares.py": [
        (
            "the margin covers rounding",
            "stop_gradient(for_rounding + for_underflow)",
            "stop_gradient(for_underflow)",
            "a_dense_term",
        ),
        (
            "the margin covers underflow",
            "stop_gradient(for_rounding + for_underflow)",
            "stop_gradient(for_rounding)",
            "squares_that_underflow_beside",
        ),
        (
            "the margin covers truncation",
            "_TRUNCATING = 3.0",
            "_TRUNCATING = 1.0",
            "a_tensor_core_counts",
        ),
        (
            "the margin covers a Gram matrix",
            "roundings * frobenius",
            "0 * frobenius",
            "a_dense_term",
        ),
        (
            "the margin covers a tied table",
            "2 * roundings * sizes.sum(2)",
            "0 * sizes.sum(2)",
            "all_three_kinds",
        ),
        (
            "the margin covers a shared matrix",
            "2 * roundings * size)",
            "0 * size)",
            "all_three_kinds",
        ),
        (
            "the margin covers terms that cancel",
            "_SPARE_ROUNDINGS) * norms**2",
            "_SPARE_ROUNDINGS) * 0 * norms",
            "all_three_kinds",
        ),
    ],
    "_per_example/_sums.py": [
        (
            "bfloat16 factors are marked before the sum",
            "subtrees = _marked_unless(all_finite, subtrees)",
            "pass",
            "bfloat16_factors_that_are_not_finite",
        ),
        (
            "the weight is of the upper norm",
            "for norm in (upper, estimate))",
            "for norm in (estimate, estimate))",
            "the_bound_holds_on_rows_that_nearly_cancel",
        ),
        (
            "a weighted factor is measured again",
            "is_sure &= (survives & (",
            "is_sure &= ((",
            "rounding_a_weighted_factor",
        ),
        (
            "a tiny weight is in doubt",
            "(weight >= _LEAST_WEIGHT)",
            "True",
            "a_weight_that_underflows",
        ),
        (
            "a masked row is left out",
            "is_sure, estimates, weights = mask,",
            "is_sure, estimates, weights = mask | True,",
            "rows_that_are_masked_or_not_finite",
        ),
    ],
    "_per_example/_norms/_one_by_one.py": [
        (
            "an example that is not finite is left out",
            "        is_kept &= is_finite\n",
            "",
            "an_example_that_is_not_finite_in_one_leaf",
        )
    ],
}
