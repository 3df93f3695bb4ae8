"""Publishes delayed messages, recreates the xdelay container, and expects them on time.

One connection to the broker's own port stays open throughout. The arguments are the command that
runs Compose.
"""

import math
import subprocess
import sys
import time
import warnings

import pika
from pika.adapters.blocking_connection import BlockingChannel

DELAY_SECONDS = 30
LATE_SECONDS_MAX = 1.0
QUEUE = "orders"


def compose(*arguments: str) -> str:
    return subprocess.check_output([*sys.argv[1:], *arguments], text=True).strip()


def connect(service: str, port: str) -> BlockingChannel:
    url = f"amqp://app:app@{compose('port', service, port)}/%2f?heartbeat=0"
    channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
    channel.confirm_delivery()
    return channel


def publish(channel: BlockingChannel, exchange: str, body: str, by_time: bool = False) -> None:
    due[body] = time.time() + DELAY_SECONDS
    headers = {"x-delay": DELAY_SECONDS * 1000}
    if by_time:
        headers = {"x-delay-until": math.ceil(due[body] * 1000)}
    channel.basic_publish(exchange, QUEUE, body, pika.BasicProperties(headers=headers))


warnings.simplefilter("ignore", DeprecationWarning)
due: dict[str, float] = {}
broker, gateway = connect("rabbitmq", "5672"), connect("xdelay", "5680")
broker.queue_declare(QUEUE, durable=True)
arguments = {"x-delayed-type": "direct"}
for channel in (broker, gateway):
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
broker.queue_bind(QUEUE, "later", QUEUE)
first_container = compose("ps", "-q", "xdelay")

publish(broker, "later", "by the shim")
publish(gateway, "later", "by the gateway")
publish(broker, "x-delayed", "by the intake")
compose("rm", "--stop", "--force", "xdelay")
publish(broker, "later", "by the shim, with no sidecar")
publish(broker, "x-delayed", "by the intake, with no sidecar", by_time=True)
# This pause would show as lateness if a delay counted from the sidecar's return.
time.sleep(2 * LATE_SECONDS_MAX)
compose("up", "--detach", "--no-build", "--no-deps", "xdelay")
assert compose("ps", "-q", "xdelay") != first_container

for method, _, body in broker.consume(QUEUE, auto_ack=True, inactivity_timeout=2 * DELAY_SECONDS):
    assert method and body, f"never came: {list(due)}"
    late = time.time() - due.pop(body.decode())
    print(f"{body.decode()}: {late * 1000:.0f} ms after its due time")
    assert 0 <= late < LATE_SECONDS_MAX
    if not due:
        break
