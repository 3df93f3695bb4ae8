"""A channel for each request. aio-pika numbers a new channel above the highest open one.

Prints how many of the delayed messages arrived, and the highest channel number.
"""

import asyncio
import sys

import aio_pika

REQUESTS = 5000
AT_ONCE = 50


async def main(url, name):
    async with await aio_pika.connect(url) as connection:
        first = await connection.channel()
        exchange = await first.declare_exchange(
            name, aio_pika.ExchangeType.X_DELAYED_MESSAGE, arguments={"x-delayed-type": "fanout"}
        )
        queue = await first.declare_queue(exclusive=True)
        await queue.bind(exchange)

        async def request(channel, index):
            exchange = await channel.get_exchange(name, ensure=False)
            message = aio_pika.Message(str(index).encode(), headers={"x-delay": 200})
            await exchange.publish(message, "", mandatory=False)

        # Each group's channels close only once the next group's are open.
        previous, highest = [], 0
        for start in range(0, REQUESTS, AT_ONCE):
            channels = await asyncio.gather(*(connection.channel() for _ in range(AT_ONCE)))
            highest = max(highest, *(channel.number for channel in channels))
            await asyncio.gather(
                *(request(channel, index) for index, channel in enumerate(channels, start)),
                *(channel.close() for channel in previous),
            )
            previous = channels

        arrived = set()
        async with queue.iterator(no_ack=True) as messages:
            while len(arrived) < REQUESTS:
                arrived.add((await anext(messages)).body)
        print(len(arrived), highest)


asyncio.run(main(*sys.argv[1:]))
