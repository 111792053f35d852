"""Events that know what they protect. To dp-accounting they are `SelfComposedDpEvent`s.

Users store events, by pickle or `to_named_tuple`, so these classes keep their names and place.
"""

import dp_accounting


class StepsOnExamples(dp_accounting.SelfComposedDpEvent):
    """Steps that bound what one example adds."""


class StepsOnPeople(dp_accounting.SelfComposedDpEvent):
    """Steps that bound what all the rows of one person add."""
