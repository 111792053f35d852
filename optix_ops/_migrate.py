"""Opens what earlier releases stored. No other code knows their formats.

Both trees are flattened to `{path: array}`, in which Flax's, Orbax's and JAX's own containers look
alike. The entries of each private state are rewritten there, and then `like` is filled by path.

Formats 1 and 2 differ from today's in their private states:

    privatize        count, key (2 words), noise_multiplier, sampling_rate
    plan.optimizer   private_steps, secret, plan_terms, next_tag, refusal, noise_memory, inner

Up to format 3, the state of `local_steps` had a `span` in the place of its `watch`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._compression._copies import Watch
from optix_ops._privacy._random._words import Words, scrambled
from optix_ops._privacy._run._state import CHECKED_FIELDS, CheckedState, Terms
from optix_ops._privacy._schemes._banded import BandedMemory
from optix_ops._trees import PyTree

_Path = tuple[str, ...]
_Flat = dict[_Path, Any]

_OLD_PRIVATIZE = "count", "key", "noise_multiplier", "sampling_rate"
_OLD_CHECKED = "private_steps", "secret", "plan_terms", "next_tag", "refusal"
# The terms that format 2 recorded, each as a float64.
_OLD_TERMS = (
    "population",
    "batch_size",
    "noise_multiplier",
    "bands",
    "rows_per_person",
    "max_batch_size",
    "earlier_epsilon",
)


def migrate(stored: PyTree, like: PyTree) -> PyTree:
    """The tree of `like`, with the values of a checkpoint of this or any earlier release.

    Parameters, inner states, steps and a run's settings carry over, so its epsilon is what it had
    spent. The secret that old private states held is dropped: delete the old file, or keep it as
    secret as the data. The state of `optax.chain(plan.privatize(), inner)`, `dpsgd` or `dpadam`
    may become that of `plan.optimizer(inner)`, on your word that it took the plan's batches.
    Anything stored that has no place in `like`, or the reverse, is an error, but for the last
    metrics and an adaptive bound, which a run may take up or drop.

    Args:
      stored: the checkpoint, restored with no target, as by `flax.serialization.msgpack_restore`
        or by Orbax's `restore(path)`.
      like: the same tree as your program makes it now, with a new state from `init`.

    Example:
      >>> import jax.numpy as jnp, numpy as np, optix_ops as ox
      >>> stored = {
      ...     "count": np.int32(7), "key": np.uint32([1, 2]),
      ...     "noise_multiplier": np.float32(1), "sampling_rate": np.float32(-64),
      ... }
      >>> state = ox.migrate(stored, ox.privatize(1.0, 1.0, 64).init(jnp.zeros(3)))
      >>> int(state.count), state.key.shape
      (7, (8,))
    """
    found, wanted = _flattened(stored), _flattened(like)
    for place in _places_of(tuple(CHECKED_FIELDS), wanted):
        old, new = _take(found, place), _below(wanted, place)
        found |= _at(place, _with_extras_of(new, _to_checked(old, new)))
    for place in _places_of(_OLD_PRIVATIZE, found):
        if (*place, "key") in wanted:
            count = _take(found, place)["count",]
            found |= _at(place, {("count",): count, ("key",): _value(wanted[*place, "key"])})
    for place in _places_of(Watch._fields, wanted):
        found |= _at(place, _watch_from_span(found, place, _below(wanted, place)))
    _check_same_places(found, wanted)
    leaves = [_fitted(path, found[path], leaf) for path, leaf in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _flattened(tree: PyTree) -> _Flat:
    flat = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = tuple(leaf_name((key,)) for key in keys)
        # NNX keeps each array as the `value` of a variable, which a checkpoint may or may not show.
        flat[path[:-1] if path[-1:] == ("value",) else path] = leaf
    return flat


def _places_of(fields: tuple[str, ...], flat: _Flat) -> list[_Path]:
    """The paths of the nodes that have all these fields."""
    places = [path[:-1] for path in flat if path[-1:] == fields[:1]]
    return [place for place in places if all((*place, name) in flat for name in fields)]


def _below(flat: _Flat, place: _Path) -> _Flat:
    return {path[len(place) :]: x for path, x in flat.items() if path[: len(place)] == place}


def _at(place: _Path, flat: _Flat) -> _Flat:
    return {place + path: x for path, x in flat.items()}


def _take(flat: _Flat, place: _Path) -> _Flat:
    """Removes what lies below `place`, and returns it."""
    return {path: flat.pop(place + path) for path in _below(flat, place)}


def _value(leaf: object) -> np.ndarray:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError("migrate: a state in like must come from init, not eval_shape.")
    return np.asarray(leaf)


def _to_checked(old: _Flat, like: _Flat) -> _Flat:
    """The entries of today's `CheckedState`, from whatever is stored in its place."""
    is_checked, privatized = () in _places_of(_OLD_CHECKED, old), _places_of(_OLD_PRIVATIZE, old)
    if not is_checked and len(privatized) != 1:
        return old
    fields = {name: _value(like[name,]) for name in CHECKED_FIELDS}
    planned = Terms.from_words(fields["plan_terms"])
    if is_checked:
        fields |= _fields_of_checked(old, planned)
        inner = _below(old, ("inner",))
    else:
        [place] = privatized
        fields |= _fields_of_privatize(_take(old, place), planned)
        inner = _rest_of_chain(old, place, _below(like, ("inner",)))
    state = CheckedState(**fields, noise_memory=(), released={}, inner=()).sealed()  # type: ignore[arg-type]
    memory = _blank_memory(old, _below(like, ("noise_memory",)), state.private_steps)
    return _flattened(state) | _at(("noise_memory",), memory) | _at(("inner",), inner)


