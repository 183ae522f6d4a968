"""Reports the exceptions that a user's environment raises. It loads without JAX."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import halfsight
from halfsight.errors import TrainingError, UsageError

_PACKAGE_DIRECTORY = str(Path(halfsight.__file__).parent)


@contextlib.contextmanager
def wrap_user_errors() -> Iterator[None]:
    """Re-raise an exception as a `TrainingError` whose message holds its traceback.

    Halfsight's own frames are omitted, and its own exception types pass unchanged.
    """
    try:
        yield
    except (UsageError, TrainingError):
        raise
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        user_frames = [
            frame
            for frame in report.stack
            if not frame.filename.startswith(_PACKAGE_DIRECTORY)
            and frame.name != "__exit__"
        ]
        report.stack[:] = user_frames or report.stack
        text = "".join(report.format()).rstrip()
        raise TrainingError(f"The environment failed.\n{text}") from error


class DeferredErrors(list[TrainingError]):
    """Errors from host callbacks, to be raised after the compiled program returns.

    Raising on one device would leave the other devices blocked.
    """

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Suppress an error in the block, and append it as a `TrainingError`."""
        try:
            yield
        except (UsageError, TrainingError, OSError) as error:
            self.append(TrainingError(str(error)))

    def raise_first(self) -> None:
        """Raise the earliest error, if there is any."""
        if self:
            raise self[0]
