"""`algoperf suite cancel` stops a suite's jobs, and any `suite run` that is driving them."""

from pathlib import Path

from algoperf.cli.suite_status import Settings
from algoperf.errors import DONE
from algoperf.storage.files import to_json
from algoperf.suites.driver import stop_and_wait
from algoperf.suites.executors import make_executor
from algoperf.suites.executors.base import JobState

__all__ = ["Settings", "main"]


def main(settings: Settings) -> int:
    # This comes first, or a running `suite run` would restart the jobs as they stop.
    settings.read_state().folder.set_cancelled(True)
    suite_state = settings.read_state()
    alive = [name for name, state in suite_state.states().items() if state is not JobState.ENDED]
    stop_and_wait(
        make_executor(suite_state.options, Path()), [suite_state.handles[name] for name in alive]
    )
    message = (
        f"Stopped {len(alive)} job(s). `algoperf suite run` resumes them from their checkpoints."
    )
    print(to_json({"stopped": alive}) if settings.json else message)
    return DONE