def _with_extras_of(like: _Flat, state: _Flat) -> _Flat:
    """A run may take up metrics or an adaptive bound, or drop them."""
    held = _take(state, ("released",))
    extras = {path: held.get(path, x) for path, x in _below(like, ("released",)).items()}
    return state | _at(("released",), extras)


def _fields_of_checked(old: _Flat, planned: Terms) -> dict[str, np.ndarray]:
    steps, secret, words, tag, refusal = (np.asarray(old[name,]) for name in _OLD_CHECKED)
    if tag != _old_tag(secret, words, steps):
        raise ValueError(
            "migrate: the stored state of plan.optimizer was altered, or only partly saved, so no "
            "epsilon holds for it. Use a checkpoint that has it as update returned it."
        )
    recorded = dict(zip(_OLD_TERMS, words.astype("<u4").view("<f8").tolist(), strict=True))
    for name in "bands", "rows_per_person":
        if recorded[name] != getattr(planned, name):
            raise ValueError(
                f"migrate: the stored run has {name}={recorded[name]:.0f}, and the plan of like "
                f"has {getattr(planned, name)}. Make that plan with the run's first arguments."
            )
    fields = {"private_steps": steps, "plan_terms": planned._replace(**recorded).words()}
    if refusal:
        fields |= {"refusal": refusal, "refusals": np.ones_like(steps), "refused_step": steps}
    if not secret[2:].any():  # A run with `key=` had its two words for a secret, and stays a test.
        fields["test_key"] = np.array([1, *secret[:2]], np.uint32)
    return fields


def _old_tag(secret: Words, terms: Words, steps: np.ndarray) -> Words:
    def digest(words: Words) -> Words:
        places = scrambled(np.arange(1, len(words) + 1, dtype=np.uint32))
        return scrambled(words.astype(np.uint32) ^ places).sum(dtype=np.uint32, keepdims=True)

    run = scrambled(digest(secret)) + digest(terms)
    return scrambled(run + scrambled(steps.astype(np.uint32).reshape(1))) | np.uint32(1)


def _fields_of_privatize(old: _Flat, planned: Terms) -> dict[str, np.ndarray]:
    """The old state has the least noise and the highest rate of any step, as float32.

    A negative rate is minus a batch size, and 0 means that neither was recorded.
    """
    count, _, noise, recorded = (np.asarray(old[name,]) for name in _OLD_PRIVATIZE)
    if planned.bands > 1 or planned.rows_per_person:
        raise ValueError(
            "migrate: a run of privatize had no bands and no people, so only a plan without them "
            "can go on with it."
        )
    rate = -float(recorded) / planned.population if recorded < 0 else float(recorded)
    if np.float32(rate) > np.float32(planned.batch_size / planned.population):
        raise ValueError(
            f"migrate: the stored run sampled at the rate {rate:.6g}, and the plan of like at "
            f"{planned.batch_size / planned.population:.6g}, so it would under-report epsilon. "
            "Make that plan with the run's first arguments."
        )
    if noise != np.float32(planned.noise_multiplier):
        # With its shortest digits, which are those that a plan was given.
        planned = planned._replace(noise_multiplier=float(str(np.float32(noise))))
    return {"private_steps": count, "plan_terms": planned.words()}


