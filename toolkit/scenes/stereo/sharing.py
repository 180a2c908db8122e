"""A pass over all views, shared among threads and processes. Each finished view is a file, which outlasts a stop."""

import hashlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolkit.common.files import written_atomically
from toolkit.common.sharing import OnAll, alone
from toolkit.images.threads import in_threads
from toolkit.scenes.stereo.searching import Search


class Workers(NamedTuple):
    folder: Path | None = None  # without one, this process does all the work and keeps nothing
    on_all: OnAll = alone

    def map(self, search: Search, title: str) -> list[np.ndarray]:
        images = range(len(search.sizes))
        if self.folder is None:
            return list(in_threads(search.depth_of, images, title))
        digest = hashlib.sha256()  # of all that the result depends on, so no other search's files are taken
        for values in search:
            digest.update(np.ascontiguousarray(values).data)
        self.folder.mkdir(parents=True, exist_ok=True)
        files = [self.folder / f"{digest.hexdigest()[:16]}-{image}.npy" for image in images]
        if missing := [(image, file) for image, file in enumerate(files) if not file.is_file()]:
            self.on_all(partial(_search_share, search, missing, title))
        return [np.load(file) for file in files]


def _search_share(search: Search, missing: list[tuple[int, Path]], title: str, rank: int, processes: int) -> None:
    def store(item: tuple[int, Path]) -> None:
        with written_atomically(item[1]) as file:
            np.save(file, search.depth_of(item[0]))

    list(in_threads(store, missing[rank::processes], title))
