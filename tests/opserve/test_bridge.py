"""What the frameworks' wrappers share, without a framework."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opserve import Client
from opserve.bridge.answers import answer
from opserve.bridge.questions import value_question


def test_one_call_keeps_one_draw_when_threads_ask_at_once(server):
    start = threading.Barrier(8)
    with Client(server.url) as client, ThreadPoolExecutor(8) as threads:
        question = value_question(client.op("RandomNormalLike"), [np.zeros(3)], {}, lambda x: isinstance(x, np.ndarray))

        def draw(_):
            start.wait()
            return answer(*question)[0].tobytes()

        assert len(set(threads.map(draw, range(8)))) == 1
