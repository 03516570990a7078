"""Runs the same work on several hosts or clusters at once."""

import threading
from collections.abc import Callable, Sequence
from copy import copy
from importlib import import_module
from typing import TypeVar

from sky.model.errors import SkyError

_AT_ONCE = 32
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def try_each(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result | SkyError]:
    """Returns each item's result, or the SkyError that it raised, in the items' order."""
    results: dict[int, _Result | SkyError] = {}
    crashes: list[Exception] = []
    turns = threading.Semaphore(_AT_ONCE)

    def attempt(position: int) -> None:
        with turns:
            try:
                results[position] = work(items[position])
            except SkyError as error:
                results[position] = error
            except Exception as error:
                crashes.append(error)

    if len(items) > 1:
        # It and importlib.resources import each other, so two threads that each load a library may deadlock on them.
        import_module("importlib.abc")
    # Daemon threads, unlike an executor's threads, let Ctrl-C end the command at once.
    threads = [threading.Thread(target=attempt, args=(at,), daemon=True) for at in range(1, len(items))]
    for thread in threads:
        thread.start()
    if items:
        attempt(0)
    for thread in threads:
        thread.join()
    if crashes:
        raise crashes[0]
    return [results[position] for position in range(len(items))]


def do_each(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Returns each item's result, or raises one error that names every failure."""
    results = try_each(work, items)
    raise_failures([result for result in results if isinstance(result, SkyError)])
    return [result for result in results if not isinstance(result, SkyError)]


def raise_failures(failures: Sequence[SkyError]) -> None:
    """Raises one error that names all of these, if there are any. It has the class and attributes of the first."""
    if failures:
        error = copy(failures[0])
        error.args = ("\n".join(dict.fromkeys(map(str, failures))),)
        raise error
