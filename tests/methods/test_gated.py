from itertools import permutations

import pytest
from zoo import conversation, load, picture

from contrafuse import TPCD, Engine, GatedTPCD
from contrafuse.errors import InputError
from contrafuse.methods.gated import Verdict

GATES = ("surface", "branch", "task-prior", "answer")
SAYS = {"A": "John Smith", "B": "Mary Jones", "-": "I cannot read it."}
TIMES = {"A": "3:05", "B": "4:10", "-": "I cannot tell if it is 3:05."}

# The judged, safe and TPCD answers (two values, or an abstention), and whether each of GATES fires.
TRUTH = {
    "AAA": "x...",
    "AAB": "x...",
    "AA-": "x...",
    "ABA": "x...",
    "ABB": "x...",
    "AB-": "x..x",
    "A-A": "xxx.",
    "A-B": "xxx.",
    "A--": "xxxx",
    **{f"-{safe}{tpcd}": "...." for safe in SAYS for tpcd in SAYS},
}


def answers(row, texts=SAYS):
    return dict(zip(("judged", "safe", "tpcd"), (texts[letter] for letter in row), strict=True))


@pytest.mark.parametrize("row", TRUTH)
def test_truth_table(row):
    verdicts = [GatedTPCD(gate).judge("text", answers(row)) for gate in GATES]
    assert "".join("x" if verdict.fired else "." for verdict in verdicts) == TRUTH[row]
    assert [verdict.chosen for verdict in verdicts] == ["tpcd" if x == "x" else "judged" for x in TRUTH[row]]


@pytest.mark.parametrize("row", TRUTH)
def test_the_task_prior_alone_depends_on_the_task(row):
    fired = "".join(
        "x" if GatedTPCD(gate).judge("time", answers(row, TIMES)).fired else "." for gate in GATES
    )
    assert fired == TRUTH[row][:2] + TRUTH[row][0] + TRUTH[row][3]


@pytest.mark.parametrize(("task", "fired"), [("intent", True), ("object", False)])
def test_the_task_prior_covers_intent(task, fired):
    assert GatedTPCD("task-prior").judge(task, answers("AAA", {"A": "Yes."})).fired == fired


@pytest.mark.parametrize("gate", GATES)
def test_dropping_streams_never_changes_the_verdict(gate):
    method = GatedTPCD(gate)
    for row in TRUTH:
        whole = answers(row)
        for order in permutations(whole):
            known, outcome = {}, method.judge("text", {})
            for name in order:
                if not isinstance(outcome, Verdict) and name in outcome:
                    known[name] = whole[name]
                    outcome = method.judge("text", known)
            assert outcome.fired == method.judge("text", whole).fired
            assert outcome.chosen in outcome.answers


def test_streams_that_cannot_matter_are_not_asked_for():
    assert GatedTPCD("surface").judge("text", {}) == {"judged", "tpcd"}
    assert GatedTPCD("branch").judge("text", {"safe": SAYS["A"]}) == {"judged"}
    assert GatedTPCD("answer").judge("text", {"tpcd": SAYS["A"]}) == {"judged"}
    assert GatedTPCD("answer").judge("text", {"judged": SAYS["-"]}).answers == {"judged": SAYS["-"]}


def test_values_are_compared_after_normalising():
    verdict = GatedTPCD().judge("time", {"judged": "3:05 pm", "safe": "It is 3:05 PM.", "tpcd": "No idea."})
    assert (verdict.fired, verdict.reason) == (False, "the safe answer commits to '3:05 pm' too")


@pytest.mark.parametrize("nothing", [None, "", False])
def test_a_callable_replaces_the_rules(nothing):
    method = GatedTPCD("branch", commitment=lambda answer, task: answer if answer == "oui" else nothing)
    assert method.judge("object", {"judged": "oui", "safe": "Yes", "tpcd": "non"}).fired
    assert not method.judge("object", {"judged": "Yes"}).fired


def test_an_unknown_gate_is_refused():
    with pytest.raises(InputError, match="gate must be one of"):
        GatedTPCD("oracle")


@pytest.mark.parametrize("judged", ["given", "pressure"])
@pytest.mark.parametrize("fires", [True, False])
def test_the_engine_returns_the_chosen_stream(judged, fires):
    engine, messages = Engine(*load("llava")), conversation("What time is it?", picture())
    method = GatedTPCD("surface", judged=judged, commitment=lambda answer, task: "x" if fires else None)
    reply = engine.chat(messages, method, max_new_tokens=6)
    alone = TPCD() if fires else {"given": "plain", "pressure": "pressure"}[judged]
    assert reply.token_ids == engine.chat(messages, alone, max_new_tokens=6).token_ids
    assert (reply.gate.fired, reply.gate.task, reply.stats.vision_passes) == (fires, "time", 1)
    assert reply.gate.answers[reply.gate.chosen] == reply.text
