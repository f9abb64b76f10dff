//! Loom runs each hand-over under every interleaving and every outcome that the memory model allows. A lost
//! wake-up shows as a deadlock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use lanegate_packet::tunnel::Punted;
use loom::thread;

use crate::bell::{Alarm, Bell};
use crate::conveyor::Conveyor;
use crate::inbox::{Inbox, Work};
use crate::mailbox::Mailbox;
use crate::sync::{Condvar, Mutex, lock};

/// Behaves as an eventfd does.
#[derive(Default)]
struct Latch(Mutex<bool>, Condvar);

impl Alarm for Latch {
    fn raise(&self) {
        *lock(&self.0) = true;
        self.1.notify_one();
    }
}

impl Latch {
    fn wait(&self) {
        let mut is_raised = lock(&self.0);
        while !std::mem::take(&mut *is_raised) {
            is_raised = self.1.wait(is_raised).unwrap();
        }
    }
}

fn bell() -> Bell<Latch> {
    Bell::with_alarm(Latch::default())
}

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

#[test]
fn a_mailbox_wakes_its_reader_and_keeps_each_post_whole() {
    check(3, || {
        let desk = Arc::new((Mailbox::default(), bell()));
        for sender in [10, 20] {
            let desk = desk.clone();
            thread::spawn(move || {
                desk.0.post(&mut vec![sender, sender + 1], |_| usize::MAX);
                desk.1.ring();
            });
        }
        let mut all = Vec::new();
        while all.len() < 4 {
            desk.1.sleep_unless(|| desk.0.has_items(), Latch::wait);
            let mut taken = VecDeque::new();
            desk.0.take(&mut taken);
            assert_eq!(taken.len() % 2, 0);
            all.extend(taken);
        }
        assert!(all == [10, 11, 20, 21] || all == [20, 21, 10, 11], "{all:?}");
    });
}

#[test]
fn a_full_mailbox_gives_back_what_it_refuses() {
    check(3, || {
        let mailbox = Arc::new(Mailbox::default());
        let senders = [(); 2].map(|()| {
            let (mailbox, mut items) = (mailbox.clone(), vec![0; 2]);
            thread::spawn(move || {
                mailbox.post(&mut items, |_| 3);
                items.len()
            })
        });
        let (refused, mut taken) = (senders.map(|it| it.join().unwrap()), VecDeque::new());
        mailbox.take(&mut taken);
        assert_eq!((taken.len(), refused[0] + refused[1]), (3, 1));
    });
}

/// A job is a number, and working on it adds 100.
struct Pipeline {
    conveyor: Conveyor<usize>,
    entrance: Bell<Latch>,
    worker: Bell<Latch>,
    exit: Bell<Latch>,
}

impl Pipeline {
    fn new(slots: usize) -> Arc<Self> {
        Arc::new(Self { conveyor: Conveyor::new(slots), entrance: bell(), worker: bell(), exit: bell() })
    }

    fn work(&self) -> bool {
        let has_worked = self.conveyor.work(|job| *job += 100);
        self.exit.ring();
        has_worked
    }

    fn unload(&self) -> usize {
        let mut job = 0;
        while !self.conveyor.unload(&mut job) {
            self.exit.sleep_unless(|| self.conveyor.has_finished(), Latch::wait);
        }
        self.entrance.ring();
        job
    }
}

#[test]
fn racing_workers_do_each_job_once_and_the_exit_keeps_the_order() {
    check(3, || {
        let pipeline = Pipeline::new(2);
        pipeline.conveyor.load(&mut 1);
        for _ in 0..2 {
            let pipeline = pipeline.clone();
            thread::spawn(move || pipeline.work());
        }
        pipeline.conveyor.load(&mut 2);
        while pipeline.work() {}
        assert_eq!([pipeline.unload(), pipeline.unload()], [101, 102]);
        assert!(!pipeline.conveyor.has_unclaimed() && !pipeline.conveyor.has_finished());
    });
}

#[test]
fn a_slot_is_used_again_and_no_stage_oversleeps() {
    check(2, || {
        let pipeline = Pipeline::new(1);
        let (entrance, worker) = (pipeline.clone(), pipeline.clone());
        thread::spawn(move || {
            for mut job in [1, 2] {
                while !entrance.conveyor.has_room() {
                    entrance.entrance.sleep_unless(|| entrance.conveyor.has_room(), Latch::wait);
                }
                entrance.conveyor.load(&mut job);
                entrance.worker.ring();
            }
        });
        thread::spawn(move || {
            for _ in 0..2 {
                while !worker.conveyor.work(|job| *job += 100) {
                    worker.worker.sleep_unless(|| worker.conveyor.has_unclaimed(), Latch::wait);
                }
                worker.exit.ring();
            }
        });
        assert_eq!([pipeline.unload(), pipeline.unload()], [101, 102]);
    });
}

/// Loom's timeouts never run out, so only a notification ends the wait.
#[test]
fn the_control_thread_hears_every_lane_and_the_operator() {
    check(3, || {
        let inbox = Arc::new(Inbox::<u8, u8, u8>::default());
        let (worker, operator) = (inbox.clone(), inbox.clone());
        thread::spawn(move || worker.deliver(&mut Punted { messages: vec![1], events: vec![2] }));
        thread::spawn(move || operator.call(3));
        let mut work = Work::default();
        while work.messages.is_empty() || work.calls.is_empty() {
            inbox.collect(&mut work, Duration::from_secs(1));
        }
        assert_eq!((work.messages, work.events, work.calls), ([1].into(), [2].into(), vec![3]));
    });
}
