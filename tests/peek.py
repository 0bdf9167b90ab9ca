"""Ways for a test to look inside an agent, and to plant a fault there."""

import inspect
import textwrap


def head_weights(agent):
    """The weights that its head has names for, even where its last layer has more."""
    return agent._model.loss.flatten(agent._model.solver.weights)[0]


def head_anchors(agent):
    return agent._model.loss.flatten(agent._model.solver.current_anchors())[0]


def plant(monkeypatch, owner, name, right, wrong):
    """Replaces a piece of a function's source, which must be there."""
    function = getattr(owner, name)
    source, found = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), dict(function.__globals__), found)
    monkeypatch.setattr(owner, name, found[name])
