//! Runs readers against a model of the broker and the store, in seeded random orders.
//!
//! Every step of the model is one that can be slow in reality: the socket in each direction, the
//! channel's mailbox, a queue's log, and the store's commits. Many messages have the same content.
//! The model checks these rules:
//!
//! - A queue gives up a message only after the store has it.
//! - Each message is stored for the first time in the order of its queue.
//! - A message that the store would let an operator cancel never comes in again.
//! - A crash of the channel duplicates only messages whose ack was in transit, and none of those if
//!   all messages differ and the reader has had a later one from their queue.
//! - Once the failures stop, the reader acks everything, and every message with an id can be
//!   cancelled.

use std::mem::take;

use super::*;

const QUEUES: [&str; 2] = ["intake", "front"];
const PREFETCH: usize = 6;
const SEEDS: u64 = 2000;

#[derive(Default)]
struct Message {
    queue: usize,
    content: u64,
    has_id: bool,
    is_redelivered: bool,
    times_stored: u32,
    /// The receipt holds the reader and the tag of the copy that the store has.
    receipt: Option<(usize, u64)>,
    is_cancelled: bool,
    may_be_duplicated: bool,
    is_gone: bool,
}

#[derive(Default)]
struct Queue {
    returned: VecDeque<usize>,
    fresh: VecDeque<usize>,
    /// The reader's consumer holds these messages. The value is `None` if there is no consumer.
    held: Option<Vec<usize>>,
    /// Each consumer of a lost connection holds its messages here, until the broker notices.
    lost: Vec<Vec<usize>>,
    /// The log holds the acks that the channel has passed on and the queue has not yet applied.
    log: Vec<usize>,
}

enum Request {
    Consume(usize),
    Ack(u64),
    Ping,
    Depth(usize),
}

enum Reply {
    Subscribed,
    Delivery(u64, usize),
    Pong,
    Depth(usize, QueueCounts),
}

enum Commit {
    /// A batch has its last tag, and the tags and messages to store.
    Batch(u64, Vec<(u64, usize)>),
    Counter(u64, bool),
}

/// This struct models a reader together with its connection.
struct Reader {
    number: usize,
    acks: Acks,
    to_broker: VecDeque<Request>,
    from_broker: VecDeque<Reply>,
    mailbox: VecDeque<usize>,
    /// These are the delivered messages in the order of their tags, which start at 1.
    deliveries: Vec<usize>,
    /// These are the last tags that the reader has read, that it has acked, and that the channel
    /// has passed on.
    last_read: u64,
    last_acked: u64,
    last_passed: u64,
    batch: Vec<(u64, usize)>,
    last_submitted: u64,
    commits: VecDeque<Commit>,
    is_finishing: bool,
    has_crashed: bool,
}

struct Model {
    seed: u64,
    random: fastrand::Rng,
    now: Instant,
    /// Messages have this many different contents. With `None`, all messages differ.
    contents: Option<u64>,
    messages: Vec<Message>,
    queues: [Queue; 2],
    /// This map holds the last tag that each reader's ack counter covers.
    counters: BTreeMap<usize, u64>,
    reader: Reader,
    /// This is true once a connection was lost, because its messages come back behind later ones.
    has_lost_order: bool,
    repeats: u32,
}

impl Reader {
    fn new(number: usize, now: Instant, has_earlier: bool, expected: ExpectedRepeats) -> Self {
        Self {
            number,
            acks: Acks::new(now, number.is_multiple_of(2), has_earlier, expected),
            to_broker: VecDeque::new(),
            from_broker: VecDeque::new(),
            mailbox: VecDeque::new(),
            deliveries: Vec::new(),
            last_read: 0,
            last_acked: 0,
            last_passed: 0,
            batch: Vec::new(),
            last_submitted: 0,
            commits: VecDeque::new(),
            is_finishing: false,
            has_crashed: false,
        }
    }

    /// Subscribes to the first `count` queues. A reader may leave out a queue at first, as it does
    /// when that queue is down.
    fn subscribe(&mut self, count: usize) {
        let new = self.acks.queues().len()..count;
        self.to_broker.extend(new.clone().map(Request::Consume));
        let queues = QUEUES[..count].iter().map(|it| it.to_string()).collect();
        self.acks
            .on_subscribe(queues, count == QUEUES.len(), new.len());
    }

    fn submit(&mut self) {
        if self.last_read > self.last_submitted {
            self.last_submitted = self.last_read;
            let batch = Commit::Batch(self.last_read, take(&mut self.batch));
            self.commits.push_back(batch);
        }
    }
}

