"""The protocol's actions on one spool, for tests that interleave them and kill them."""

import os
from collections import Counter

import msgspec

from rollout_spool import claims, tickets
from rollout_spool.layout import Spool
from rollout_spool.request import Part, Request
from rollout_spool.result import Result
from rollout_spool.tickets import RequestSummary
from rollout_worker.supervisor.recovery import ClaimRecovery


class _NobodyAlive:
    """Every other worker is taken for dead, rightly or not: safety must not depend on it."""

    def look(self):
        return []


class World:
    def __init__(self, folder):
        self.spool = Spool(folder)
        self.collected = Counter()

    def submit(self, name, parts=1):
        """Returns the ids under which records are due."""
        files = []
        for index in range(parts):
            part = Part(name, index)
            request = Request(weights_dir="/w", prompts=["a"], max_tokens=1, part=part)
            data = msgspec.json.encode(request)
            files.append((RequestSummary.of(f"{name}.{index}", request, data), data))
        tickets.issue(self.spool, name, name.encode(), files)
        return [stub.request_id for stub, _ in files]

    def serve(self, worker_id):
        """Claim and answer all that waits."""
        (self.spool.claimed / worker_id).make()
        for request_id in sorted(self.spool.ids(self.spool.requests.names())):
            if place := claims.claim(self.spool, request_id, worker_id):
                record = Result(request_id=request_id, weights_id=worker_id)
                if stem := claims.settle(self.spool, place, msgspec.json.encode(record)):
                    claims.deliver(self.spool, [stem])

    def take_over(self):
        patrol = ClaimRecovery(self.spool, "patrol", _NobodyAlive())
        patrol.round()
        patrol.round()

    def cancel(self, request_id):
        return claims.cancel(self.spool, request_id)

    def collect(self, request_id):
        """A record counts as seen when its collector has finished removing it."""
        if self.record(request_id) is not None:
            try:
                claims.remove_result(self.spool, request_id)
            finally:
                self.collected[request_id] += self.record(request_id) is None

    def record(self, request_id):
        try:
            with open(f"{self.spool.results.path}/{request_id}.json", "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def records(self, request_id):
        """How many this request has had."""
        return self.collected[request_id] + (self.record(request_id) is not None)

    def run_to_the_end(self, request_ids):
        self.take_over()
        self.serve("last")
        for request_id in request_ids:
            self.collect(request_id)
        self.take_over()
        self.serve("last")

    def open_requests(self):
        folders = (self.spool.requests, self.spool.claimed, self.spool.settling, self.spool.refused)
        names = (name for f in folders for _, _, names in os.walk(f.path) for name in names)
        return [name for name in names if not name.endswith(".record")]
