import collections.abc
import dataclasses
import gc
import types
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from precise._core.nested import map_tensors, named_tensors, tensors_in

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    item: object


class Tagged(dict):
    tag = None


class Rows(list):
    pass


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Wrapped(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Registered:
    def __init__(self, item):
        self.item = item


pytree.register_pytree_node(Registered, lambda r: ([r.item], None), lambda v, _: Registered(*v))


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda t: [0, t], "[1]"),
        (lambda t: (t,), "[0]"),
        (lambda t: Pair(0, t), ".right"),
        (lambda t: {"k": t}, "['k']"),
        (lambda t: Tagged(k=t), "['k']"),
        (lambda t: Rows([t]), "[0]"),
        (lambda t: collections.deque([t], maxlen=3), "[0]"),
        (lambda t: types.MappingProxyType({1: t}), "[1]"),
        (lambda t: types.SimpleNamespace(a=t), ".a"),
        (lambda t: Wrapped(k=t), "['k']"),
        (lambda t: torch.fx.immutable_collections.immutable_list([t]), "[0]"),
        (Box, ".item"),
        (Registered, "[0]"),
    ],
)
def test_containers_keep_their_type_and_are_copied_only_to_change(wrap, path):
    x = torch.ones(2)
    value = wrap(x)
    assert named_tensors(value, "v") == [("v" + path, x)]
    assert map_tensors(lambda t: t, value) is value
    result = map_tensors(torch.neg, value)
    assert type(result) is type(value)
    assert tensors_in(result)[0].tolist() == [-1, -1]
    assert tensors_in(value)[0] is x


def test_keys_that_are_attributes_stay_so():
    assert map_tensors(torch.neg, Attributes(x=torch.ones(1))).x.item() == -1


def test_cycles_and_shared_containers_keep_their_shape():
    shared, untouched = [torch.ones(1)], [1]
    value = {"a": shared, "b": shared, "c": untouched}
    value["back"] = (value,)
    result = map_tensors(torch.neg, value)
    assert result["back"][0] is result
    assert result["a"] is result["b"]
    assert result["c"] is untouched
    assert [t.item() for t in tensors_in(result)] == [-1]
    assert map_tensors(torch.neg, value, copy_all=True)["c"] is not untouched


def test_deep_nesting_and_much_sharing_cost_their_size():
    value = [torch.ones(1)]
    for _ in range(3000):
        value = [value, value]
    assert [t.item() for t in tensors_in(map_tensors(torch.neg, value))] == [-1]


def test_a_module_is_no_container():
    @dataclasses.dataclass(eq=False)
    class Layer(torch.nn.Module):
        scale: torch.Tensor

    assert tensors_in(Layer(torch.ones(1))) == []


def test_results_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        result = weakref.ref(map_tensors(torch.neg, ([torch.ones(1)],))[0][0])
        assert result() is None
    finally:
        gc.enable()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.recursive(
        st.integers(0, 9).map(torch.tensor) | st.none() | st.text(max_size=1),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
            | st.dictionaries(st.integers(0, 3), inner)
        ),
    )
)
def test_agrees_with_pytree(value):
    expected = pytree.tree_map_only(torch.Tensor, torch.neg, value)
    assert map_tensors(torch.neg, value) == expected
    paths = pytree.tree_leaves_with_path(value)
    assert named_tensors(value) == [(pytree.keystr(p), t) for p, t in paths if torch.is_tensor(t)]


def test_compiles_whole():
    def negate(x):
        return map_tensors(torch.neg, {"a": [x, 1], "b": Pair(x, None), "c": Box(x)})

    result = torch.compile(negate, backend="eager", fullgraph=True)(torch.ones(1))
    assert [t.item() for t in tensors_in(result)] == [-1, -1, -1]
