"""A comm's messages reach its listener while a cell runs, and all others are served as they were."""

import pytest

from tests.support.kernel import Cell, Kernel

SETUP = """
%load_ext nbcluster
import asyncio, os, time
from nbcluster.jupyter.kernel import link

heard = []
link.current().listen(
    "mine", lambda message: heard.append(message), lambda message: "left" not in message["content"]["data"]
)

def until(condition):
    print("waiting", flush=True)
    while not condition():
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def listening(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    try:
        kernel.run(SETUP)
        yield kernel
    finally:
        kernel.close()


@pytest.fixture
def kernel(listening):
    listening.run("heard.clear()")
    return listening


def send(kernel, comm_id="mine", buffers=(), **data):
    message = kernel.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data})
    message["buffers"] = list(buffers)
    kernel.client.shell_channel.send(message)
    return kernel._cells.setdefault(message["msg_id"], Cell())


def begin(kernel, code):
    cell = kernel.start(code)
    kernel.until(lambda: "waiting" in cell.stdout)
    return cell


@pytest.mark.parametrize(
    "code",
    [
        "until(lambda: len(heard) == 50)",
        "print('waiting', flush=True)\nwhile len(heard) < 50: await asyncio.sleep(0.001)",
    ],
    ids=["blocking", "awaiting"],
)
def test_messages_arrive_in_order_while_a_cell_runs(kernel, code):
    cell = begin(kernel, code)
    sent = [send(kernel, number=number, buffers=[b"abc"]) for number in range(50)]
    assert kernel.finish(cell).error is None
    kernel.until(lambda: all(each.finished for each in sent))
    assert kernel.value("[each['content']['data']['number'] for each in heard] == [*range(50)]") == "True"
    assert kernel.value("bytes(heard[0]['buffers'][0])") == "b'abc'"


def test_cells_and_unwanted_messages_wait_their_turn(kernel):
    first = begin(kernel, "order = []; until(lambda: heard); order.append('first')")
    left = send(kernel, left=True)
    later = [kernel.start(f"order.append({number})") for number in range(20)]
    send(kernel, go=True)
    kernel.until(lambda: left.finished)
    assert first.finished
    kernel.finish(later[-1])
    assert kernel.value("order == ['first', *range(20)], len(heard)") == "(True, 1)"


def test_an_error_still_drops_the_cells_that_are_queued(kernel):
    failing = kernel.client.execute("ran = False; until(lambda: heard); 1 / 0")
    cell = kernel._cells.setdefault(failing, Cell())
    kernel.until(lambda: "waiting" in cell.stdout)
    queued = kernel.start("ran = True")
    send(kernel)
    kernel.finish(queued)
    assert kernel.until(lambda: kernel.attempt("ran").value) == "False"


def test_a_message_with_a_wrong_signature_is_not_heard(kernel):
    cell = begin(kernel, "until(lambda: heard)")
    session = kernel.client.session
    key, session.key = session.key, b"wrong"
    send(kernel, forged=True)
    session.key = key
    send(kernel, forged=False)
    kernel.finish(cell)
    assert kernel.value("[each['content']['data'] for each in heard]") == "[{'forged': False}]"


def test_the_kernel_is_idle_again_after_an_interrupt(kernel):
    kernel.run("link.current().listen('probe', lambda message: heard.append(link.current().is_busy))")
    cell = begin(kernel, "until(lambda: False)")
    kernel.finish(send(kernel, "probe"))
    kernel.interrupt()
    assert "KeyboardInterrupt" in kernel.finish(cell).error
    kernel.finish(send(kernel, "probe"))
    assert kernel.value("heard") == "[True, False]"


def test_it_works_in_a_kernel_that_loads_nbcluster_as_it_starts(tmp_path):
    (tmp_path / "profile_default").mkdir()
    (tmp_path / "profile_default/ipython_config.py").write_text(
        "c.InteractiveShellApp.extensions = ['nbcluster']"
    )
    kernel = Kernel(tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    try:
        assert kernel.value("'ClusterMagics' in get_ipython().magics_manager.registry") == "True"
        cell = begin(kernel, SETUP.replace("%load_ext nbcluster", "") + "until(lambda: heard)")
        send(kernel)
        assert kernel.finish(cell).error is None
    finally:
        kernel.close()


@pytest.mark.slow
def test_a_request_whose_signal_was_used_up_is_still_served(new_kernel):
    """As when ipykernel 7.3 sends a reply just as a request arrives."""
    kernel = new_kernel()
    kernel.run("""
stream = get_ipython().kernel.shell_stream
def use_up():
    open('waits', 'w').close()
    stream.socket.poll()
stream.io_loop.add_callback(stream.io_loop.call_later, 0.5, use_up)""")
    kernel.until((kernel.cwd / "waits").exists)
    assert kernel.run("6 * 7", timeout=20).value == "42"
