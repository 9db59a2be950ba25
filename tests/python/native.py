"""The step signup.Reserve, which speaks NATS itself. It was written from docs/wire.md.

native.py DATABASE            runs the step
native.py DATABASE --names    prints the names that are reserved
"""

import asyncio
import json
import os
import sqlite3
import sys
import uuid
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict
from urllib.parse import quote, unquote

import nats
from cloudevents.http import CloudEvent, from_http
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import ConsumerConfig

SERVICE = "names"
KIND = "signup"
STEP = "Reserve"
STREAM = "pavane-events"
TRIGGER = "signup.created"
SUBSCRIPTIONS = [TRIGGER, f"*.pavane.saga.{KIND}.aborted", f"*.pavane.saga.{KIND}.compensated"]


class Outgoing(TypedDict):
    """An event to publish. Its outcome is the part of `ce-saga` that follows the deadline."""

    name: str
    body: Any
    outcome: str


@dataclass
class Run:
    """All that the step knows of one run of the saga."""

    reserved_name: str | None = None
    # This is the fence: once it is set, the step never starts.
    is_aborted: bool = False
    settled_steps: list[int] = field(default_factory=list)
    outbox: list[Outgoing] = field(default_factory=list)


@dataclass
class Role:
    """The step's number in a plan, and the numbers of the steps directly downstream."""

    index: int
    downstream: set[int]


def find_role(plan: str) -> Role | None:
    """Reads a plan, whose steps are written as `Name[:parents][!][@deadline]`."""
    names = []
    parent_bits = []
    for step in plan.split(","):
        name, _, parents = step.split("@")[0].strip("!").partition(":")
        names.append(name)
        parent_bits.append(int(parents or "0", 16))

    if STEP not in names:
        return None
    index = names.index(STEP)
    downstream = {other for other, bits in enumerate(parent_bits) if bits & (1 << index)}
    return Role(index, downstream)


def reserve(run: Run, role: Role, trigger: CloudEvent) -> None:
    """Does the step's work. A test makes it reject by signing up with the plan "taken"."""
    if trigger.data["plan"] == "taken":
        run.outbox.append(Outgoing(name="names.taken", body={}, outcome=f";{role.index};no;0"))
        return

    run.reserved_name = trigger.data["name"]
    # This step has no completion, so it passes its parent's `completing` on unchanged.
    completing = trigger["saga"].split(";")[5]
    run.outbox.append(Outgoing(name="names.reserved", body=trigger.data, outcome=f";{role.index};ok;{completing}"))


def compensate_if_due(run: Run, role: Role) -> None:
    if not run.is_aborted or role.index in run.settled_steps:
        return
    # A step that has run must wait for the steps downstream to compensate first.
    if run.reserved_name is not None and not role.downstream.issubset(run.settled_steps):
        return

    run.reserved_name = None
    run.settled_steps.append(role.index)
    name = f"{SERVICE}.pavane.saga.{KIND}.compensated"
    run.outbox.append(Outgoing(name=name, body={"compensated": role.index}, outcome=""))


def receive(run: Run, role: Role, event: CloudEvent) -> None:
    """Takes in one event, and adds whatever the step has to publish to the run's outbox."""
    if event["type"] == TRIGGER:
        has_run = len(run.outbox) > 0
        if not has_run and not run.is_aborted:
            reserve(run, role, event)
    elif event["type"].endswith(".aborted"):
        run.is_aborted = True
        run.settled_steps.extend(event.data["decided"]["settled"])
    elif event["type"].endswith(".compensated"):
        run.settled_steps.append(event.data["compensated"])
    compensate_if_due(run, role)


async def publish(stream: JetStreamContext, outgoing: Outgoing, cause: CloudEvent) -> None:
    run_id = cause["correlationid"]
    kind, plan, deadline = cause["saga"].split(";")[:3]
    # The id is derived from the run and the event's name, so publishing the event again after a crash is harmless.
    # The service's name is part of it, because NATS drops a message whose id any other service has just used.
    event_id = str(uuid.uuid5(uuid.UUID(run_id), f"{SERVICE} {outgoing['name']}"))
    headers = {
        "Nats-Msg-Id": event_id,
        "ce-specversion": "1.0",
        "ce-id": event_id,
        "ce-source": SERVICE,
        "ce-type": outgoing["name"],
        "ce-subject": quote(cause["subject"]),
        "ce-correlationid": run_id,
        "ce-saga": f"{kind};{plan};{deadline}{outgoing['outcome']}",
    }
    body = json.dumps(outgoing["body"]).encode()
    await stream.publish(f"pavane.event.{outgoing['name']}", body, headers=headers)


async def handle(database: sqlite3.Connection, stream: JetStreamContext, message: Msg) -> None:
    # The CloudEvents binding for NATS has the same binary mode as that for HTTP, so the official SDK can read it.
    headers = {name: unquote(value) for name, value in (message.headers or {}).items()}
    event = from_http(headers, message.data)
    role = find_role(event["saga"].split(";")[1])
    if role is None:
        return

    run_id = event["correlationid"]
    with database:
        row = database.execute("SELECT state FROM runs WHERE run = ?", [run_id]).fetchone()
        run = Run(**json.loads(row[0])) if row else Run()
        receive(run, role, event)
        database.execute("REPLACE INTO runs VALUES (?, ?)", [run_id, json.dumps(asdict(run))])

    # The whole outbox is published each time, in case a crash came between an earlier commit and its publishing.
    for outgoing in run.outbox:
        await publish(stream, outgoing, event)


async def serve(database: sqlite3.Connection) -> None:
    connection = await nats.connect(os.environ["NATS_URL"])
    stream = connection.jetstream()
    subjects = [f"pavane.event.{name}" for name in SUBSCRIPTIONS]
    await stream.add_consumer(STREAM, ConsumerConfig(durable_name=SERVICE, filter_subjects=subjects))
    consumer = await stream.pull_subscribe_bind(SERVICE, STREAM)

    while True:
        try:
            for message in await consumer.fetch():
                await handle(database, stream, message)
                await message.ack()
        except TimeoutError:
            # Either no message came, or publishing timed out and the message will be delivered again.
            continue


def print_names(database: sqlite3.Connection) -> None:
    runs = [Run(**json.loads(state)) for (state,) in database.execute("SELECT state FROM runs")]
    names = [run.reserved_name for run in runs if run.reserved_name is not None]
    print(json.dumps(sorted(names)))


def main() -> None:
    database = sqlite3.connect(sys.argv[1])
    database.execute("CREATE TABLE IF NOT EXISTS runs (run TEXT PRIMARY KEY, state TEXT)")
    if sys.argv[2:] == ["--names"]:
        print_names(database)
    else:
        asyncio.run(serve(database))


if __name__ == "__main__":
    main()
