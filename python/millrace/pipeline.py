"""The Python API."""

import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from . import _C
from .errors import Error, InvalidArgument
from .job import Job, Loss
from .objective import position_of_loss
from .results import Checkpoint, Plan, Result, StageStats, Stats

_LONGEST_WAIT = 1e9


def balance(
    model: nn.Module, example: Any, *, loss: Loss = None, optimizer: Any = None, **options: Any
) -> Plan:
    """Times the layers on the example, and returns the fastest cut that fits in memory.

    It takes the arguments of `Pipeline`, and changes nothing.
    """
    job = Job(model, example, loss, optimizer, options)
    with job.others_frozen(), ExitStack() as afterwards:
        afterwards.callback(job.deferred.hide_placeholders)
        return Plan._from_native(_C.balance(job.model.layers, job.sample, job.options))


class Pipeline:
    """Streams batches through a model that is cut into stages, each with a thread of its own.

    An input is a tensor, a tuple of positional arguments or a dict of keyword arguments. From a
    push to the next drain, leave the model's tensors alone. Leaving a `with` block drains, unless
    an exception does, and then closes. docs/python.md has the rest.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        *,
        loss: Loss = None,
        optimizer: Any = None,
        plan: Plan | None = None,
        **options: Any,
    ) -> None:
        """
        Args:
            example: `(input, target)`, as a batch of the usual size.
            loss: a callable of `(output, target)`, or "model" if the model returns its loss.
                Without one, the pipeline only predicts.
            optimizer: torch.optim's SGD, Adam, AdamW or Adadelta, which is read at each push. By
                default Adam.
            plan: by default, what `balance` gives.
            options: the fields of the C++ `Options`, such as `stages` and `schedule`; and
                `weights`, a safetensors file or Hugging Face's folder of them to start from.
        """
        if plan is not None and not isinstance(plan, Plan):
            raise InvalidArgument(f"the plan is a {type(plan).__name__}; give a millrace.Plan")
        self._job = job = Job(model, example, loss, optimizer, options)
        with ExitStack() as cleanup, ExitStack() as afterwards:
            afterwards.callback(job.deferred.hide_placeholders)
            cleanup.enter_context(job.others_frozen())
            native_plan = (
                plan._to_native() if plan else _C.balance(job.model.layers, job.sample, job.options)
            )
            native = _C.Pipeline(job.model.layers, native_plan, job.options)
            job.deferred.note_placed()
            self._plan = Plan._from_native(native.plan())
            self._calls = _Calls(native, cleanup.pop_all())
        # Also at exit, while the stages can still get the GIL.
        weakref.finalize(self, self._calls.close)

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_details: object) -> None:
        try:
            if kind is None and self._calls.is_open and self._calls.is_in_step:
                self.drain()
        finally:
            self.close()

    def close(self) -> None:
        """Abandons pending work and ends the stages' threads."""
        self._calls.close()

    @property
    def plan(self) -> Plan:
        """The plan that runs."""
        return self._plan

    def push(self, input: Any = None, target: Any = None) -> int:
        """Trains on a batch, or without a target predicts, and returns its index.

        It blocks while the pipeline is full. The tensors may be reused at once.
        """
        with self._calls.enter() as native:
            return native.push(*self._prepare(native, input, target))

    def try_push(self, input: Any = None, target: Any = None) -> int | None:
        """Like `push`, but returns None instead of blocking."""
        with self._calls.enter() as native:
            return native.try_push(*self._prepare(native, input, target))

    def push_rows(self, batch: int, rows: int) -> int:
        """Like `push` for a batch of that many rows, of which each process loads only its own.

        They come from the option `load_rows(batch, first, count)`, as `(input, target)`.
        """
        with self._calls.enter() as native:
            self._follow_the_user(native)
            return native.push_rows(batch, rows, self._job.sample)

    def label(self, index: int, target: Any) -> bool:
        """Under `max_unlabelled`, trains on an earlier push. False if that no longer waits."""
        with self._calls.enter() as native:
            if self._job.optimizer:
                self._job.optimizer.send_changes(native)
            return native.label(index, self._job.target_of(target))

    def pop(self, timeout: float | None = None) -> Result | None:
        """The next result, or None if there is none within that many seconds."""
        seconds = _LONGEST_WAIT if timeout is None else min(max(timeout, 0), _LONGEST_WAIT)
        with self._calls.enter() as native:
            fields = native.pop(float(seconds))
        return self._result_of(fields) if fields else None

    def results(self) -> list[Result]:
        """Takes out those that are ready. They wait until they are taken."""
        ready = []
        try:
            while result := self.pop(0):
                ready.append(result)
        except Error:
            # The next call raises it again.
            if not ready:
                raise
        return ready

    def drain(self) -> None:
        """Finishes all work: every result is ready, and the model holds the trained weights."""
        with self._calls.enter() as native:
            native.drain()

    def evaluate(self, input: Any, target: Any = None) -> Any:
        """Runs in eval() mode on the current weights, and does not affect the training.

        Given one batch, it returns a Result. Given a list or a DataLoader of `(input, target)`, or
        of inputs alone, it returns a list.
        """
        is_one = target is not None or isinstance(input, Tensor | tuple | Mapping)
        given: Iterable[Any] = [(input, target)] if is_one else input
        pairs = ([each] if isinstance(each, Tensor | Mapping) else each for each in given)
        batches = [self._job.batch_of(*pair) for pair in pairs]
        with self._calls.enter() as native:
            results = [self._result_of(fields) for fields in native.evaluate(batches)]
        return results[0] if is_one else results

    def weights(self) -> dict[str, Tensor]:
        """CPU copies of the parameters and buffers, named as in `state_dict()`. Does not drain."""
        with self._calls.enter() as native:
            return native.weights()

    def save(
        self,
        folder: str | PathLike[str],
        notes: str = "",
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Drains, and writes a checkpoint. An earlier one stays until this one is whole."""
        with self._calls.enter() as native:
            native.save(folder, notes, dict(metadata or {}))

    def save_weights(
        self, path: str | PathLike[str], metadata: Mapping[str, str] | None = None
    ) -> None:
        """Drains, and writes one safetensors file, which no process has to hold whole."""
        with self._calls.enter() as native:
            native.save_weights(path, dict(metadata or {}))

    def load(self, folder: str | PathLike[str]) -> Checkpoint:
        """Drains, and restores what `save` wrote. The rates stay those of your optimizer."""
        with self._calls.enter() as native:
            steps, plan, notes = native.load(folder)
        if self._job.optimizer:
            self._job.optimizer.forget_what_was_sent()
        return Checkpoint(steps, Plan._from_native(plan), notes)

    def follow(self) -> None:
        """For the ranks other than 0: takes part in what rank 0 calls, until that closes."""
        with self._calls.enter() as native:
            native.follow()
        self._calls.is_in_step = False

    def stats(self) -> Stats:
        with self._calls.enter() as native:
            fields = native.stats()
        fields["stages"] = [StageStats(**each) for each in fields["stages"]]
        return Stats(**fields)

    def trace(self) -> str:
        """With `trace=True`, the actions and transfers so far, as JSON that Perfetto opens."""
        with self._calls.enter() as native:
            return native.trace()

    def _prepare(
        self, native: _C.Pipeline, inputs: Any, target: Any
    ) -> tuple[list[Tensor], list[Tensor]]:
        # Only rank 0's data counts.
        batch = self._job.batch_of(inputs, target) if self._job.is_leading else ([], [])
        self._follow_the_user(native)
        return batch

    def _follow_the_user(self, native: _C.Pipeline) -> None:
        """Takes over the changes to modes, frozen parameters and rates."""
        job = self._job
        if (training := job.model.wants_training()) != job.model.is_training:
            native.drain()
            job.model.train(training)
        job.deferred.pass_on_freezing()
        if job.optimizer:
            job.optimizer.send_changes(native)

    def _result_of(self, fields: dict[str, Any]) -> Result:
        model, tensors = self._job.model, fields["output"]
        if tensors and self._job.has_own_loss and not math.isnan(fields["loss"]):
            position = position_of_loss(model.outputs[True])
            tensors[position] = torch.tensor(fields["loss"], dtype=tensors[position].dtype)
        fields["output"] = model.output_of(tensors) if tensors else None
        return Result(**fields)


class _Calls:
    """Lets any thread close the native pipeline, once the calls under way have left it."""

    def __init__(self, native: _C.Pipeline, cleanup: ExitStack) -> None:
        self.is_open = True
        #: False once rank 0 has ended its pipeline.
        self.is_in_step = True
        self._native = native
        self._cleanup = cleanup
        self._process = os.getpid()
        self._threads: set[int] = set()
        self._changed = threading.Condition()

    @contextmanager
    def enter(self) -> Iterator[_C.Pipeline]:
        thread = threading.get_ident()
        with self._changed:
            self._require_outside(thread)
            if not self.is_open:
                raise Error("the pipeline is closed")
            self._threads.add(thread)
        try:
            yield self._native
        finally:
            with self._changed:
                self._threads.discard(thread)
                self._changed.notify_all()

    def close(self) -> None:
        # A DataLoader's forked worker has a copy of the object, but none of the threads.
        if os.getpid() != self._process:
            return
        with self._changed:
            self._require_outside(threading.get_ident())
            if not self.is_open:
                return
            self.is_open = False
            self._native.cancel()
            self._changed.wait_for(lambda: not self._threads)
        with self._cleanup:
            self._native.close()

    def _require_outside(self, thread: int) -> None:
        if thread in self._threads:
            raise Error(
                "a signal handler or a callback may not call the pipeline that it has interrupted; "
                "have it set a flag"
            )
