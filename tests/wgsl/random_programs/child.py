"""Runs programs in a child process, which is replaced when the shader compiler ends it."""

import multiprocessing

import taskgraph as tg

from .run import mismatches

SECONDS_PER_PROGRAM = 60


def serve(adapter, connection):
    gpu = tg.Scheduler(adapter)
    while True:
        try:
            wrong = mismatches(gpu, connection.recv())
            connection.send(("wrong", wrong[0]) if wrong else ("right", ""))
        except (tg.ShaderError, tg.NodeError) as error:
            connection.send(("refused", str(error)))
        except EOFError:
            return


class Child:
    def __init__(self, adapter):
        self.adapter, self.process = adapter, None

    def run(self, program):
        """The outcome in a word, and its details."""
        if not self.process:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=(self.adapter, theirs), daemon=True)
            self.process.start()
            theirs.close()
        try:
            self.connection.send(program)
            if self.connection.poll(SECONDS_PER_PROGRAM):
                return self.connection.recv()
            outcome = "hung"
        except (EOFError, ConnectionError):
            outcome = "aborted"
        self.process.kill()
        self.process.join()
        self.process = None
        return outcome, ""
