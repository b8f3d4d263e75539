"""The Ray worker's side: it runs the trial that the driver orders, and each of Tune's steps brings the news."""

import logging
import os
import queue
import shutil
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import tune

from lab.env.components import ShippedComponents
from lab.errors import SpecError, SpecWarning, describe
from lab.search.messages import News, Order, Runnable
from lab.search.mirror import PIECE_BYTES, Mirror, Piece, receive
from lab.spec.load import spec_from_dict
from lab.store.logs import Report

log = logging.getLogger("lab")
NEWS_SECONDS = 1.0
IDLE_SECONDS = 0.1


class TrialWorker(tune.Trainable):
    """Between steps, the driver calls `accept`, `receive` and `begin` on an idle worker, or `answer` on a busy one."""

    def setup(self, config: dict[str, Any]) -> None:
        self.errand: _Errand | None = None
        self.scratch = Path(tempfile.mkdtemp(prefix="lab-", dir=Path(self.logdir).parent))
        log.setLevel(logging.DEBUG)
        warnings.simplefilter("ignore", SpecWarning)  # the driver has shown them

    def step(self) -> dict[str, Any]:
        if self.errand is None:
            time.sleep(IDLE_SECONDS if self.iteration else 0)
            return {"news": None}
        news = self.errand.news()
        if news.ended:
            self.errand = None
        return {"news": news, "done": news.ended}

    def accept(self, order: Order) -> None:
        self.errand = _Errand(order, self.scratch)

    def receive(self, piece: Piece) -> None:
        assert self.errand
        receive(self.errand.folder, piece)

    def begin(self) -> None:
        assert self.errand
        self.errand.begin()

    def answer(self, stop_reason: str | None, interrupt: bool) -> None:
        if self.errand:
            self.errand.answer(stop_reason, interrupt)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return self.errand is None

    def cleanup(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)


class _Errand(logging.Handler):
    """One trial, in a thread of its own. As a log handler, it collects what the trial logs."""

    def __init__(self, order: Order, scratch: Path) -> None:
        super().__init__()
        self.order, self.scratch = order, scratch
        self.folder = scratch / order.folder.parent.name / order.folder.name if order.mirrored else order.folder
        self.mirror = Mirror(self.folder)
        self.trial: Runnable | None = None
        self.stop_reason: str | None = None
        self.failure: str | None = None
        self.outbox: queue.SimpleQueue[Report | tuple[int, str] | threading.Event] = queue.SimpleQueue()
        self.to_release: list[threading.Event] = []
        self.urgent, self.over, self.interrupt = threading.Event(), threading.Event(), threading.Event()
        self.stream = self._stream()

    def begin(self) -> None:
        if self.order.mirrored:
            self.mirror.take_as_sent()
        threading.Thread(target=self._run, daemon=True).start()

    def news(self) -> News:
        return next(self.stream)

    def answer(self, stop_reason: str | None, interrupt: bool) -> None:
        self.stop_reason = self.stop_reason or stop_reason
        if interrupt:
            self.interrupt.set()
        # A trial that the time budget catches as it starts still takes a step, so that it has a score.
        if self.stop_reason and self.trial and (self.stop_reason != "time_budget" or any(self.trial.frames)):
            self.trial.stop(self.stop_reason)
        while self.to_release:
            self.to_release.pop().set()

    def emit(self, record: logging.LogRecord) -> None:
        self.outbox.put((record.levelno, record.getMessage()))

    def _run(self) -> None:
        order = self.order
        log.addHandler(self)
        try:
            if not order.has_gpu:
                os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray would leave it the GPUs that others have reserved
            raw = order.files.install(order.spec, self.scratch)
            moved = dict(zip(order.spec["meta"]["imports"], raw["meta"]["imports"], strict=True))
            imports = [moved.get(entry, entry) for entry in order.components.imports]
            ShippedComponents(imports, order.components.modules, order.components.packed).install()
            spec = replace(spec_from_dict(raw), source=f"{order.folder.name}/spec.json")
            self.trial = order.make_trial(spec, number=order.number, cores=order.cores, earlier=self.folder)
            self.trial.run(self.folder, [self._hear], self.interrupt, **order.labels)
        except BaseException as error:
            log.debug("%s", traceback.format_exc())
            self.failure = str(error) if isinstance(error, SpecError) else describe(error)
        finally:
            log.removeHandler(self)
            self.over.set()
            self.urgent.set()

    def _hear(self, report: Report) -> None:
        self.outbox.put(report)
        if report.kind in self.order.awaited:
            self.outbox.put(answered := threading.Event())
            self.urgent.set()
            answered.wait()

    def _stream(self) -> Iterator[News]:
        mirror_after = 0.0
        while True:
            self.urgent.wait(NEWS_SECONDS)
            self.urgent.clear()
            over, news = self.over.is_set(), self._collect()
            if self.order.mirrored and (over or time.monotonic() >= mirror_after):
                for piece in self.mirror.changes():
                    news.pieces.append(piece)
                    if sum(len(piece.data or b"") for piece in news.pieces) >= PIECE_BYTES:
                        yield news
                        news = self._collect()
                mirror_after = time.monotonic() + NEWS_SECONDS
            if over and self.order.mirrored:
                shutil.rmtree(self.folder, ignore_errors=True)
            yield replace(news, ended=over, failure=self.failure)

    def _collect(self) -> News:
        news = News()
        while not self.outbox.empty():
            match item := self.outbox.get():
                case Report():
                    news.reports.append(item)
                case threading.Event():
                    self.to_release.append(item)
                case _:
                    news.logs.append(item)
        return news
