"""The safeguards of frozen leaves, weights, text and Keras."""

_OF_ANY_SIZE = "weights_scale_the_clipped_gradients_of_any_size"
_BAD_KERAS = "bad_input_is_named_and_changes_nothing"
_RESUMED = "a_resumed_run_equals_one_that_never_stopped"

BY_FILE = {
    "_clipping/_weights.py": [
        ("weight: at most 1", "jnp.minimum(ratio, 1)", "ratio", "a_person_has_the_mean_weight"),
        ("weight: at least 0, and no NaN", "jnp.where(ratio > 0,", "jnp.where(True,", _OF_ANY_SIZE),
    ],
    "_clipping/_over_examples.py": [
        (
            "weight: reads no other example",
            "            if self.weighting:\n",
            "            if False:\n",
            "a_weight_that_reads_the_other_examples",
        ),
    ],
    "_clipping/_bounds.py": [
        (
            "wrt: the noise covers all bounds that are in use",
            "math.hypot(*in_use)",
            "in_use[0]",
            "a_bound_whose_leaves_are_all_frozen",
        ),
    ],
    "keras/_fit.py": [
        ("keras: no validation_split", "if validation_split:", "if False:", _BAD_KERAS),
        (
            "keras: the run is recorded at each step",
            "self.record.words = _record.words_of(history.state)",
            "pass",
            _RESUMED,
        ),
        (
            "keras: the epochs that the user names are counted",
            "elif initial_epoch and record.words is None:",
            "elif False:",
            "weights_with_no_record_count_the_epochs",
        ),
        (
            "keras: a run that has ended is shown to the plan",
            "batches = self._load(data, people)\n",
            "batches = self._load(data, people, is_new=not is_resumed)\n",
            "a_second_run_of_a_model_is_counted",
        ),
    ],
    "keras/_validation.py": [
        (
            "keras: no validation on the training data",
            "if _is_part_of(given.x, training.x):",
            "if False:",
            _BAD_KERAS,
        ),
    ],
    "keras/_record.py": [
        ("keras: a file of weights holds the run", 'store["words"] = self.words', "pass", _RESUMED),
    ],
    "keras/_step.py": [
        (
            "keras: no layer keeps statistics",
            "raise _writes_error(model, variable)",
            "pass",
            _BAD_KERAS,
        ),
    ],
}
