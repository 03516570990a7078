import threading
from queue import SimpleQueue

from sky.agent import thread_pool
from sky.agent.thread_pool import ThreadPool
from tests.bed import wait_for


def test_work_that_blocks_holds_up_no_other_work():
    pool, everyone = ThreadPool(), threading.Barrier(51)
    for _ in range(2):
        for _ in range(50):
            pool.start(everyone.wait, 30)
        assert everyone.wait(30) in range(51)


def test_a_thread_is_reused_and_then_ends(monkeypatch):
    pool, threads = ThreadPool(), SimpleQueue()
    monkeypatch.setattr(thread_pool, "_IDLE_SECONDS", 30)
    pool.start(lambda: threads.put(threading.current_thread()))
    wait_for(lambda: pool._idle == 1, what="the thread to be idle")
    monkeypatch.setattr(thread_pool, "_IDLE_SECONDS", 0.01)
    pool.start(lambda: threads.put(threading.current_thread()))
    first, second = threads.get(timeout=30), threads.get(timeout=30)
    first.join(30)
    assert first is second and not first.is_alive()


def test_no_work_is_lost_while_threads_end(monkeypatch):
    monkeypatch.setattr(thread_pool, "_IDLE_SECONDS", 0.00005)
    pool, done = ThreadPool(), SimpleQueue()
    for number in range(2000):
        pool.start(done.put, number)
        assert done.get(timeout=30) == number
