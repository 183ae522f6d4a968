import pytest
from waiting import wait_until

from halfsight.utils.transport import ChildExitError, ChildProcess

ECHO_MODULE = """
import os, sys
from halfsight.utils.transport import serve_parent

def echo_twice(connection):
    while (message := connection.receive()) != "exit":
        print("from print", repr(sys.stdin.read()))
        os.write(1, b"from the descriptor\\n")
        connection.send(message)
        connection.send(message)
    connection.send("last message")
    os._exit(3)

serve_parent(echo_twice)
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "echo_module.py").write_text(ECHO_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    with (tmp_path / "log.txt").open("wb") as log:
        child = ChildProcess("echo_module", {}, stderr=log)
    yield child
    child.close()
    child.kill()


def receive_message(child):
    messages = []
    wait_until(lambda: messages.append(child.receive()) or messages[-1] is not None)
    return messages[-1]


@pytest.mark.parametrize("size", [1, 1_000_000])
def test_consecutive_messages_arrive_and_prints_go_to_stderr(child, size, tmp_path):
    child.send(message := b"x" * size)
    assert [receive_message(child), receive_message(child)] == [message, message]
    assert child.receive() is None
    assert (tmp_path / "log.txt").read_text() == "from print ''\nfrom the descriptor\n"


def test_exit_status_is_reported_after_the_last_message(child):
    child.send("exit")
    assert child.wait_for_exit(60)
    child.send("ignored")
    assert child.receive() == "last message"
    with pytest.raises(ChildExitError, match="status 3"):
        child.receive()


def test_child_replies_and_exits_after_its_input_is_closed(child):
    child.send("request")
    child.close_input()
    assert [receive_message(child), receive_message(child)] == ["request", "request"]
    with pytest.raises(ChildExitError, match="status 0"):
        receive_message(child)
