<?php

// A php-amqplib program written for the delayed message plugin. Give it the broker's address, or the
// gateway's if the broker has no shim:
//
//   php reminders.php amqp://guest:guest@127.0.0.1:5672/%2f

declare(strict_types=1);

use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Message\AMQPMessage;
use PhpAmqpLib\Wire\AMQPTable;

// Debian's package. With Composer, this is vendor/autoload.php.
require 'PhpAmqpLib/autoload.php';

$url = array_map('rawurldecode', array_map('strval', parse_url($argv[1])));
$connect = fn (): AMQPStreamConnection => new AMQPStreamConnection(
    $url['host'],
    (int) $url['port'],
    $url['user'],
    $url['pass'],
    substr($url['path'], 1),
);
$nowMs = fn (): int => (int) (microtime(true) * 1000);
$delaysMs = [1500, 500];
$startMs = $nowMs();

// Each web request connects, declares, publishes and leaves.
foreach ($delaysMs as $delayMs) {
    $connection = $connect();
    $channel = $connection->channel();
    $channel->exchange_declare(
        'reminders',
        'x-delayed-message',
        durable: true,
        auto_delete: false,
        arguments: new AMQPTable(['x-delayed-type' => 'direct']),
    );
    $channel->queue_declare('reminders.php', durable: true, auto_delete: false);
    $channel->queue_bind('reminders.php', 'reminders', 'php');
    $delayed = ['delivery_mode' => 2, 'application_headers' => new AMQPTable(['x-delay' => $delayMs])];
    $channel->basic_publish(new AMQPMessage("due in $delayMs ms", $delayed), 'reminders', 'php');
    $connection->close();
}

// The worker.
$print = function (AMQPMessage $message) use ($nowMs, $startMs): void {
    $header = $message->get('application_headers')->getNativeData()['x-delay'];
    printf("%s, came after %d ms with x-delay %d\n", $message->getBody(), $nowMs() - $startMs, $header);
};
$connection = $connect();
$channel = $connection->channel();
$channel->basic_consume('reminders.php', no_ack: true, callback: $print);
foreach ($delaysMs as $_) {
    $channel->wait();
}
$connection->close();