impl Model {
    fn new(seed: u64) -> Self {
        let now = Instant::now();
        let mut model = Self {
            seed,
            random: fastrand::Rng::with_seed(seed),
            now,
            contents: [None, Some(1), Some(2), Some(4)][seed as usize % 4],
            messages: Vec::new(),
            queues: Default::default(),
            counters: [(0, 0)].into(),
            reader: Reader::new(0, now, false, ExpectedRepeats::default()),
            has_lost_order: false,
            repeats: 0,
        };
        model.reader.subscribe(QUEUES.len());
        model
    }

    fn step(&mut self, is_settling: bool) {
        let queue = self.random.usize(..QUEUES.len());
        match self.random.u32(..1000) {
            0..80 if !is_settling => self.publish(queue),
            80..200 => self.check_out(queue),
            200..320 if !self.reader.has_crashed => self.convert(),
            320..480 if !self.reader.has_crashed => self.handle_request(),
            480..540 => self.apply_log(queue),
            540..720 => self.read(),
            720..780 => self.reader.submit(),
            780..900 => self.commit(),
            900..960 => self.now += Duration::from_millis(self.random.u64(..250)),
            960..970 if !is_settling => self.cancel(),
            970..975 => self.notice_lost(queue),
            975..985 if !self.reader.is_finishing => self.reader.subscribe(QUEUES.len()),
            985..991 if !is_settling => self.crash(),
            991 if !is_settling && self.seed.is_multiple_of(3) => self.lose_connection(),
            992 if !is_settling => self.finish(),
            _ => {}
        }
        self.act();
    }

    fn publish(&mut self, queue: usize) {
        let number = self.messages.len();
        let content = self
            .contents
            .map_or(number as u64, |count| self.random.u64(..count));
        self.messages.push(Message {
            queue,
            content,
            has_id: self.contents.is_none() && self.random.bool(),
            ..Message::default()
        });
        self.queues[queue].fresh.push_back(number);
    }

    /// Makes a queue deliver, in one step, all that the consumer has credit for.
    fn check_out(&mut self, queue: usize) {
        let queue = &mut self.queues[queue];
        while let Some(held) = queue.held.as_mut().filter(|it| it.len() < PREFETCH)
            && let Some(number) = queue
                .returned
                .pop_front()
                .or_else(|| queue.fresh.pop_front())
        {
            held.push(number);
            self.reader.mailbox.push_back(number);
        }
    }

    fn convert(&mut self) {
        let reader = &mut self.reader;
        if let Some(number) = reader.mailbox.pop_front() {
            reader.deliveries.push(number);
            let tag = reader.deliveries.len() as u64;
            reader.from_broker.push_back(Reply::Delivery(tag, number));
        }
    }

    fn handle_request(&mut self) {
        let reply = match self.reader.to_broker.pop_front() {
            None => return,
            Some(Request::Ack(tag)) => {
                let reader = &mut self.reader;
                for &number in &reader.deliveries[reader.last_passed as usize..tag as usize] {
                    self.queues[self.messages[number].queue].log.push(number);
                }
                reader.last_passed = tag;
                return;
            }
            Some(Request::Consume(queue)) => {
                self.queues[queue].held = Some(Vec::new());
                self.check_out(queue);
                Reply::Subscribed
            }
            Some(Request::Ping) => Reply::Pong,
            Some(Request::Depth(queue)) if self.random.u8(..10) == 0 => {
                let counts = QueueCounts {
                    messages: 0,
                    consumers: 0,
                };
                Reply::Depth(queue, counts)
            }
            Some(Request::Depth(queue)) => {
                self.apply_log(queue);
                while !self.reader.mailbox.is_empty() {
                    self.convert();
                }
                // The answer overtakes what the queue sends after the request has come.
                if self.random.u8(..4) == 0 {
                    self.notice_lost(queue);
                }
                let Queue {
                    returned,
                    fresh,
                    lost,
                    ..
                } = &self.queues[queue];
                let depth = QueueCounts {
                    messages: (returned.len() + fresh.len()) as u32,
                    consumers: 1 + lost.len() as u32,
                };
                Reply::Depth(queue, depth)
            }
        };
        self.reader.from_broker.push_back(reply);
    }

    fn apply_log(&mut self, queue: usize) {
        let queue = &mut self.queues[queue];
        for number in take(&mut queue.log) {
            let message = &mut self.messages[number];
            assert!(message.times_stored > 0, "seed {}: lost", self.seed);
            message.is_gone = true;
            queue.held.as_mut().unwrap().retain(|it| *it != number);
        }
    }

