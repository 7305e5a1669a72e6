"""The exceptions of the C++ library. docs/api.md says what each leaves behind."""


class Error(RuntimeError):
    """The base of all. If Python code raised it first, that exception is its `__cause__`."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class InvalidArgument(Error, ValueError):
    """An option, plan, model or batch was refused. The call changed nothing."""


class DoesNotFit(InvalidArgument):
    """No cut keeps every stage within its memory."""


class StageError(Error):
    """A layer, the loss or a device failed inside a stage. The pipeline has stopped."""

    def __init__(self, message: str, stage: int, layer: str) -> None:
        super().__init__(message, stage, layer)
        self.stage = stage
        self.layer = layer


class OutOfMemory(StageError):
    """A stage's device has run out of memory."""


class NonFiniteLoss(Error):
    """The training loss or its gradient was NaN or infinite. The pipeline has stopped."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message, step)
        self.step = step


class NonFiniteState(Error):
    """A weight, a buffer or the optimizer's state is NaN or infinite, so nothing was saved."""


class RankLost(Error):
    """Another process of the job has ended, frozen or been cut off."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank


class NotExportable(InvalidArgument):
    """No graph computes what a module does. `module` is its dotted name, or "" for the whole."""

    def __init__(self, reason: str, module: str = "") -> None:
        super().__init__(reason, module)
        self.module = module


class ForeignParameter(NotExportable):
    def __init__(self, module: str = "") -> None:
        super().__init__("it uses a learnable tensor that is none of its own parameters", module)
