import functools
import random
import threading

import pytest

from kvstore import Mismatch
from kvstore.federated import Composer, Loop, Tasklet


class Trace(list):
    """The names of the tasklets that have run."""

    def tasklets(self, names):
        return [Tasklet(functools.partial(self.append, name), name) for name in names]

    def __str__(self):
        return "".join(self)


def test_a_loop_is_left_after_the_tasklet_at_which_its_check_is_true():
    trace = Trace()
    with Composer() as composer:
        a, b, c, d, e = trace.tasklets("abcde")
        a >> Loop(lambda: trace.count("c") == 2)(b >> c >> d) >> e
    composer.run()
    assert str(trace) == "abcdbce"


def test_continue_skips_the_rest_of_the_loop_and_its_check():
    trace, checked = Trace(), []
    with Composer() as composer:
        a, b, c = trace.tasklets("abc")
        b.set_continue_fn(lambda: trace.count("b") < 3)
        Loop(lambda: checked.append(trace[-1]) or "c" in trace)(a >> b >> c)
    composer.run()
    assert str(trace) == "abababc"
    assert "".join(checked) == "aaabc"


def test_continue_means_the_innermost_loop():
    trace = Trace()
    with Composer() as composer:
        a, b, c, d = trace.tasklets("abcd")
        b.set_continue_fn(lambda: trace[-2] == "a")
        Loop(lambda: trace.count("d") == 2)(a >> Loop(lambda: trace[-1] == "c")(b >> c) >> d)
    composer.run()
    assert str(trace) == "abbcdabbcd"


@pytest.mark.parametrize("seed", range(50))
def test_random_chains_run_as_the_same_program_in_python_does(seed):
    shapes, count = random.Random(seed), iter(range(1000))

    def build(depth):
        """A chain, and its lines of Python."""
        chain, lines = None, []
        for _ in range(shapes.randint(1, 3)):
            if depth < 3 and shapes.random() < 0.4:
                body, inner = build(depth + 1)
                step = Loop(lambda: coin())(body)
                lines += ["while True:", *(f" {line}" for line in inner)]
            else:
                number = next(count)
                step = Tasklet(lambda number=number: trace.append(number))
                lines.append(f"trace.append({number})")
                if depth and shapes.random() < 0.4:
                    step.set_continue_fn(lambda: coin())
                    lines.append("if coin(): continue")
            lines += ["if coin(): break"] * bool(depth)
            chain = step if chain is None else chain >> step
        return chain, lines

    def coin():
        return coins.random() < 0.3

    with Composer() as composer:
        _, program = build(0)
    coins, trace, expected = random.Random(seed), [], []
    composer.run()
    coins = random.Random(seed)
    exec("\n".join(program), {"coin": coin, "trace": expected})
    assert trace == expected


def test_a_chain_may_be_built_in_pieces_of_tasklets_made_earlier_and_be_run_again():
    trace = Trace()
    a, b, c, d = trace.tasklets("abcd")
    with Composer() as first:
        c >> d
        a >> (b >> c)
    with Composer() as second:
        d >> a
    for composer in (first, second, first):
        composer.run()
    assert str(trace) == "abcddaabcd"


def test_one_tasklet_is_a_chain_and_one_left_out_is_reported(caplog):
    trace = Trace()
    with Composer() as alone:
        trace.tasklets("a")
    with Composer() as forgetful:
        b, c, _ = trace.tasklets("bcd")
        b >> c
    alone.run()
    forgetful.run()
    assert str(trace) == "abc"
    assert caplog.messages == ["tasklet 'd' is not in the chain, and will not run"]


def test_threads_compose_side_by_side():
    both, traces = threading.Barrier(2, timeout=60), {"ab": Trace(), "cd": Trace()}

    def compose(names):
        with Composer() as composer:
            both.wait()
            first, second = traces[names].tasklets(names)
            first >> second
            both.wait()
        composer.run()

    threads = [threading.Thread(target=compose, args=(names,)) for names in traces]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(map(str, traces.values())) == ["ab", "cd"]


def test_a_composer_prints_its_chain(capsys):
    with Composer() as composer:
        a, b, c = Trace().tasklets(["load", "fetch", "gather"])
        inner = Loop(bool)(c.set_continue_fn(bool))
        a >> Loop(bool)(b >> inner) >> Tasklet(functools.partial(print, "bye"))
    composer.print()
    assert capsys.readouterr().out == "load\nloop:\n  fetch\n  loop:\n    gather (may continue)\nprint\n"


@pytest.mark.parametrize(
    ("place", "culprit"),
    [
        (0, "tasklet 'upload'"),
        (1, "the continue function of tasklet 'upload'"),
        (2, "the loop's check after tasklet 'upload'"),
    ],
)
def test_an_error_keeps_its_class_and_names_the_tasklet(place, culprit):
    def fail():
        raise ConnectionError("no route")

    function, continue_fn, check = (fail if place == one else bool for one in range(3))
    with Composer() as composer:
        Loop(check)(Tasklet(function, "upload").set_continue_fn(continue_fn))
    with pytest.raises(ConnectionError) as caught:
        composer.run()
    assert str(caught.value) == f"in {culprit}: no route"


def test_an_error_whose_arguments_are_data_keeps_them_and_gets_a_note():
    def look_up():
        return {}["lr"]

    with Composer() as composer:
        Tasklet(look_up)
    with pytest.raises(KeyError) as caught:
        composer.run()
    assert (caught.value.args, caught.value.__notes__) == (("lr",), ["in tasklet 'look_up'"])


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda a, b, c, d: a >> b.set_continue_fn(bool), "'b' has a continue function, but is in no loop"),
        (lambda a, b, c, d: Loop(bool)(a) >> b.set_continue_fn(bool), "is in no loop"),
        (lambda a, b, c, d: a >> b >> a, "'a' is already in this chain"),
        (lambda a, b, c, d: (a >> b, a >> c), "'a' is already followed by tasklet 'b'"),
        (lambda a, b, c, d: (a >> b, c >> b), "'b' already follows tasklet 'a'"),
        (lambda a, b, c, d: (a >> b, c >> d), "one begins with tasklet 'a' and another with tasklet 'c'"),
        (lambda a, b, c, d: (a >> b, Loop(bool)(b)), "a loop takes a whole chain"),
        (lambda a, b, c, d: Loop(bool)(a >> b) >> b, "'b' is already inside a loop"),
        (lambda a, b, c, d: a >> Loop(bool), "needs its body"),
        (lambda a, b, c, d: a >> print, "Wrap it in a Tasklet"),
        (lambda a, b, c, d: Loop(False), "takes a function to call, not False"),
        (lambda a, b, c, d: a.set_continue_fn(True), "takes a function to call, not True"),
        (lambda a, b, c, d: Tasklet(None), "takes a function to call, not None"),
        (lambda a, b, c, d: None, "has no tasklets"),
    ],
)
def test_a_wrong_chain_is_refused_before_anything_runs(build, complaint):
    trace = Trace()
    tasklets = trace.tasklets("abcd")

    def compose_and_run():
        with Composer() as composer:
            build(*tasklets)
        composer.run()

    with pytest.raises(Mismatch, match=complaint):
        compose_and_run()
    assert not trace


def test_chaining_needs_a_composer():
    a, b = Trace().tasklets("ab")
    with pytest.raises(Mismatch, match="inside `with Composer"):
        a >> b
