"""Makes each step's `Batch` from the data, the secret and the step, with NumPy alone."""

import dataclasses

import numpy as np

from optix_ops._clipping._batch import Batch, batch_of
from optix_ops._clipping._rows import Rows, Sampling
from optix_ops._privacy._loading._data import Data
from optix_ops._privacy._loading._people import People
from optix_ops._privacy._random._keys import SECRET_WORDS
from optix_ops._privacy._random._words import Words, secret_words
from optix_ops._privacy._run import _message
from optix_ops._privacy._run._progress import Progress
from optix_ops._privacy._run._state import Terms
from optix_ops._privacy._schemes._scheme import Scheme


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Batches:
    """The batches of one `load`.

    Attributes:
      state: the one that it was called with, with the turns and steps that this load leaves out.
      planned: the terms of the plan, which the optimizer's plan must share.
      size: the rows of a whole batch, or its people.
      own_rows: those of this process.
      shards: over how many equal parts, one for each device, the real rows are spread.
    """

    data: Data
    people: People | None
    scheme: Scheme
    secret: Words
    load_id: Words
    state: Progress
    planned: Terms
    size: int
    own_rows: slice
    shards: int

    def at(self, position: int) -> Batch:
        run_id = np.array(self.state.run_id, np.uint32)
        chosen = self.scheme.sample(self.secret, run_id, position)
        if self.people is not None:
            chosen = self.people.choose(chosen, self.secret, position)
        indices = np.full((self.size, *chosen.shape[1:]), -1)
        indices[: len(chosen)] = chosen
        # Three secret words for each row. They are independent of all else, so it is of no
        # account which row an example is in. From here on they travel with it.
        words = secret_words(self.secret, position, b"rows", 3 * self.size).reshape(-1, 3)
        # The real rows are dealt like cards, so that all devices finish together. With two, the
        # batch (a, b, c, -, -, -) becomes (a, c, -) and (b, -, -).
        dealt = np.arange(self.size).reshape(-1, self.shards).T.ravel()
        indices, identity, random = indices[dealt], words[dealt, :2], words[dealt, 2]

        body = self._body(position)
        tag = _message.tag_of(run_id, self.state.terms.words(), self.planned, body)
        own = self.own_rows
        parts = _message.parts_of(tag, self.state.refusals, body, random)[own]
        data, mask = self.data.read(indices, own), indices[own] >= 0
        sampling = Sampling(self.data.length, self.scheme.batch_size / self.size)
        return batch_of(Rows(data, mask, identity[own], parts, sampling).with_parts(parts))

    def _body(self, position: int) -> _message.Body[np.ndarray]:
        first, skipped, lost = self.state.steps, self.state.skipped_turns, self.state.lost_steps
        step = position - skipped
        first_with_key = position - step % self.scheme.steps_per_key
        return _message.Body(
            counts=np.array([step, first, skipped, lost], np.uint32),
            noise_multiplier=_message.multiplier_bits(self.state.terms.noise_multiplier),
            load_id=self.load_id,
            noise_secret=secret_words(self.secret, first_with_key, b"noise", SECRET_WORDS),
            memory_secret=secret_words(self.secret, 0, b"memory", SECRET_WORDS),
        )
