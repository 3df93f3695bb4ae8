"""Publishes by the shim and the gateways, kills each instance in turn, and expects every message.

The arguments are the command that runs Compose.
"""

import subprocess
import sys
import time
import warnings

import pika
from pika.adapters.blocking_connection import BlockingChannel

DELAY_SECONDS = 8
QUEUE = "orders"


def compose(*arguments: str) -> str:
    return subprocess.check_output([*sys.argv[1:], *arguments], text=True).strip()


def connect(service: str, port: str) -> BlockingChannel:
    url = f"amqp://app:app@{compose('port', service, port)}/%2f?connection_attempts=10&heartbeat=0"
    channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
    channel.confirm_delivery()
    return channel


warnings.simplefilter("ignore", DeprecationWarning)
# This connection stays open while the instances are lost.
broker = connect("rabbitmq", "5672")
broker.queue_declare(QUEUE, durable=True)
arguments = {"x-delayed-type": "direct"}
broker.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
broker.queue_bind(QUEUE, "later", QUEUE)
deliveries = broker.consume(QUEUE, auto_ack=True, inactivity_timeout=60)

for victim in ("xdelay-1", "xdelay-2"):
    gateway = connect("haproxy", "5680")
    due = time.time() + DELAY_SECONDS
    properties = pika.BasicProperties(headers={"x-delay": DELAY_SECONDS * 1000})
    sent = {f"by the shim, without {victim}": broker, f"by a gateway, without {victim}": gateway}
    for text, channel in sent.items():
        channel.basic_publish("later", QUEUE, text, properties)
    gateway.connection.close()
    compose("kill", victim)

    while sent:
        _, _, body = next(deliveries)
        assert body, f"never came: {list(sent)}"
        # A message that the lost instance had stored and not acked comes twice.
        if sent.pop(body.decode(), None):
            late = time.time() - due
            print(f"{body.decode()}: {late * 1000:.0f} ms after its due time")
            assert late >= 0
    compose("up", "--wait", "--no-build", victim)
