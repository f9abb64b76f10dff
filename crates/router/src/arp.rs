//! ARP (RFC 826).

use lanegate_packet::ethernet::{self, Arp, Mac};
use lanegate_packet::tunnel::Context;
use lanegate_packet::{Address, DropReason};
use zerocopy::{FromBytes, IntoBytes};

use crate::interface::Interface;
use crate::neighbours::Evidence;

impl Interface {
    pub fn on_arp(&mut self, packet: &[u8], context: &mut Context) -> Result<(), DropReason> {
        let (arp, _) = Arp::read_from_prefix(packet).map_err(|_| DropReason::Malformed)?;
        if arp.format != Arp::FORMAT || !arp.sender_mac.is_station() {
            return Err(DropReason::Malformed);
        }
        let (sender, target) = (Address::v4(arp.sender.get()), Address::v4(arp.target.get()));
        let is_asked = arp.operation == Arp::REQUEST && self.owns(target);
        let confirms = arp.operation == Arp::REPLY && self.owns(target);
        self.learn(
            sender,
            Some(arp.sender_mac),
            Evidence { may_create: is_asked, may_change: true, confirms },
            context,
        );
        if is_asked && arp.sender_mac != self.device.mac {
            self.send_arp(Arp::REPLY, target, sender, Some(arp.sender_mac), context);
        }
        Ok(())
    }

    pub fn send_arp_request(&mut self, target: Address, known: Option<Mac>, context: &mut Context) {
        let sender = self.address_for(target).unwrap_or(Address::v4(0));
        self.send_arp(Arp::REQUEST, sender, target, known, context);
    }

    pub fn announce_by_arp(&mut self, address: Address, context: &mut Context) {
        self.send_arp(Arp::REQUEST, address, address, None, context);
    }

    fn send_arp(
        &mut self,
        operation: u16,
        sender: Address,
        target: Address,
        to: Option<Mac>,
        context: &mut Context,
    ) {
        let arp = Arp {
            format: Arp::FORMAT,
            operation: operation.into(),
            sender_mac: self.device.mac,
            sender: sender.low_bits().into(),
            target_mac: to.unwrap_or_default(),
            target: target.low_bits().into(),
        };
        if let Some(frame) = context.allocator.copy(arp.as_bytes()) {
            self.emit(frame, to.unwrap_or(Mac::BROADCAST), ethernet::ARP, context);
        }
    }
}
