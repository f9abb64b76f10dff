//! The one part of a NAT that a team's routers share: its outside ports. The lock is taken when a flow
//! begins or ends, and never for its other packets.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU16};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use lanegate_packet::ip;

use super::mappings::{Claim, Mappings};
use super::table::MAX_FLOWS;
use crate::config::MAX_NAT_ADDRESSES;

/// For each identifier, how many mappings of ICMP queries have it outside. A port that is shared with the kernel
/// tells our replies from the host's by this.
pub type EchoIds = [AtomicU16; 1 << 16];

const KINDS: usize = 3;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Every router is told of the same NATs in the same order, and finds the others' book by that count.
pub struct PortBooks {
    open: Mutex<Vec<(u64, Weak<PortBook>)>>,
    echo_ids: Option<&'static EchoIds>,
}

impl PortBooks {
    pub fn new(echo_ids: Option<&'static EchoIds>) -> Self {
        Self { open: Mutex::default(), echo_ids }
    }

    pub fn open(&self, number: u64, range: RangeInclusive<u16>, homes: usize) -> Arc<PortBook> {
        let mut open = lock(&self.open);
        open.retain(|(_, book)| book.strong_count() > 0);
        open.iter().filter(|(known, _)| *known == number).find_map(|(_, it)| it.upgrade()).unwrap_or_else(
            || {
                let pages = if homes > 1 { MAX_NAT_ADDRESSES * KINDS } else { 0 };
                let book = Arc::new(PortBook {
                    mappings: Mutex::new(Mappings::new(MAX_FLOWS, range)),
                    holders: (0..pages).map(|_| OnceLock::new()).collect(),
                    echo_ids: self.echo_ids,
                });
                open.push((number, Arc::downgrade(&book)));
                book
            },
        )
    }
}

pub struct PortBook {
    mappings: Mutex<Mappings>,
    /// By address, protocol and port: one more than the router that last held it. Empty with only one home.
    holders: Box<[OnceLock<Box<[AtomicU8]>>]>,
    echo_ids: Option<&'static EchoIds>,
}

#[inline(always)]
fn page(outside_index: u8, protocol: u8) -> usize {
    usize::from(outside_index) * KINDS
        + usize::from(protocol == ip::TCP)
        + 2 * usize::from(protocol == ip::UDP)
}

impl PortBook {
    fn echo_count(&self, claim: &Claim, port: u16) -> Option<&AtomicU16> {
        let ids = self.echo_ids.filter(|_| matches!(claim.protocol, ip::ICMP | ip::ICMPV6))?;
        Some(&ids[usize::from(port)])
    }

    /// The outside port for one more flow of the inside end, which is at home with `router`.
    pub fn acquire(&self, claim: &Claim, router: usize, is_reserved: impl Fn(u16) -> bool) -> Option<u16> {
        let (port, is_new) = lock(&self.mappings).acquire(claim, is_reserved)?;
        if is_new {
            if let Some(page) = self.holders.get(page(claim.outside_index, claim.protocol)) {
                let page = page.get_or_init(|| (0..=u16::MAX).map(|_| AtomicU8::new(0)).collect());
                page[usize::from(port)].store(router as u8 + 1, Release);
            }
            self.echo_count(claim, port).map(|count| count.fetch_add(1, Release));
        }
        Some(port)
    }

    pub fn release(&self, claim: &Claim) {
        let freed = lock(&self.mappings).release(claim);
        freed.and_then(|port| self.echo_count(claim, port)).map(|count| count.fetch_sub(1, Release));
    }

    /// The only router that can have a flow on this port, if any can.
    #[inline(always)]
    pub fn holder(&self, outside_index: u8, protocol: u8, port: u16) -> Option<usize> {
        let Some(page) = self.holders.get(page(outside_index, protocol)) else { return Some(0) };
        usize::from(page.get()?[usize::from(port)].load(Acquire)).checked_sub(1)
    }
}
