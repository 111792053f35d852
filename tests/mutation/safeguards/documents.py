"""The safeguards of examples that are documents."""

BY_FILE = {
    "_clipping/_stacks.py": [
        (
            "a document is cut to its own size",
            "(_resized(examples, size), is_member)",
            "(examples, is_member)",
            "the_loss_gets_each_document",
        ),
        (
            "a document counts at one size",
            "(own_size == size)",
            "(own_size <= size)",
            "a_run_takes_every_step",
        ),
    ]
}
