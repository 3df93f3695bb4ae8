"""A pika program written for the delayed message plugin. Give it the broker's address, or the
gateway's if the broker has no shim:

python reminders.py amqp://guest:guest@127.0.0.1:5672/%2f
"""

import sys
import time

import pika

DELAYS_MS = [1500, 500]


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def main(url: str) -> None:
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.exchange_declare(
            "reminders", "x-delayed-message", durable=True, arguments={"x-delayed-type": "direct"}
        )
        channel.queue_declare("reminders.python", durable=True)
        channel.queue_bind("reminders.python", "reminders", "python")
        channel.confirm_delivery()

        start_ms = now_ms()
        for delay_ms in DELAYS_MS:
            delayed = pika.BasicProperties(delivery_mode=2, headers={"x-delay": delay_ms})
            channel.basic_publish("reminders", "python", f"due in {delay_ms} ms".encode(), delayed)

        deliveries = channel.consume("reminders.python", auto_ack=True, inactivity_timeout=60)
        for _ in DELAYS_MS:
            _, properties, body = next(deliveries)
            if properties is None or properties.headers is None or body is None:
                sys.exit("no reminder came for a minute")
            header = properties.headers["x-delay"]
            print(f"{body.decode()}, came after {now_ms() - start_ms} ms with x-delay {header}")


if __name__ == "__main__":
    main(sys.argv[1])