def _rest_of_chain(old: _Flat, place: _Path, like: _Flat) -> _Flat:
    """The inner state, from a chain in which `privatize` had this place.

    `chain(privatize, a)` becomes `a` and `chain(privatize, a, b)` becomes `chain(a, b)`. Empty
    states leave no entries, so it takes `like` to tell which of the two it was.
    """
    if not place or not old:
        return old

    def moved_up(link: str) -> str:
        return str(int(link) - 1) if link.isdigit() else link

    as_a_chain = {(moved_up(path[0]), *path[1:]): x for path, x in old.items()}
    is_one_link = len({path[0] for path in old}) == 1
    if is_one_link and as_a_chain.keys() != like.keys():
        return {path[1:]: x for path, x in old.items()}
    return as_a_chain


def _blank_memory(old: _Flat, like: _Flat, steps: jax.Array) -> _Flat:
    """The run's own coefficients. Its past noise was stored in the clear, and is dropped."""
    if (weights := old.get(("noise_memory", "band_weights"))) is None:
        return like
    past_noise = list(_below(like, ("past_noise",)).values())
    return _flattened(BandedMemory(weights, past_noise, steps, steps).sealed(steps))


def _watch_from_span(found: _Flat, place: _Path, like: _Flat) -> _Flat:
    """Takes an old `span` out of `found`. A pickle has it under the name of the new field."""
    state = place[:-1]
    span = found.pop((*state, "span"), found.pop(place, None))
    if span is None:
        return {}
    every = _value(like["every",])
    steps = np.asarray(found[*state, "count"]) % every
    # How far the copies have gone since the last round is not known, so any distance is in reach.
    reach = np.asarray(span) + (np.finfo(np.float32).max / 4 if steps else 0)
    reach = np.broadcast_to(reach.astype(np.float32), like["reach",].shape)
    sketch = np.zeros(like["sketch",].shape, np.float32)
    return _flattened(Watch(steps, every, reach, sketch, np.False_))  # type: ignore[arg-type]


def _check_same_places(found: _Flat, wanted: _Flat) -> None:
    def some(paths: set[_Path]) -> str:
        names = sorted("/".join(path) for path in paths)
        return f"{len(names)} ({', '.join(names[:5])}{', ...' * (len(names) > 5)})"

    missing, extra = wanted.keys() - found.keys(), found.keys() - wanted.keys()
    problems = [f"like has entries that are not stored: {some(missing)}"] * bool(missing)
    problems += [f"stored entries have no place in like: {some(extra)}"] * bool(extra)
    if problems:
        raise ValueError(
            f"migrate: {'; and '.join(problems)}. Make like with the same model, the same "
            "optimizer and the same tree around them as the program that saved the checkpoint."
        )


def _fitted(path: _Path, value: PyTree, like: PyTree) -> PyTree:
    """`value` as an array of the kind of `like`, and on its devices."""
    if not hasattr(like, "dtype"):  # Such as the step of a new `TrainState`, which is an int.
        return value
    if _is_key(like) and not _is_key(value):
        value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(like))
    elif not hasattr(value, "dtype"):
        value = np.asarray(value, like.dtype)
    if value.shape != like.shape or not _holds_exactly(like.dtype, value):
        raise ValueError(
            f"migrate: '{'/'.join(path)}' is stored as {value.dtype}{list(value.shape)}, which "
            f"does not fit {like.dtype}{list(like.shape)} in like."
        )
    value = value if value.dtype == like.dtype else value.astype(like.dtype)
    if isinstance(like, np.ndarray | np.generic):
        return np.asarray(value)
    is_placed = getattr(like, "committed", True) and like.sharding is not None
    return jax.device_put(value, like.sharding) if is_placed else jnp.asarray(value)


def _is_key(x: PyTree) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _holds_exactly(dtype: np.dtype, value: PyTree) -> bool:
    if value.dtype == dtype:
        return True
    value = np.asarray(value)
    return np.array_equal(value.astype(dtype).astype(value.dtype), value, equal_nan=True)
