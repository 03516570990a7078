"""A reporter that records how far each meter came."""

from contextlib import contextmanager

from sky.model.reporter import Reporter


class Meters(Reporter):
    def __init__(self):
        self.finished = []  # Each has a title, the bytes that were counted, and the size that was announced.

    @contextmanager
    def showing(self, meter):
        yield meter
        self.finished.append((meter.title, meter.done, meter.size))
