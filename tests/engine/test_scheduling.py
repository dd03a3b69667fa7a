import threading

from htpflow.engine.result import Result
from htpflow.engine.scheduling import schedule
from htpflow.engine.task import Made, with_needs
from tests.support.toy import Step


class Recorder:
    """Holds the second and third task until both have started."""

    def __init__(self):
        self.started, self._both = [], threading.Barrier(2, timeout=30)

    def is_current(self, task):
        return False

    def build(self, task):
        self.started.append(task.word)
        if task.word in self.started[1:3]:
            self._both.wait()
        return Result(task, "ran", Made())


def test_the_task_with_the_longest_chain_behind_it_starts_first(tmp_path):
    root = Step("root", tmp_path)
    leaves = [Step(f"leaf{number}", root) for number in range(30)]
    recorder = Recorder()
    schedule(with_needs([*leaves, Step("end", Step("link", root))]), recorder, jobs=2, keep_going=False)
    assert set(recorder.started[:3]) == {"root", "link", "leaf0"}
    assert len(recorder.started) == 33
