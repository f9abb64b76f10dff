//! Loom runs a small model of each structure under the interleavings that have at most two or three preemptions, and
//! with the reorderings of memory that it can simulate. A lost wake-up shows as a deadlock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use lanegate_packet::tunnel::Punted;
use loom::thread;

use super::doorbell::{Doorbell, Waker};
use super::inbox::{Inbox, Work};
use super::job_ring::JobRing;
use super::mailbox::Mailbox;
use super::{Condvar, Mutex, lock};

/// Behaves as an eventfd does.
#[derive(Default)]
struct Latch(Mutex<bool>, Condvar);

impl Waker for Latch {
    fn wake(&self) {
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

fn doorbell() -> Doorbell<Latch> {
    Doorbell::with_waker(Latch::default())
}

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

#[test]
fn a_mailbox_wakes_its_reader_and_keeps_each_post_whole() {
    check(3, || {
        let reader = Arc::new((Mailbox::default(), doorbell()));
        for sender in [10, 20] {
            let reader = reader.clone();
            thread::spawn(move || {
                reader.0.post(&mut vec![sender, sender + 1], |_| usize::MAX);
                reader.1.ring();
            });
        }
        let mut all = Vec::new();
        while all.len() < 4 {
            reader.1.sleep_unless(|| reader.0.has_items(), Latch::wait);
            let mut taken = VecDeque::new();
            reader.0.take(&mut taken);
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

/// A model of a pipeline, in which a job is a number and running it adds 100.
struct Pipeline {
    ring: JobRing<usize>,
    entrance: Doorbell<Latch>,
    worker: Doorbell<Latch>,
    exit: Doorbell<Latch>,
}

impl Pipeline {
    fn new(slots: usize) -> Arc<Self> {
        Arc::new(Self {
            ring: JobRing::new(slots),
            entrance: doorbell(),
            worker: doorbell(),
            exit: doorbell(),
        })
    }

    fn run_next(&self) -> bool {
        let has_worked = self.ring.run_next(|job| *job += 100);
        self.exit.ring();
        has_worked
    }

    fn collect(&self) -> usize {
        let mut job = 0;
        while !self.ring.collect(&mut job) {
            self.exit.sleep_unless(|| self.ring.has_finished(), Latch::wait);
        }
        self.entrance.ring();
        job
    }
}

#[test]
fn racing_workers_do_each_job_once_and_the_exit_keeps_the_order() {
    check(3, || {
        let pipeline = Pipeline::new(2);
        pipeline.ring.submit(&mut 1);
        for _ in 0..2 {
            let pipeline = pipeline.clone();
            thread::spawn(move || pipeline.run_next());
        }
        pipeline.ring.submit(&mut 2);
        while pipeline.run_next() {}
        assert_eq!([pipeline.collect(), pipeline.collect()], [101, 102]);
        assert!(!pipeline.ring.has_unclaimed() && !pipeline.ring.has_finished());
    });
}

#[test]
fn a_slot_is_used_again_and_no_stage_oversleeps() {
    check(2, || {
        let pipeline = Pipeline::new(1);
        let (entrance, worker) = (pipeline.clone(), pipeline.clone());
        thread::spawn(move || {
            for mut job in [1, 2] {
                while !entrance.ring.has_room() {
                    entrance.entrance.sleep_unless(|| entrance.ring.has_room(), Latch::wait);
                }
                entrance.ring.submit(&mut job);
                entrance.worker.ring();
            }
        });
        thread::spawn(move || {
            for _ in 0..2 {
                while !worker.ring.run_next(|job| *job += 100) {
                    worker.worker.sleep_unless(|| worker.ring.has_unclaimed(), Latch::wait);
                }
                worker.exit.ring();
            }
        });
        assert_eq!([pipeline.collect(), pipeline.collect()], [101, 102]);
    });
}

/// Loom's timeouts never run out, so only a notification ends the wait.
#[test]
fn the_control_thread_hears_a_worker_and_the_handle() {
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
