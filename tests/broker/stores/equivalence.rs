//! This test makes the same random calls on both stores, and expects the same results.

use std::fmt::Debug;

use fastrand::Rng;

use super::*;

const STEPS: usize = 400;

/// Receipts and sequences differ between stores, so each side numbers them as they appear.
struct Side {
    store: Store,
    random: Rng,
    receipts: Vec<Receipt>,
    claimed: Vec<Stored>,
    _home: Home,
}

#[tokio::test]
async fn both_stores_answer_random_calls_alike() {
    let seed = fastrand::u64(..);
    let mut redb = Side::new(Home::folder().await, seed).await;
    let mut postgres = Side::new(Home::database().await, seed).await;
    for step in 0..STEPS {
        let (expected, found) = (redb.step().await, postgres.step().await);
        assert_eq!(found, expected, "step {step} of seed {seed}");
    }
    assert!(redb.receipts.len() > STEPS / 4);
}

impl Side {
    async fn new(home: Home, seed: u64) -> Self {
        let foreign = |number| Receipt {
            origin: u64::MAX,
            number,
        };
        Self {
            store: home.open().await,
            random: Rng::with_seed(seed),
            receipts: [1, 2, u64::MAX].map(foreign).into(),
            claimed: Vec::new(),
            _home: home,
        }
    }

    /// Makes a random call, and describes its result.
    async fn step(&mut self) -> String {
        let store = self.store.clone();
        match self.random.u8(..13) {
            0..6 => {
                let count = self.random.usize(1..8);
                let commands = (0..count).map(|_| self.command()).collect();
                let outcomes = store.submit(commands).await.unwrap();
                let outcomes = Vec::from_iter(outcomes.iter().map(|it| self.outcome(it)));
                format!("{outcomes:?} {:?}", store.config().settings::<Mark>())
            }
            6..8 => {
                let claim = ClaimRequest {
                    target: self.target(),
                    now_ms: self.due_ms(),
                    max_messages: self.random.usize(..6),
                    max_bytes: 1 << 20,
                };
                let ClaimedBatch { messages, next } = store.claim(claim).await.unwrap();
                let (messages, bodies): (Vec<_>, Vec<_>) =
                    messages.into_iter().map(|it| (it.stored, it.body)).unzip();
                self.claimed.extend(messages.clone());
                self.describe(&messages, (bodies, next.map(|(due_ms, _)| due_ms)))
            }
            8 => {
                let query = ListQuery {
                    targets: self.selection(),
                    from: Position::at(self.due_ms() / 2),
                    until_ms: self.due_ms(),
                    max_messages: self.random.usize(1..9),
                    max_bytes: [0, usize::MAX][self.random.usize(..2)],
                };
                let page = store.list(query).await.unwrap();
                self.describe(&page.messages, page.next.map(|it| it.due_ms))
            }
            9 => {
                let found = store.find(self.key()).await.unwrap();
                let timeline = store.timeline(self.selection(), vec![3, 4, 15]).await;
                self.describe(found.as_slice(), timeline.unwrap())
            }
            10 => {
                let tallies = store.target_stats().await.unwrap().into_iter();
                let mut tallies =
                    Vec::from_iter(tallies.map(|it| (it.target, it.messages, it.first_due_ms)));
                tallies.sort();
                format!("{tallies:?}")
            }
            11 => {
                let mut found = store.find_by_id(self.target(), self.id()).await.unwrap();
                found.sort_by_key(Stored::position);
                self.describe(&found, ())
            }
            _ => {
                let all = export(&store).await.into_iter();
                format!(
                    "{:?}",
                    Vec::from_iter(all.map(|it| (
                        self.number(it.stored.receipt),
                        it.stored.record,
                        it.body
                    )))
                )
            }
        }
    }

