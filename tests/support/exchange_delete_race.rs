//! This file runs clients that declare a delayed exchange and publish to it, while another client
//! keeps deleting it.

use std::cell::Cell;

use futures_util::future::join_all;
use lapin::{Channel, ExchangeKind};

use super::HOUR_MS;
use super::client::Client;
use super::message::{Message, table, text};

const NAME: &str = "churn";

/// Deletes the exchange `deletes` times, and returns how many messages with an hour's delay reached
/// its queue. Each URL is a gateway's. No message stays pending.
pub async fn delete_while_declaring(urls: &[String], deletes: usize) -> u32 {
    super::within("the deletes and declares to end", race(urls, deletes)).await
}

async fn race(urls: &[String], deletes: usize) -> u32 {
    let connect = async |number: usize| Client::connect(&urls[number % urls.len()]).await;
    let mut deleter = connect(0).await;
    deleter.queue(NAME, Default::default()).await;
    let (is_over, confirmed) = (Cell::new(false), Cell::new(0));
    let publish = async |number: usize| {
        let client = connect(number).await;
        while !is_over.get() {
            let channel = client.connection.create_channel().await.unwrap();
            channel.confirm_select(Default::default()).await.unwrap();
            // The broker closes the channel whenever the exchange is missing.
            let session = async || -> lapin::Result<()> {
                while !is_over.get() {
                    // Every third client relies on the declares of the others.
                    if !number.is_multiple_of(3) {
                        declare(&channel).await?;
                    }
                    let headers = table([("x-delay", HOUR_MS.into()), ("x-delay-id", text(NAME))]);
                    let properties = lapin::BasicProperties::default().with_headers(headers);
                    let (exchange, key, options) = (NAME.into(), "".into(), Default::default());
                    let confirm = channel.basic_publish(exchange, key, options, b"", properties);
                    confirm.await?.await?;
                    confirmed.set(confirmed.get() + 1);
                }
                Ok(())
            };
            let _ = session().await;
        }
    };
    let delete = async {
        for _ in 0..deletes {
            let before = confirmed.get();
            while confirmed.get() == before {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
            // RabbitMQ 4.2 ends the connection of a delete that follows a bind's race with another.
            let delete = deleter
                .channel
                .exchange_delete(NAME.into(), Default::default());
            if delete.await.is_err() {
                deleter = connect(0).await;
            }
        }
        is_over.set(true);
    };
    tokio::join!(join_all((1..=6).map(publish)), delete);
    declare(&deleter.channel).await.unwrap();
    let cancel = Message::to("").through(NAME);
    deleter
        .send(cancel.header("x-delay-cancel", text(NAME)))
        .await;
    deleter.depth(NAME).await
}

async fn declare(channel: &Channel) -> lapin::Result<()> {
    let kind = ExchangeKind::Custom("x-delayed-message".into());
    let arguments = table([("x-delayed-type", text("fanout"))]);
    let options = lapin::options::ExchangeDeclareOptions {
        durable: true,
        ..Default::default()
    };
    channel
        .exchange_declare(NAME.into(), kind, options, arguments)
        .await?;
    let (options, arguments) = Default::default();
    channel
        .queue_bind(NAME.into(), NAME.into(), "".into(), options, arguments)
        .await
}
