//! Answers and sends ARP (RFC 826).

use lanegate_packet::ethernet::{self, Arp, Mac};
use lanegate_packet::{Address, DropReason};
use zerocopy::{FromBytes, IntoBytes};

use super::Port;
use crate::batch::Batch;
use crate::neighbours::Evidence;

impl Port {
    pub(super) fn on_arp(&mut self, packet: &[u8], batch: &mut Batch) -> Result<(), DropReason> {
        let (arp, _) = Arp::read_from_prefix(packet).map_err(|_| DropReason::Malformed)?;
        if arp.format != Arp::FORMAT || !arp.sender_mac.is_station() {
            return Err(DropReason::Malformed);
        }
        let (sender, target) = (Address::v4(arp.sender.get()), Address::v4(arp.target.get()));
        let is_asked = arp.operation == Arp::REQUEST && self.owns(target);
        let confirms = arp.operation == Arp::REPLY && self.owns(target);
        let evidence = Evidence { may_create: is_asked, may_change: true, confirms };
        self.learn(sender, Some(arp.sender_mac), evidence, batch);
        if is_asked && arp.sender_mac != self.device.mac {
            self.send_arp(Arp::REPLY, target, sender, Some(arp.sender_mac), batch);
        }
        Ok(())
    }

    pub(super) fn send_arp_request(&self, target: Address, known: Option<Mac>, batch: &mut Batch) {
        let sender = self.address_for(target).unwrap_or(Address::v4(0));
        self.send_arp(Arp::REQUEST, sender, target, known, batch);
    }

    pub(super) fn announce_by_arp(&self, address: Address, batch: &mut Batch) {
        self.send_arp(Arp::REQUEST, address, address, None, batch);
    }

    fn send_arp(&self, operation: u16, sender: Address, target: Address, to: Option<Mac>, batch: &mut Batch) {
        let arp = Arp {
            format: Arp::FORMAT,
            operation: operation.into(),
            sender_mac: self.device.mac,
            sender: sender.low_bits().into(),
            target_mac: to.unwrap_or_default(),
            target: target.low_bits().into(),
        };
        if let Some(frame) = batch.context.allocator.copy(arp.as_bytes()) {
            self.send_frame(frame, to.unwrap_or(Mac::BROADCAST), ethernet::ARP, batch);
        }
    }
}
