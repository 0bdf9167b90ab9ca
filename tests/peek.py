"""The weights that an agent's head has names for, even where its last layer has more."""


def head_weights(agent):
    return agent._model.loss.flatten(agent._model.solver.weights)[0]


def head_anchors(agent):
    return agent._model.loss.flatten(agent._model.solver.current_anchors())[0]