    fn read(&mut self) {
        let reader = &mut self.reader;
        match reader.from_broker.pop_front() {
            None if reader.has_crashed => self.restart_after_crash(),
            None => {}
            Some(Reply::Subscribed) => reader.acks.on_reply(),
            Some(Reply::Pong) => reader.acks.on_pong(),
            Some(Reply::Depth(queue, depth)) => reader.acks.on_depth(QUEUES[queue], depth),
            Some(Reply::Delivery(..)) if reader.is_finishing => {}
            Some(Reply::Delivery(tag, number)) => {
                let message = &self.messages[number];
                let queue = QUEUES[message.queue].as_bytes();
                reader.last_read = tag;
                if reader
                    .acks
                    .on_delivery(queue, tag, message.content, message.is_redelivered)
                {
                    assert!(message.times_stored > 0, "seed {}: skipped", self.seed);
                    self.repeats += 1;
                    return;
                }
                reader.batch.push((tag, number));
                if message.has_id {
                    reader.acks.on_id(queue, tag);
                }
            }
        }
    }

    fn commit(&mut self) {
        let reader = self.reader.number;
        match self.reader.commits.pop_front() {
            None => {}
            Some(Commit::Batch(last_tag, batch)) => {
                batch
                    .into_iter()
                    .for_each(|(tag, number)| self.store(number, tag));
                self.reader.acks.on_commit(last_tag);
            }
            Some(Commit::Counter(covered, ends_earlier)) => {
                self.counters.retain(|_, _| !ends_earlier);
                self.counters.insert(reader, covered);
                self.reader.acks.on_counter_written();
                let is_safe = |it: &Message| it.is_gone || !self.can_cancel(it);
                let seed = self.seed;
                assert!(self.messages.iter().all(is_safe), "seed {seed}: too soon");
            }
        }
    }

    fn store(&mut self, number: usize, tag: u64) {
        let (seed, message) = (self.seed, &self.messages[number]);
        let is_ahead = |it: &Message| it.queue == message.queue && it.times_stored == 0;
        let overtakes = self.messages[..number].iter().any(is_ahead);
        assert!(!overtakes || self.has_lost_order, "seed {seed}: order");
        assert!(!message.is_cancelled, "seed {seed}: came after its cancel");
        let is_allowed = message.times_stored == 0 || message.may_be_duplicated;
        assert!(is_allowed, "seed {seed}: doubled");
        let message = &mut self.messages[number];
        message.times_stored += 1;
        message.receipt = Some((self.reader.number, tag));
    }

    fn can_cancel(&self, message: &Message) -> bool {
        let is_covered = |(reader, tag)| self.counters.get(&reader).is_none_or(|it| *it >= tag);
        message.has_id && message.receipt.is_some_and(is_covered)
    }

    fn cancel(&mut self) {
        for number in 0..self.messages.len() {
            self.messages[number].is_cancelled |= self.can_cancel(&self.messages[number]);
        }
    }

    fn act(&mut self) {
        let reader = &mut self.reader;
        while let Some(action) = reader.acks.next(self.now) {
            match action {
                AckAction::Ack(tag) => {
                    reader.last_acked = tag;
                    reader.to_broker.push_back(Request::Ack(tag));
                }
                AckAction::Ping => reader.to_broker.push_back(Request::Ping),
                AckAction::RequestDepth(name) => {
                    let queue = QUEUES.iter().position(|it| *it == name).unwrap();
                    reader.to_broker.push_back(Request::Depth(queue));
                }
                AckAction::WriteCounter {
                    covered,
                    ends_earlier,
                } => reader
                    .commits
                    .push_back(Commit::Counter(covered, ends_earlier)),
                AckAction::End { has_all_acks } => {
                    let number = reader.number;
                    self.await_commits();
                    self.counters.retain(|it, _| *it != number || !has_all_acks);
                    self.allow_duplicates(|_| true);
                    return self.restart(false, false);
                }
            }
        }
        assert!(reader.acks.wake_at().is_none_or(|at| at > self.now) || reader.is_finishing);
    }

    fn await_commits(&mut self) {
        while !self.reader.commits.is_empty() {
            self.commit();
        }
    }

    fn finish(&mut self) {
        self.reader.submit();
        self.await_commits();
        self.reader.is_finishing = true;
        self.reader.acks.finish();
    }

