"""The safeguards of examples that are documents."""

_REFUSED = "a_loss_that_counts_the_padding"
_PASSES = "a_loss_that_leaves_the_padding_out"
_TRACED = "a_traced_argument_may_be"

BY_FILE = {
    "_clipping/_stacks/_by_size.py": [
        (
            "a document is cut to its own size",
            "resized(examples, size), None",
            "resized(examples, stack.width), None",
            "the_loss_gets_each_document",
        ),
        (
            "a document counts at one size",
            "(own_size == size)",
            "(own_size <= size)",
            "a_run_takes_every_step",
        ),
    ],
    "_clipping/_stacks/_map.py": [
        (
            "map gets a document at its own size",
            "f(resized(example, size))",
            "f(resized(example, min(size * 2, width)))",
            "no_document_changes_the_gradient",
        )
    ],
    "_clipping/_stacks/_spill.py": [
        (
            "an outlier brings nothing of the next one",
            "offsets < stack.size[..., None]",
            "offsets < size + 0 * stack.size[..., None]",
            "a_person_gives_the_mean_of_their_documents_of_which",
        ),
        (
            "a spill is read in the order of its pieces",
            "jnp.argsort(spill.place.ravel())",
            "jnp.arange(spill.pieces)",
            "outliers_have_the_gradients",
        ),
        (
            "a spill is read only whole",
            "spill.place.size != spill.pieces",
            "False",
            "a_batch_with_an_outlier_cannot",
        ),
    ],
    "_clipping/_stacks/_stack.py": [
        (
            "keys are looked for at a size that no document decides",
            "return resized(batch, SMALLEST)",
            "return batch",
            "no_document_changes_the_dropout",
        )
    ],
    "_clipping/_over_examples.py": [
        (
            "padding: a loss that counts it is refused",
            "check_padding(self.function, call, self.has_aux)",
            "pass",
            "the_mean_of_a_document",
        )
    ],
    "_clipping/_padding_check/_check.py": [
        ("padding: a full document is tried", "(*_SHORT, self.size)", "_SHORT", _REFUSED),
        ("padding: a short document is tried", "(*_SHORT, self.size)", "[self.size]", _REFUSED),
        ("padding: a model of 32 rows is tried", "_SIZES = (32, 16)", "_SIZES = (32,)", _REFUSED),
        ("padding: a rounding is no gap", " and self._is_steady(a - b, number, rows)", "", _PASSES),
        ("padding: no mask is made up", " or _cuts_a_mask(jaxpr, unknown)", "", _TRACED),
    ],
    "_clipping/_padding_check/_made_up.py": [
        ("padding: a frozen table may hide it", "table[:1] = 0", "pass", _TRACED),
        ("padding: two depths fit each other", "if len(depths) == 1 else 1", "", _PASSES),
    ],
    "_clipping/_padding_check/_replay.py": [
        ("padding: draws are constant", "if name in _jaxpr.DRAWS:", "if False:", _PASSES),
        (
            "padding: no callback is run",
            'if eqn.effects or "callback" in name:',
            "if False:",
            "made_up_numbers_reach_no_callback",
        ),
    ],
    "ragged/_attention/_tiles.py": [
        (
            "attention: the steps that another example needs write nothing",
            "jnp.where(i < own_visits, own_first + i, key_count)",
            "own_first + i",
            "under_vmap_a_long_neighbour",
        )
    ],
    "_clipping/_rows.py": [
        (
            "the checksum covers the outliers",
            "jax.tree.leaves(spills):",
            "[]:",
            "the_receipt_covers_every_array_of_an_outlier",
        )
    ],
}
