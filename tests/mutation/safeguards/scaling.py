"""The safeguards of normalized weights."""

BY_FILE = {
    "_per_example/_rules/_scaling.py": [
        (
            "a weight stays divided by its largest entries",
            "if is_few and not _keeps_in_range(second.value, first.value):",
            "if is_few:",
            "a_direction_of_any_size",
        )
    ]
}
