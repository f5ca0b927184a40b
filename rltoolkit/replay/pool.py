"""Storage for rows that several windows share."""

import numpy as np

from rltoolkit.replay.rows import Schema, as_bytes, from_bytes

_GROWTH_BYTES = 64 * 2**20


class RowPool:
    """Reference-counted rows in one array, which grows as it fills. Row 0 is the padding row."""

    def __init__(self, schema: Schema) -> None:
        self._dtype = schema.row
        self._rows = as_bytes(schema.padding()).copy()
        self._references = np.ones(1, np.int64)  # the pool itself refers to the padding, so it is never freed
        self._free = np.zeros(1, np.int64)  # a stack of free places, of which the first _num_free count
        self._num_free = 0

    @property
    def num_rows(self) -> int:
        """Rows in use, without the padding."""
        return len(self._rows) - self._num_free - 1

    def add(self, rows: np.ndarray) -> np.ndarray:
        """Stores rows, held once by the caller, and returns their places."""
        if len(rows) > self._num_free:
            self._grow(len(rows) - self._num_free)
        self._num_free -= len(rows)
        places = self._free[self._num_free : self._num_free + len(rows)][::-1].copy()
        self._rows[places] = as_bytes(rows)
        self._references[places] = 1
        return places

    def get(self, places: np.ndarray) -> np.ndarray:
        """Copies of the rows, in the shape of `places`."""
        return from_bytes(self._rows.take(places, axis=0), self._dtype)

    def hold(self, places: np.ndarray) -> None:
        """Adds a reference to each of these rows."""
        np.add.at(self._references, places.ravel(), 1)

    def release(self, places: np.ndarray) -> None:
        """Drops a reference to each of these rows. The place of a row that has none left becomes free."""
        places = places.ravel()
        np.subtract.at(self._references, places, 1)
        unused = np.unique(places[self._references[places] == 0])
        self._free[self._num_free : self._num_free + len(unused)] = unused[::-1]
        self._num_free += len(unused)

    def _grow(self, needed: int) -> None:
        old, width = self._rows.shape
        added = max(needed, min(old, _GROWTH_BYTES // width))
        # In place: realloc moves the pages of a large array without copying them. No view of these exists.
        self._rows.resize((old + added, width), refcheck=False)
        self._references.resize(old + added, refcheck=False)
        self._free.resize(old + added, refcheck=False)
        self._free[self._num_free : self._num_free + added] = np.arange(old, old + added)[::-1]
        self._num_free += added
