"""Saves a tree and restores it."""

import warnings

import flax.serialization


def round_trips(tree, blank, folder):
    """`tree` as Orbax and as Flax restore it into `blank`."""
    with warnings.catch_warnings():
        # Orbax 0.12 uses names that jax 0.12 deprecates.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "saved", {"tree": tree})
            checkpointer.wait_until_finished()
            from_orbax = checkpointer.restore(folder / "saved", {"tree": blank})["tree"]
    return from_orbax, flax.serialization.from_bytes(blank, flax.serialization.to_bytes(tree))
