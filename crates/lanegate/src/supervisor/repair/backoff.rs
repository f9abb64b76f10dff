//! Keeps the repair from fighting another program: an object that is removed again and again is restored after ever
//! longer waits.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use crate::host::Object;

/// An object is restored at once this many times in a row.
const PROMPT_REPAIRS: u32 = 10;
/// One command can use those up: `ip address flush` deletes again whatever has come back, until it finds nothing. So
/// this many more repairs wait only long enough for such a command to end.
const DELAYED_REPAIRS: u32 = 10;
const SHORT_WAIT: Duration = Duration::from_millis(250);
/// Then each wait is twice as long as the one before.
const FIRST_WAIT: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// An object that has stayed in place for this long starts with a count of 0.
const FORGET_AFTER: Duration = Duration::from_secs(60);

struct History {
    repairs: u32,
    last_repair: Instant,
    missing_since: Option<Instant>,
}

#[derive(Default)]
pub struct Backoff(HashMap<Object, History>);

impl History {
    fn wait(&self) -> Duration {
        match self.repairs.checked_sub(PROMPT_REPAIRS + DELAYED_REPAIRS) {
            Some(doublings) => FIRST_WAIT.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_WAIT),
            None if self.repairs < PROMPT_REPAIRS => Duration::ZERO,
            None => SHORT_WAIT,
        }
    }
}

impl Backoff {
    /// Splits all the objects that are missing into those to restore now, and those that must wait.
    pub fn split(&mut self, missing: Vec<Object>, now: Instant) -> (Vec<Object>, Vec<Object>) {
        let is_missing: HashSet<_> = missing.iter().collect();
        self.0.retain(|object, history| {
            let is_remembered = history.missing_since.unwrap_or(now) - history.last_repair < FORGET_AFTER;
            history.missing_since = is_missing.contains(object).then(|| history.missing_since.unwrap_or(now));
            is_remembered
        });
        let is_due =
            |history: &History| history.missing_since.is_none_or(|since| now >= since + history.wait());
        missing.into_iter().partition(|object| self.0.get(object).is_none_or(is_due))
    }

    pub fn on_restored(&mut self, objects: Vec<Object>, now: Instant) {
        for object in objects {
            let repairs = self.0.get(&object).map_or(0, |history| history.repairs) + 1;
            self.0.insert(object, History { repairs, last_repair: now, missing_since: None });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds that each repair waits, if the object is removed `stays` seconds after each.
    fn waits(stays: &[u64]) -> Vec<f32> {
        let (mut backoff, mut now) = (Backoff::default(), Instant::now());
        let object = Object::SubnetRoute("10.9.0.1/24".parse().unwrap());
        let wait = |seconds: &u64| {
            let removed = now + Duration::from_secs(*seconds);
            let is_due = |now: &Instant| !backoff.split(vec![object.clone()], *now).0.is_empty();
            now = (0..).map(|later| removed + later * Duration::from_millis(250)).find(is_due).unwrap();
            backoff.on_restored(vec![object.clone()], now);
            (now - removed).as_secs_f32()
        };
        stays.iter().map(wait).collect()
    }

    #[test]
    fn the_wait_doubles_up_to_an_hour() {
        let waits = waits(&[1; 32]);
        assert_eq!(waits[..20], [[0.0; 10], [0.25; 10]].concat());
        assert_eq!(waits[20..23], [5.0, 10.0, 20.0]);
        assert_eq!(waits[29..], [2560.0, 3600.0, 3600.0]);
    }

    #[test]
    fn a_quiet_minute_ends_the_backoff() {
        assert_eq!(waits(&[&[1; 12][..], &[60, 1]].concat())[10..], [0.25, 0.25, 0.0, 0.0]);
    }
}
