import sys
import threading
from unittest.mock import Mock

import pytest
import torch

from k3lab.rl.guard import Guard, Lost
from k3lab.rl.tasks import Context, Environment, Message, Step

REPLY = Message("assistant", ["hello"])


class Scripted(Environment):
    def __init__(self, call):
        self.call = call

    def reset(self):
        return self.call()

    def step(self, reply):
        return self.call()


@pytest.mark.parametrize(
    ("call", "kind", "detail"),
    [
        (lambda: {}["key"], "raised", "KeyError"),
        (sys.exit, "raised", "SystemExit"),
        (lambda: 1.0, "raised", "must return a Step"),
        (Step, "raised", "exactly one of"),
        (lambda: Step(reward=float("nan")), "not_finite", "nan"),
        (lambda: Step(reward="1"), "not_finite", "'1'"),
    ],
)
def test_a_fault_is_counted_and_reported(call, kind, detail, caplog):
    guard = Guard()
    for _ in range(5):
        pending = guard.step(Scripted(call), REPLY)
        assert pending.result() is pending.result()
        assert pending.result().kind == kind
    assert guard.lost == {kind: 5}
    assert [detail in record.getMessage() for record in caplog.records] == [True] * 3
    guard.close()
    assert "5 samples were lost" in caplog.text


def test_a_hang_is_abandoned_and_holds_up_no_other_call():
    guard, release, both = Guard(), threading.Event(), threading.Barrier(2)
    hanging = Scripted(release.wait)
    hanging.timeout = 0.05
    hung = guard.step(hanging, REPLY)
    others = [guard.step(Scripted(lambda: Step(reward=torch.tensor(both.wait()))), REPLY) for _ in range(2)]
    assert sorted(repr(call.result().reward) for call in others) == ["0.0", "1.0"]
    assert hung.result() == Lost("timeout", "its environment took more than 0.05 s")
    assert hung.done()
    release.set()


def test_reset_is_guarded_too():
    context = Context([Message("user", ["hi"])])
    assert Guard().reset(Scripted(lambda: context)).result() is context
    assert "must return a Context" in Guard().reset(Scripted(lambda: context.messages)).result().detail


def test_an_instant_environment_gets_no_thread_and_lets_an_interrupt_through():
    def instantly(call):
        environment = Scripted(call)
        environment.is_instant = True
        return Guard().step(environment, REPLY).result()

    assert instantly(lambda: Step(reward=threading.current_thread() is threading.main_thread())).reward == 1
    assert instantly(sys.exit).kind == "raised"
    with pytest.raises(KeyboardInterrupt):
        instantly(Mock(side_effect=KeyboardInterrupt))
