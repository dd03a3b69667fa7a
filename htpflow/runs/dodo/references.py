"""Resolves references to htpflow's tasks and files, in the dodo.py's own tasks and on the command line."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from doit.loader import generate_tasks
from doit.task import Task as DoitTask

from htpflow.engine.scheduling import matching
from htpflow.errors import HtpflowError
from htpflow.runs.dodo.graph import Graph, hidden_name
from htpflow.runs.dodo.specs import ANY_STEM, Specs, stem_of


class References:
    """Resolves those references.

    `errors` has a message for each broken spec or unknown name that the run needed.
    """

    def __init__(self, graph: Graph, specs: Specs) -> None:
        self.errors: dict[str, None] = {}
        self._graph, self._specs = graph, specs

    def link(self, task: DoitTask) -> None:
        """Make one of the dodo.py's own tasks wait for the stages that it names or whose files it reads."""
        task.setup_tasks[:] = self._for_names(task.setup_tasks)
        task.task_dep[:] = self._for_names(task.task_dep)
        task.task_dep += (name for name in self._for_names(task.wild_dep) if name not in task.wild_dep)
        self._link_files(task)
        if task.calc_dep:
            self._link_calculated(task)
        if task.loader:
            self._link_created(task)

    def for_file(self, file: str | Path) -> list[str]:
        """htpflow's tasks that make a file."""
        if not (parts := self._within_build(file)):
            return []

        def look_up() -> list[str]:
            self._specs.raise_if_broken([stem_of(parts[0])])
            return self._makers(parts)

        stems = self._specs.unloaded(parts[0])
        return [self._later(hidden_name("file", Path(*parts)), stems, look_up)] if stems else look_up()

    def select(self, word: str) -> list[str]:
        """The tasks for a name, pattern or file on the command line. doit judges those that are not ours."""
        graph, stems = self._graph, self._specs.unloaded(word)
        if graph.maker(word):
            return [word]
        if word not in graph.tasks and (makers := self.for_file(word)):
            return makers
        if stems and graph.running:
            later = self._later(hidden_name("select", word), stems, lambda: self._named(word), fails=False)
            return [word, later] if "*" in word else [later]
        self._specs.raise_if_broken([stem_of(word)])
        # doit itself ignores a pattern that matches nothing.
        pattern = "*" in word and not any(task.loader for task in graph.own.values())
        if pattern or stem_of(word) in self._specs.members or not graph.own:
            matching(word, graph.tasks)
        return [word]

    def default_tasks(self, removed: Collection[str] = ()) -> list[str]:
        """The pipelines that a bare `doit` builds, and the tasks that have their files in `file_dep`."""
        specs, stems = self._specs, self._specs.default_stems

        def loaded() -> list[str]:
            self.errors |= {str(error): None for stem, error in specs.broken.items() if stem in stems}
            return [
                name
                for name, pipeline in specs.run.pipelines.items()
                if pipeline.by_default and pipeline.spec.stem in stems and name not in removed
            ]

        names, pending = loaded(), {name: stem for name, stem in specs.pending.items() if stem in stems}
        later = [self._graph.placeholder("_generated", list(pending), loaded)] if pending else []
        return [*names, *later, *self._consumers({*names, *pending.values()})]

    def _consumers(self, pipelines: set[str]) -> list[str]:
        """The own tasks that read these pipelines' files, and those that read their targets in turn."""
        found: list[str] = []

        def is_downstream(file: str) -> bool:
            if parts := self._within_build(file):
                return not pipelines.isdisjoint([parts[0], stem_of(parts[0]), ANY_STEM])
            return self._graph.maker(file) in found

        own = self._graph.own.values()
        while more := [
            it.name for it in own if it.name not in found and any(map(is_downstream, it.file_dep))
        ]:
            found += more
        return found

    def _link_files(self, task: DoitTask) -> None:
        makers = dict.fromkeys(name for file in sorted(task.file_dep) for name in self.for_file(file))
        task.task_dep += [name for name in makers if name not in task.task_dep]

    def _link_calculated(self, task: DoitTask) -> None:
        """Link the dependencies that a `calc_dep` task returns, once it has."""
        update_deps = task.update_deps

        def update(values: Mapping[str, Any]) -> None:
            update_deps({**values, "task_dep": self._for_names(values.get("task_dep", ()))})
            self._link_files(task)

        task.update_deps = update

    def _link_created(self, delayed: DoitTask) -> None:
        """Link the tasks of a `create_after` function, once it has been called."""
        loader, creator = delayed.loader, delayed.loader.creator

        def create(**arguments: Any) -> Iterator[DoitTask]:
            created = generate_tasks(loader.basename or delayed.name, creator(**arguments), creator.__doc__)
            for task in created:
                self._graph.add_own(task)
            for task in created:
                self.link(task)
            yield from created

        loader.creator = create

    def _for_names(self, names: Sequence[str]) -> list[str]:
        return [each for name in names for each in self._for_name(name)]

    def _for_name(self, name: str) -> list[str]:
        if name not in self._graph.own and (stems := self._specs.unloaded(name)):
            return [self._later(hidden_name("task", name), stems, lambda: self._named(name))]
        return self._with_finalizers(name)

    def _named(self, name: str) -> list[str]:
        """htpflow's tasks for a name or pattern, once the generated specs are loaded."""
        self._specs.raise_if_broken(self._specs.unloaded(name))
        found = matching(name, self._graph.tasks)
        return [each for it in found if it in self._specs.members for each in self._with_finalizers(it)]

    def _with_finalizers(self, name: str) -> list[str]:
        """Add the finalizers of whole pipelines, since a later task may read a manifest or a report."""
        pipelines = self._specs.run.pipelines if self._graph.running and self._graph.own else ()
        whole = (it for it in pipelines if fnmatchcase(it, name) or name in (it, stem_of(it)))
        return [name, *map(self._specs.finalizer, whole)]

    def _within_build(self, file: str | Path) -> tuple[str, ...]:
        """The path from build/, unless the file lies elsewhere or one of the dodo.py's own tasks makes it."""
        for normalize in () if self._graph.maker(file) else (os.path.abspath, self._graph.real):
            with suppress(ValueError):
                return Path(normalize(file)).relative_to(normalize(self._specs.run.options.build)).parts
        return ()

    def _makers(self, parts: Sequence[str]) -> list[str]:
        """The stage whose folder has the file. Any other, such as the manifest, needs the whole pipeline."""
        for length in range(len(parts), 1, -1):
            if (stage := ":".join(parts[:length])) in self._specs.run.tasks:
                return [stage]
        whole = [name for name in (parts[0], stem_of(parts[0])) if name in self._specs.members]
        return self._with_finalizers(whole[0]) if whole else []

    def _later(
        self, name: str, stems: list[str], look_up: Callable[[], list[str]], *, fails: bool = True
    ) -> str:
        """A placeholder for something in unloaded specs. Unless it `fails`, its error stops no other task."""

        def resolve() -> list[str]:
            try:
                return look_up()
            except HtpflowError as error:
                self.errors[str(error)] = None
                if fails:
                    raise
                return []

        def foresee() -> list[str]:
            with suppress(HtpflowError):
                return look_up()
            return []

        if name not in self._graph.tasks:
            self._graph.foreseen[name] = foresee
            loaders = [loader for loader, stem in self._specs.pending.items() if stem in stems]
            self._graph.placeholder(name, loaders, resolve)
        return name
