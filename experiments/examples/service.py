"""A web service of two workers and one learner, which survives crashes and is judged by its log.

Run it with `python experiments/examples/service.py`. docs/saving.md explains the design.
`Worker` and `Learner` are the parts to copy. The rest stands in for your servers and visitors.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np

import ensemble_torch as et
from ensemble_torch.lab import evaluate

AGENT, LOG = "agent", "log.jsonl"
VISITS, SAVE_EVERY = 1500, 50


def new_agent():
    head = et.LinearHead(features=1, arms=["red", "green", "blue"])
    # The floor gives every arm a chance, without which the log could not judge other policies.
    return et.EnsembleSampling(head, seed=0, exploration_floor=0.3)


class Worker:
    """Decides with the learner's latest file, and keeps nothing that a crash could lose."""

    def __init__(self, folder, seed):
        self.path, self.seed, self.loaded = folder / AGENT, seed, None

    def answer(self, message):
        modified = self.path.stat().st_mtime_ns
        if modified != self.loaded:
            # Without a seed of its own, every worker would make the same random draws.
            self.agent = et.load(self.path, seed=self.seed)
            self.loaded = modified
        return self.agent.act(message["x"]).to_json()


class Learner:
    """The only writer. The log is the record, and the saved agent has learned its first lines."""

    def __init__(self, folder):
        self.path, self.log = folder / AGENT, folder / LOG
        if not self.path.exists():
            new_agent().save(self.path)
        self.agent = et.load(self.path)
        lines = whole_lines(self.log)
        self.ids = {json.loads(line)["id"] for line in lines}
        learned = int(self.agent.diagnostics()["rewards"])
        for line in lines[learned:]:
            self.agent.update(et.Decision.from_json(line), json.loads(line)["reward"])

    def answer(self, message):
        # A client sends a reward again until it has an answer, so a repeat must do nothing.
        if message["id"] not in self.ids:
            decision, reward = et.Decision.from_json(message["decision"]), message["reward"]
            record = json.loads(decision.to_json(reward=reward)) | {"id": message["id"]}
            self.agent.update(decision, reward)  # It refuses bad input before that is logged.
            append(self.log, json.dumps(record))
            self.ids.add(message["id"])
            if len(self.ids) % SAVE_EVERY == 0:
                self.agent.save(self.path)
        return "ok"


def append(log, line):
    try:
        with log.open("ab") as file:
            file.write(line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        sys.exit(f"the agent is now ahead of its log, so the learner must restart: {error}")


def whole_lines(log):
    """Removes a last line that a crash cut off. Its client had no answer, and will send again."""
    with log.open("a+b") as file:
        file.seek(0)
        lines = [line for line in file if line.endswith(b"\n")]
        file.truncate(sum(map(len, lines)))
    return lines


# The servers.


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, reply = 200, self.server.role.answer(message)
        except (KeyError, TypeError, ValueError) as error:
            status, reply = 400, repr(error)
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(reply.encode())


def serve(role, folder, seed=None):
    """Answers one request at a time, which keeps the log in the order of the updates."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.role = Learner(Path(folder)) if role == "learner" else Worker(Path(folder), int(seed))

    def stop_with_parent():
        os.read(sys.stdin.fileno(), 1)  # This returns when the parent's end of the pipe closes.
        server.shutdown()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    print(server.server_port, flush=True)
    server.serve_forever()


class Server:
    """Starts a process that runs `serve`, and waits until it listens."""

    def __init__(self, *arguments):
        command = [sys.executable, __file__, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.port = int(self.process.stdout.readline())

    def post(self, message):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request("POST", "/", json.dumps(message).encode())
        with connection.getresponse() as response:
            reply = response.read().decode()
        if response.status != 200:
            raise ValueError(reply)
        return reply

    def kill(self):
        with self.process:
            self.process.kill()


# The visitors, and what goes wrong while they come.


def click_rate(arm, x):
    return {"red": 0.5 + 0.4 * x, "green": 0.5 - 0.4 * x, "blue": 0.3}[arm]


def best_rule(x):
    return "red" if x[0] > 0 else "green"


TRUE_RATES = {best_rule: 0.7, "blue": 0.3}  # For x uniform between −1 and 1.


def run(folder):
    """Plays the visitors, and returns the messages that they sent to the learner."""
    world, sent = np.random.default_rng(0), []
    learner = Server("learner", folder)
    workers = [Server("worker", folder, seed) for seed in (1, 2)]
    try:
        for visit in range(VISITS):
            if visit == 420:
                workers.pop().kill()
            if visit == 620:  # Its replacement gets a seed that no earlier worker had.
                workers.append(Server("worker", folder, 3))
            if visit == 1020:  # The learner dies 20 rewards after a save, halfway through a line.
                learner.kill()
                with (folder / LOG).open("ab") as log:
                    log.write(b'{"format_version": 1, "act')
                learner = Server("learner", folder)
                learner.post(sent[-1])  # A client whose answer was lost sends its reward again.

            x = world.uniform(-1, 1)
            decision = workers[visit % len(workers)].post({"x": [x]})
            clicked = world.random() < click_rate(json.loads(decision)["arm"], x)
            sent.append({"id": visit, "decision": decision, "reward": int(clicked)})
            learner.post(sent[-1])
    finally:
        for server in (learner, *workers):
            server.kill()
    return sent


def main():
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder))
        for rule, truth in TRUE_RATES.items():
            print(evaluate(Path(folder, LOG), policy=rule, head="linear").describe())
            print(f"the true mean reward: {truth}\n")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve(*sys.argv[1:])
    else:
        main()
