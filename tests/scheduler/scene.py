"""A few nodes and notebooks on the simulated clock, for testing rules that depend on time."""

from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request
from tests.scheduler.nodes import Node
from tests.scheduler.processes import Client, Frame
from tests.scheduler.simulation import spec
from tests.scheduler.world import World

GPU, TWO_GPUS = Request(gpus=UNIT), Request(gpus=2 * UNIT)


class Scene:
    def __init__(self):
        self.world, self.submitted, self.starts = World(0), {}, []
        self.notebook = self.new_notebook()

    def new_notebook(self):
        return Frame(Client(self.world, self.submitted))

    def add(self, *args, **fields):
        node = Node(self.world, spec(*args, **fields), self.submitted)
        self.world.run_for(0.01)
        return node

    def submit(self, name, request, seconds=0.01, count=1, by=None):
        def program(_):
            self.starts.append((name, self.world.now))
            yield seconds

        made = (by or self.notebook).submit("task", name, request, program, count=count)
        self.world.run_for(0.03)
        return made

    def store(self, request, deps=(), count=1, kind="task", **options):
        """Finished work with large results, which are on the node that made them."""

        def program(frame):
            self.starts.append(("store", self.world.now))
            yield 0.001
            return frame.value(store=True)

        made = self.notebook.submit(kind, "store", request, program, deps, count=count, **options)
        assert self.outcome(made[-1], within=60).segment
        self.world.run_for(0.1)
        return made

    def ask(self, query):
        answers = []
        self.notebook.process.start(Frame(self.notebook.process), lambda it: it.ask(query), answers.append)
        assert self.world.run_until(lambda: answers, 5)
        return answers[0]

    def notices(self, part):
        return [text for _, text in self.world.notices if part in text]

    def times(self, name):
        return [time for started, time in self.starts if started == name]

    def outcome(self, task, within):
        outcomes = self.notebook.process.outcomes
        return outcomes[task] if self.world.run_until(lambda: task in outcomes, within) else None