    fn command(&mut self) -> Command {
        let kind = self.random.u8(..14);
        if kind < 4 && !self.claimed.is_empty() {
            let stored = self
                .claimed
                .swap_remove(self.random.usize(..self.claimed.len()));
            let (sequence, in_doubt) = (stored.sequence, self.random.bool());
            let mut record = stored.record;
            record.due_ms += 2;
            if self.random.bool() {
                (record.target, record.id) = (record.target.dead_letters(), None);
                record.envelope = envelope("dead");
            }
            return match kind {
                0 => Command::Unclaim { sequence, in_doubt },
                1 => Command::Defer {
                    sequence,
                    record,
                    in_doubt,
                },
                _ => Command::Done { sequence },
            };
        }
        match kind {
            4 => Command::Cancel(self.key()),
            5 => Command::CancelFromIntake(self.key()),
            6 => Command::Purge(self.receipt()),
            7 => Command::Reschedule {
                receipt: self.receipt(),
                due_ms: self.due_ms(),
            },
            8 => Command::Restore {
                record: self.record(),
                body: self.body(),
                receipt: self.receipt(),
                in_doubt: self.random.bool(),
            },
            9 => {
                let value = [None, Some("topic"), Some("direct")][self.random.usize(..3)];
                mark(value, self.random.bool())
            }
            _ => Command::Schedule {
                record: self.record(),
                body: self.body(),
                keep_existing: self.random.bool(),
                receipt: None,
            },
        }
    }

    fn record(&mut self) -> Record {
        Record {
            target: self.target(),
            due_ms: self.due_ms(),
            id: self.random.bool().then(|| self.id()),
            envelope: envelope(self.routing_key()),
        }
    }

    fn body(&mut self) -> Bytes {
        self.random.u32(..).to_be_bytes().to_vec().into()
    }

    fn target(&mut self) -> Target {
        let (vhost, exchange) = [("/", ""), ("/", "jobs"), ("v", "jobs")][self.random.usize(..3)];
        Target::new(vhost, exchange)
    }

    fn selection(&mut self) -> TargetFilter {
        let target = self.target();
        TargetFilter {
            vhost: self.random.bool().then(|| target.vhost.to_string()),
            exchange: self.random.bool().then(|| target.exchange.to_string()),
        }
    }

    fn key(&mut self) -> MessageKey {
        match self.random.bool() {
            true => MessageKey::Receipt(self.receipt()),
            false => MessageKey::Id(self.target(), self.routing_key().into(), self.id()),
        }
    }

    /// Picks one of the latest receipts, which are the likeliest to be pending.
    fn receipt(&mut self) -> Receipt {
        let count = self.receipts.len();
        self.receipts[self.random.usize(count.saturating_sub(20)..count)]
    }

    fn id(&mut self) -> Bytes {
        vec![self.random.u8(..2)].into()
    }

    fn routing_key(&mut self) -> &'static str {
        ["", "key"][self.random.usize(..2)]
    }

    fn due_ms(&mut self) -> u64 {
        self.random.u64(..20)
    }

    fn outcome(&mut self, outcome: &Outcome) -> String {
        match outcome {
            Outcome::Stored(it) => format!("stored {}", self.number(*it)),
            Outcome::Kept(it) => format!("kept {}", self.number(*it)),
            Outcome::Removed(it, from) => format!("removed {} {from:?}", self.number(*it)),
            other => format!("{other:?}"),
        }
    }

    fn describe(&mut self, messages: &[Stored], rest: impl Debug) -> String {
        let one = |it: &Stored| {
            (
                self.number(it.receipt),
                it.in_doubt,
                it.record.clone(),
                it.body_bytes,
            )
        };
        format!("{:?} {rest:?}", Vec::from_iter(messages.iter().map(one)))
    }

    fn number(&mut self, receipt: Receipt) -> usize {
        let known = self.receipts.iter().position(|it| *it == receipt);
        known.unwrap_or_else(|| {
            self.receipts.push(receipt);
            self.receipts.len() - 1
        })
    }
}
