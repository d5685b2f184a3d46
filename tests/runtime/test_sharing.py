"""Memory that other libraries use is ordered with their streams, through whatever the back end offers."""

from runtime_rig import until

from fusile._runtime import sharing
from fusile._runtime.sharing import DEFAULT_STREAM


class NotedStreams(list):
    def __bool__(self):
        return True

    def follow_stream(self, queue, stream):
        self.append(("follow", stream))

    def precede_stream(self, queue, stream):
        self.append(("precede", stream))

    def wait_for_foreign_work(self, stream):
        self.append(("wait", stream))


class Holder:
    pass


def between_default_streams(*inner):
    return [("follow", DEFAULT_STREAM), *inner, ("precede", DEFAULT_STREAM)]


def test_borrowed_memory_follows_its_producer_and_each_use_the_default_stream(mock):
    noted = mock.engine.backend.foreign_streams = NotedStreams()
    x = mock.full(1)
    sharing.take_over(x, 77)
    assert noted == between_default_streams(("follow", 77))
    noted.clear()
    mock.add(x, 2)
    assert noted == between_default_streams()


def test_lent_memory_precedes_its_consumer_and_is_freed_after_it(mock):
    noted = mock.engine.backend.foreign_streams = NotedStreams()
    holder = Holder()
    sharing.hand_over(mock.full(1), holder, 77)
    assert noted == between_default_streams(("precede", 77))
    del holder
    until(lambda: noted[-1] == ("wait", None))