    /// Crashes the channel. The broker then drops the end of what the channel has written.
    fn crash(&mut self) {
        let written = self.reader.from_broker.len();
        self.reader
            .from_broker
            .truncate(self.random.usize(..=written));
        self.reader.has_crashed = true;
    }

    fn restart_after_crash(&mut self) {
        self.await_commits();
        let reader = &self.reader;
        let read = &reader.deliveries[..reader.last_read as usize];
        let stored = &read[..reader.last_submitted as usize];
        let lost_acks = &read[reader.last_passed as usize..reader.last_acked as usize];
        let unacked = &stored[reader.last_acked as usize..];
        let is_ambiguous = |message: &Message| {
            let has_later = unacked
                .iter()
                .any(|it| self.messages[*it].queue == message.queue);
            self.contents.is_some() || !has_later
        };
        let lost_acks = lost_acks.iter().map(|it| &self.messages[*it]);
        let queues =
            BTreeSet::from_iter(lost_acks.filter(|it| is_ambiguous(it)).map(|it| it.queue));
        let has_lost_order = self.has_lost_order;
        self.allow_duplicates(|it| {
            has_lost_order || (queues.contains(&it.queue) && it.times_stored > 0)
        });
        self.restart(false, !self.has_lost_order);
    }

    fn lose_connection(&mut self) {
        self.await_commits();
        self.allow_duplicates(|_| true);
        self.has_lost_order = true;
        self.restart(true, false);
    }

    fn allow_duplicates(&mut self, is_allowed: impl Fn(&Message) -> bool) {
        for message in &mut self.messages {
            message.may_be_duplicated |= message.times_stored > 0 && is_allowed(message);
        }
    }

    fn restart(&mut self, is_unnoticed: bool, remembers: bool) {
        for index in 0..QUEUES.len() {
            // A node that is cut off loses the acks that its channel has passed on.
            if !is_unnoticed {
                self.apply_log(index);
            }
            let queue = &mut self.queues[index];
            queue.log.clear();
            let held = queue.held.take();
            match is_unnoticed {
                true => queue.lost.extend(held),
                false => self.give_back(index, held.unwrap_or_default()),
            }
        }
        let number = self.reader.number + 1;
        let new = |expected| Reader::new(number, self.now, !self.counters.is_empty(), expected);
        let old = std::mem::replace(&mut self.reader, new(ExpectedRepeats::default()));
        if remembers {
            self.reader = new(old.acks.into_expected());
        }
        self.counters.insert(number, 0);
        self.reader.subscribe(self.random.usize(1..=QUEUES.len()));
    }

    fn notice_lost(&mut self, queue: usize) {
        if let Some(held) = self.queues[queue].lost.pop() {
            self.give_back(queue, held);
            self.check_out(queue);
        }
    }

    fn give_back(&mut self, queue: usize, held: Vec<usize>) {
        for number in held {
            self.messages[number].is_redelivered = true;
            self.queues[queue].returned.push_back(number);
        }
    }

    fn is_settled(&self) -> bool {
        let is_done = |it: &Message| it.is_gone && it.has_id == self.can_cancel(it);
        self.messages.iter().all(is_done) && self.counters.len() == 1
    }
}

#[test]
fn no_order_of_events_loses_a_message_or_breaks_a_cancel() {
    let (mut repeats, mut cancels) = (0, 0);
    for seed in 0..SEEDS {
        let mut model = Model::new(seed);
        (0..1500).for_each(|_| model.step(false));
        let has_settled = (0..100_000).any(|_| {
            model.step(true);
            model.is_settled()
        });
        assert!(has_settled, "seed {seed}: stuck");
        repeats += model.repeats;
        cancels += model.messages.iter().filter(|it| it.is_cancelled).count();
    }
    assert!(repeats > 1000 && cancels > 1000, "{repeats}, {cancels}");
}

#[test]
fn an_ack_of_all_that_has_come_waits_for_a_ping_and_any_other_does_not() {
    let now = Instant::now();
    let mut acks = Acks::new(now, false, false, ExpectedRepeats::default());
    let actions = |acks: &mut Acks| Vec::from_iter(std::iter::from_fn(|| acks.next(now)));
    for tag in [1, 2] {
        acks.on_delivery(b"intake", tag, tag, false);
    }
    acks.on_commit(1);
    assert_eq!(actions(&mut acks), [AckAction::Ack(1), AckAction::Ping]);
    acks.on_commit(2);
    acks.on_pong();
    assert_eq!(actions(&mut acks), [AckAction::Ping]);
    acks.on_pong();
    assert_eq!(actions(&mut acks), [AckAction::Ack(2), AckAction::Ping]);
}
