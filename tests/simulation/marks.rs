//! This test interleaves declares, deletes and publishes of one delayed exchange in a seeded order.
//!
//! The gateway's real [`MarkProtocol`] runs between a simulated broker and store. Clients hang up,
//! the sidecar is killed, and its data folder is lost. No publish that asks for a delay may reach
//! the exchange, once a client has been told that the exchange is a delayed one.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use xdelay::gateway::mark_protocol::{ExchangeAccess, ExchangeKind, MarkProtocol};

const STEPS: usize = 2000;
const CLIENTS_MAX: usize = 5;

/// A write is a new value for the store's mark, with a flag that the store sets once it is applied.
type Write = (Option<Bytes>, Rc<Cell<bool>>);

#[derive(Default)]
struct World {
    /// The exchange has this number, which rises each time that it is created.
    exchange: Cell<Option<u64>>,
    created: Cell<u64>,
    /// This is the number of the latest exchange whose declare was answered.
    promised: Cell<u64>,
    /// This is true once a declare was interrupted, which may leave an exchange that nobody was
    /// told of.
    has_lost_a_declare: Cell<bool>,
    broker_mark: Cell<bool>,
    store_mark: RefCell<Option<Bytes>>,
    /// The store applies these writes in order, even for a client that has gone.
    writes: RefCell<VecDeque<Write>>,
    unmarked_at: Cell<Option<Instant>>,
    held: Cell<u64>,
    lost_folders: Cell<u64>,
}

/// Lets other clients take steps.
async fn step() {
    let mut has_waited = false;
    let wait = |_: &mut Context<'_>| match std::mem::replace(&mut has_waited, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    };
    std::future::poll_fn(wait).await;
}

/// A request and its answer each take a step.
async fn round_trip<T>(act: impl FnOnce() -> T) -> T {
    step().await;
    let answer = act();
    step().await;
    answer
}

impl ExchangeAccess for World {
    type Error = Infallible;

    fn mark(&self) -> Option<Bytes> {
        self.store_mark.borrow().clone()
    }

    fn unmarked_at(&self) -> Option<Instant> {
        self.unmarked_at.get()
    }

    fn is_store_shared(&self) -> bool {
        false
    }

    async fn set_mark(&self, mark: Option<Bytes>) -> Result<(), Infallible> {
        let is_done = Rc::new(Cell::new(self.mark() == mark));
        if !is_done.get() {
            self.writes.borrow_mut().push_back((mark, is_done.clone()));
        }
        while !is_done.get() {
            step().await;
        }
        Ok(())
    }

    async fn exists(&self) -> Result<bool, Infallible> {
        Ok(round_trip(|| self.exchange.get().is_some()).await)
    }

    async fn has_broker_mark(&self) -> Result<bool, Infallible> {
        Ok(round_trip(|| self.broker_mark.get()).await)
    }

    async fn set_broker_mark(&self, is_marked: bool) {
        round_trip(|| {
            self.broker_mark
                .set(is_marked && self.exchange.get().is_some())
        })
        .await;
    }

    async fn pause(&self) {
        step().await;
    }
}

impl World {
    async fn declare(&self, marking: &MarkProtocol) {
        let number = Cell::new(0);
        let create = round_trip(|| {
            if self.exchange.get().is_none() {
                self.created.update(|it| it + 1);
                self.exchange.set(Some(self.created.get()));
            }
            number.set(self.created.get());
            Ok(Bytes::from_static(b"direct"))
        });
        let Ok(()) = marking.declare(self, create).await;
        self.promised.update(|it| it.max(number.get()));
    }

    async fn delete(&self, marking: &MarkProtocol) {
        let delete = round_trip(|| {
            self.exchange.set(None);
            self.broker_mark.set(false);
            Ok(())
        });
        // The gateway passes on the delete of an exchange that has no mark.
        let Ok(()) = match self.mark() {
            Some(_) => marking.delete(self, delete).await.map(drop),
            None => delete.await,
        };
    }

    async fn publish(&self, marking: &MarkProtocol) {
        let promised = self.promised.get();
        while self.mark().is_none() && !marking.is_known_ordinary(self.unmarked_at()) {
            if marking.look_up(self).await == Ok(ExchangeKind::Missing) {
                return;
            }
        }
        if self.mark().is_some() {
            return self.held.update(|it| it + 1);
        }
        step().await;
        let is_early = |number| number == promised || !self.has_lost_a_declare.get();
        assert!(
            !self.exchange.get().is_some_and(is_early),
            "a message is early"
        );
    }

    fn write_one(&self) {
        if let Some((mark, is_done)) = self.writes.borrow_mut().pop_front() {
            if mark.is_none() {
                self.unmarked_at.set(Some(Instant::now()));
            }
            self.store_mark.replace(mark);
            is_done.set(true);
        }
    }
}

/// Seeds that are even have no faults, and so allow no exchange without a mark at all.
fn simulate(seed: u64) -> Rc<World> {
    let (world, mut random) = (Rc::new(World::default()), fastrand::Rng::with_seed(seed));
    let mut marking = Rc::new(MarkProtocol::default());
    // The flag of each client says whether it declares.
    let mut clients: Vec<(LocalBoxFuture<'static, ()>, bool)> = Vec::new();
    let has_faults = seed % 2 == 1;
    for _ in 0..STEPS {
        let mut break_off = |(_, declares)| world.has_lost_a_declare.update(|it| it || declares);
        match random.u32(..200) {
            0 | 1 if has_faults => {
                clients.drain(..).for_each(&mut break_off);
                marking = Rc::default();
                world.writes.take();
                world.unmarked_at.take();
                if random.bool() {
                    world.store_mark.take();
                    world.lost_folders.update(|it| it + 1);
                }
            }
            2..5 if has_faults && !clients.is_empty() => {
                break_off(clients.swap_remove(random.usize(..clients.len())));
            }
            5..25 => world.write_one(),
            25..55 if clients.len() < CLIENTS_MAX => {
                let (world, marking, kind) = (world.clone(), marking.clone(), random.u8(..4));
                let client = async move {
                    match kind {
                        0 => world.declare(&marking).await,
                        1 => world.delete(&marking).await,
                        _ => world.publish(&marking).await,
                    }
                };
                clients.push((client.boxed_local(), kind == 0));
            }
            _ if !clients.is_empty() => {
                let (index, waker) = (random.usize(..clients.len()), Waker::noop());
                if clients[index]
                    .0
                    .poll_unpin(&mut Context::from_waker(waker))
                    .is_ready()
                {
                    drop(clients.swap_remove(index));
                }
            }
            _ => {}
        }
    }
    world
}

#[test]
fn no_delay_passes_while_deletes_race_declares_or_the_folder_is_lost() {
    let (mut created, mut held, mut lost_folders) = (0, 0, 0);
    for seed in 0..3000 {
        let world = crate::naming(format!("seed {seed}"), move || simulate(seed));
        created += world.created.get();
        held += world.held.get();
        lost_folders += world.lost_folders.get();
    }
    println!("{created} exchanges, {held} publishes held, {lost_folders} folders lost");
    assert!(created > 0 && held > 0 && lost_folders > 0);
}
