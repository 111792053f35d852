"""The safeguards of examples that are documents."""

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
    "_clipping/_rows.py": [
        (
            "the checksum covers the outliers",
            "jax.tree.leaves(spills):",
            "[]:",
            "the_receipt_covers_every_array_of_an_outlier",
        )
    ],
}
