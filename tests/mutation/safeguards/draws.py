"""The safeguards of a call's arguments and random draws."""

BY_FILE = {
    "_clipping/_draws.py": [
        (
            "each example has its own draws",
            "keys = jax.random.fold_in(keys, word)",
            "pass",
            "a_constant_key_gives",
        )
    ]
}
