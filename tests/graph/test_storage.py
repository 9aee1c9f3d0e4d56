"""Snapshots keep their value and views stay live, in any order of use."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dragonlite.core.storage import Storage

ACTIONS = ["write", "clear", "view", "edit", "snapshot", "drop view", "drop snapshot"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(ACTIONS), max_size=25))
def test_storage_behaves_as_one_array_with_copies(actions):
    storage, model, views, snapshots = Storage((4,)), np.zeros(4), [], []
    for number, action in enumerate(actions, start=1):
        if action == "write":
            model[:] = number
            storage.write(model)
        elif action == "clear":
            model[:] = 0
            storage.clear()
        elif action == "view":
            views.append(storage.view()[1:])
        elif action == "edit":
            (views[0] if views else storage.view()[1:])[0] = model[1] = -number
        elif action == "snapshot":
            snapshots.append((storage.snapshot(), model.tolist()))
        else:
            del (views if action == "drop view" else snapshots)[:1]
        assert storage.read().tolist() == model.tolist()
        assert all(view.tolist() == model[1:].tolist() for view in views)
        assert all(snapshot.read().tolist() == then for snapshot, then in snapshots)


def test_contents_stay_until_the_memory_must_grow():
    storage = Storage.of(np.arange(6.0))
    storage.resize((2,))
    storage.resize((2, 3))
    assert storage.read().tolist() == [[0, 1, 2], [3, 4, 5]]
    storage.resize((7,))
    assert not storage.read().any()
