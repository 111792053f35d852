"""What the check of the loss adds to the time to compile a private step, in CPU time."""

import argparse
import functools
import gc
import time
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
import optax
import private_documents
import private_models
from private_workloads import MODELS, Workload, workload
from timing import hardware

import optix_ops as ox
from optix_ops._clipping import _over_examples

# All that `check_loss=False` turns off. The second is only for documents.
CHECKS = "check_loss", "check_padding"


def documents(kind: str) -> Workload:
    xs = private_documents.corpus(kind)[0][: private_documents.BATCH_SIZE]
    params = jax.jit(private_documents.Classifier().init)(jax.random.key(0), xs[:1])
    return Workload(private_documents.loss, params, (xs, np.zeros(len(xs), np.int32)))


WORKLOADS = {
    **{name: functools.partial(workload, name) for name in MODELS},
    **private_models.FAMILIES,
    **{f"{kind}-documents": functools.partial(documents, kind) for kind in ("flat", "nested")},
}


def measure(work: Workload) -> tuple[float, float]:
    """The seconds to trace and compile a step with empty caches: without the check, and of it.

    The check is timed where it runs, since it takes less than two compilations differ by.
    """
    grad, tx = ox.clipped_grad(work.loss, 1.0), ox.dpsgd(0.1, 1.0, 1.0, len(work.batch[0]))
    state, checking = tx.init(work.params), []

    def step(params: optax.Params, state: optax.OptState, batch: object) -> object:
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    def timed(check: Callable[..., None], *arguments: object) -> None:
        start = time.process_time()
        check(*arguments)
        checking.append(time.process_time() - start)

    checks = {x: functools.partial(timed, getattr(_over_examples, x)) for x in CHECKS}
    jax.clear_caches()
    gc.collect()
    start = time.process_time()
    with mock.patch.multiple(_over_examples, **checks):
        jax.jit(step).lower(work.params, state, work.batch).compile()
    return time.process_time() - start - sum(checking), sum(checking)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    print(hardware())
    print(f"{'':17}{'unchecked':>10}{'the check':>11}{'adds':>7}")
    for name in args.models:
        seconds, added = measure(WORKLOADS[name]())
        print(f"{name:17}{seconds:8.2f} s{added:9.3f} s{added / seconds:7.1%}", flush=True)


if __name__ == "__main__":
    main()
