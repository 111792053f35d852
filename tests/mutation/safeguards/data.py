"""The safeguards of reading data and ids."""

_EVERY_CONTAINER = "every_container_gives_the_same_rows"
_REFUSED = "what_cannot_be_read_exactly"

BY_FILE = {
    "_privacy/_loading/_containers.py": [
        (
            "data: a column of pandas is read by position",
            "node = from_series(name, node)",
            "pass",
            "a_plan_finds_each_persons_rows",
        ),
        (
            "data: a mapping is a dict",
            "None if has_examples else dict(node)",
            "None",
            _EVERY_CONTAINER,
        ),
        ("data: a null of pandas is refused", "if is_null.any():", "if False:", _REFUSED),
    ],
    "_privacy/_loading/_sources.py": [
        (
            "data: an example is copied before the next is read",
            "self.leaves, self._values(row), stacks,",
            "self.leaves, (self._values(row), self._values(0))[0], stacks,",
            _EVERY_CONTAINER,
        ),
        (
            "data: one thread at a time reads a source",
            "_LOCKS.setdefault(os.getpid(), threading.RLock())",
            "threading.RLock()",
            "threads_do_not_share_the_buffer",
        ),
        (
            "data: examples have one dtype",
            "if not self._can_join(kind, leaf.kind):",
            "if False:",
            "an_odd_example_that_load_did_not_see",
        ),
        (
            "data: examples have one shape",
            "if array.shape != leaf.shape:",
            "if False:",
            "an_odd_example_that_load_did_not_see",
        ),
    ],
    "_privacy/_loading/_numbers.py": [
        ("data: a number must fit", "if is_lost.any():", "if False:", _REFUSED),
        (
            "data: a masked entry is refused",
            "if not marks_missing(rows) and",
            "if False and",
            _REFUSED,
        ),
    ],
    "_privacy/_loading/_readers.py": [
        (
            "data: a large file is checked as it is read",
            "not self.is_checked or",
            "False or",
            "a_large_memory_map",
        ),
    ],
    "_privacy/_loading/_arrow.py": [
        ("data: a null of Arrow is refused", "if array.null_count:", "if False:", _REFUSED),
    ],
    "_privacy/_loading/_memory_maps.py": [
        (
            "data: a worker reads the file that was loaded",
            "if _hash(array) != expected:",
            "if False:",
            "a_memory_map_that_differs",
        ),
    ],
    "_privacy/_loading/_data.py": [
        (
            "data: most rows are free of NaN",
            "if 2 * lost > len(lines):",
            "if False:",
            "data_that_is_nan_in_most_rows",
        ),
    ],
    "_privacy/_loading/_ids.py": [
        (
            "ids: a null is no person",
            "_refuse_missing(_is_no_id(ids))",
            "pass",
            "ids_are_read_by_position",
        ),
        (
            "ids: a null of a chunked dictionary is seen",
            "if _arrow.is_arrow_array(people):",
            "if False:",
            "ids_are_read_by_position",
        ),
        (
            "ids: a masked entry is no person",
            "_refuse_missing(np.ma.getmaskarray(ids))",
            "pass",
            "a_masked_id",
        ),
        (
            "ids: 'nan' is no person",
            "_refuse_missing(np.array(spells_missing)[owners])",
            "pass",
            "an_id_that_is_missing_is_refused_as_text",
        ),
        (
            "ids: -1 is no person",
            "_refuse_missing(owners == 0)",
            "pass",
            "the_integers_that_stand_for_a_missing_id",
        ),
        (
            "ids: no float has lost digits",
            "if found.any():",
            "if False:",
            "ids_that_may_have_lost_digits",
        ),
    ],
    "_privacy/_loading/_people.py": [
        (
            "ids: a person gives no row twice",
            "is_taken[turns[found]] = True",
            "pass",
            "subsets_are_those_of_floyds_method",
        ),
    ],
}
