"""Agents for the environments' tests."""

from k3lab.agents.actions import Answer


def doing(*actions, answer="Done.", heard=None):
    """A script of fixed actions. What each gives back is added to `heard`."""

    def script(world):
        for action in actions:
            output = yield action
            if heard is not None:
                heard.append(output)
        yield Answer(answer)

    return script
