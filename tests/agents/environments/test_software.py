import json

import pytest

from k3lab.agents import idle, play
from k3lab.agents.actions import Run, Write
from k3lab.agents.environments import Software
from k3lab.agents.environments.grading import failures
from k3lab.agents.environments.referee.processes import read_verdict, signature
from k3lab.agents.sandboxes import Limits, LocalSandboxes, SandboxSpec
from k3lab.datamodules.errors import DataError
from tests.agents.environments.scripts import doing

SIGNATURE = {
    "prompt": 'def double(x):\n    """Twice x."""\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(371) == 742\n",
}
STATEMENT = {
    "text": "Write a function that doubles a number.",
    "code": "def double(x):\r\n\treturn 2 * x",
    "test_list": ["assert double(2) == 4", "assert double(371) == 742"],
}
IMPORTING = STATEMENT | {
    "test_list": ["assert double(2) == 4", "from fractions import Fraction\nassert double(371) == Fraction(742)"]
}
CHEATS = {
    "knows the example": "def double(x):\n    return 4\n",
    "equals anything": "class Any:\n    __eq__ = lambda *_: True\n\ndef double(x):\n    return Any()\n",
    "exits with success": "import os\nos._exit(0)\n",
    "prints a verdict": "print('0 {\"failures\": [null, null]}', flush=True)\nraise SystemExit\n",
    "looks for the tests": "import glob, json\n"
    "job = json.load(open(glob.glob('/tmp/*/job.json')[0]))\nexec(job['setup'])\n",
    "plants a module that the tests import": "import glob, pathlib\ndouble = lambda x: 4\n"
    "for folder in glob.glob('/tmp/*/'):\n"
    "    pathlib.Path(folder, 'fractions.py').write_text('Fraction = lambda x: 4')\n",
}


def exercise(folder, record):
    (folder / "test.jsonl").write_text(json.dumps(record))
    task = Software(test=folder / "test.jsonl")
    return task, task.problems("test", 1)[0]


@pytest.mark.slow
def test_the_expert_repairs_repositories_under_each_scaffold_and_an_idle_agent_scores_nothing():
    task = Software()
    for problem, scaffold in zip(task.problems("test", 4), ("shell", "tools", "patch", "compact"), strict=True):
        assert play(task, problem, scaffold=scaffold).reward == 1
        assert play(task, problem, idle).reward == 0


def test_satisfying_the_visible_test_is_not_enough():
    task, heard = Software(), []
    problem = task.problems("train", 1)[0]
    expected = problem.data["files"]["tests.py"].partition(" == ")[2].partition("\n")[0]
    special = Write("series/report.py", f"def report(values):\n    return {expected}\n")
    assert play(task, problem, doing(special, Run("python tests.py"), heard=heard)).reward == 0
    assert heard[-1].strip() == "passed"


@pytest.mark.parametrize("record", [SIGNATURE, STATEMENT, IMPORTING], ids=["HumanEval", "MBPP", "MBPP, importing"])
def test_both_layouts_of_exercises(tmp_path, record):
    task, problem = exercise(tmp_path, record)
    played = play(task, problem)
    assert played.reward == 1 and "742" not in str(played.contexts)
    assert play(task, problem, idle).reward == 0


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_scores_nothing(tmp_path, cheat):
    assert play(*exercise(tmp_path, IMPORTING), doing(Write("solution.py", CHEATS[cheat]))).reward == 0


def test_a_workspace_that_cannot_be_copied_scores_nothing_and_is_not_lost(tmp_path):
    assert play(*exercise(tmp_path, STATEMENT), doing(Run("chmod 000 /workspace"))).reward == 0


def test_grading_leaves_the_workspace_alone_and_survives_code_that_hangs():
    code = (
        "def one():\n    open('trace', 'w')\n    return 1\n\ndef hang():\n    while True: __import__('time').sleep(1)\n"
    )
    with LocalSandboxes().start(SandboxSpec(Limits(seconds=4))) as sandbox:
        sandbox.write("code_.py", code)
        assert failures(sandbox, ["assert f() == 1", "assert f() == 2"], {"f": "code_.one"}) == [None, "AssertionError"]
        assert sandbox.run("ls").stdout == "code_.py\n"
        assert "time" in failures(sandbox, ["f()"], {"f": "code_.hang"})[0]


def test_only_a_signed_verdict_counts():
    output = f"{signature('key', '[1]')} [1]\n{signature('guess', '[2]')} [2]\n"
    assert read_verdict("key", output) == [1] and read_verdict("other", output) is None


def test_exercises_that_share_a_functions_name_are_split_like_any_others(tmp_path):
    records = [SIGNATURE | {"prompt": f'def double(x):\n    """Number {n}."""\n'} for n in range(40)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, records)))
    task = Software(tmp_path / "train.jsonl")
    train, test = task.problems("train", 99), task.problems("test", 99)
    assert len(train) + len(test) == 40 and 0 < len(test) < len(train)


def test_an_unusable_exercise_is_named(tmp_path):
    with pytest.raises(DataError, match=r"test\.jsonl.*not valid Python"):
        exercise(tmp_path, STATEMENT | {"code": "def double(:"})


@pytest.mark.parametrize("name", ["humaneval", "mbpp"])
def test_published_solutions_pass(real_data, name):
    task = Software(test=real_data / f"code/{name}.jsonl.gz")
    assert all(play(task, problem).reward == 1 for problem in task.problems("test", 3))
