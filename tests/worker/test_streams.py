"""What a task prints, as its node hears it."""

import ctypes
import os
import subprocess
import sys

from nbcluster.protocol import messages as m
from tests.support.workers import arguments


def test_output_from_python_c_and_subprocesses_comes_in_order_and_before_the_result(worker):
    def speak():
        print("python")
        os.write(1, b"descriptor\n")
        subprocess.run(["echo", "subprocess"])
        ctypes.CDLL(None).puts(b"buffered in C")
        print("no newline", end="", file=sys.stderr)

    worker.call(speak)
    assert worker.printed() == "python\ndescriptor\nsubprocess\nbuffered in C\n"
    assert worker.printed("stderr") == "no newline"
    assert isinstance(worker.heard[-1], m.Done)


def test_each_task_prints_under_its_own_tag(worker):
    for tag in ("first", "second"):
        task = worker.assign(worker.define(tag=tag), arguments(1, tag.encode(), function=os.write))
    worker.result(task)
    assert (worker.printed(tag="first"), worker.printed(tag="second")) == ("first", "second")


def test_a_partial_line_arrives_while_the_task_runs(worker, gate):
    task = worker.submit(lambda: (print("50%", end=""), gate.pause()))
    assert worker.until(worker.printed) == "50%"
    gate.open()
    worker.result(task)


def test_a_character_that_spans_two_frames_arrives_whole(worker):
    worker.call(print, "x" + "€" * 3000)
    assert worker.printed() == "x" + "€" * 3000 + "\n"


def test_a_task_that_closes_its_output_does_not_silence_the_next(worker):
    worker.call(lambda: (sys.stdout.close(), sys.stdout.buffer.close()))
    worker.call(print, "still here")
    assert worker.printed() == "still here\n"
