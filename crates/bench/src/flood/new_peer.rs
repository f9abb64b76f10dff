//! A legitimate peer that connects during the flood. Like a standard client it tries every five seconds, and uses a
//! cookie only in its next try.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::Result;
use lanegate_packet::Time;

use crate::forward::network::{LISTEN_PORT, Macs, NEW_PEER_ADDRESSES};
use crate::initiator::{Cookie, Initiator, REKEY_TIMEOUT, receiver_index, write_mac2};

#[derive(Default)]
pub struct NewPeer {
    peer: u32,
    /// The pending handshake, with our index for it.
    attempt: Option<(u32, Initiator)>,
    cookie: Option<Cookie>,
    tries: Vec<Time>,
    /// The time from the first try to the gateway's response.
    pub connected_after: Option<Duration>,
}

impl NewPeer {
    pub fn new(peer: u32) -> Self {
        Self { peer, ..Self::default() }
    }

    pub fn tries(&self) -> usize {
        self.tries.len()
    }

    /// Whether to try now: the peer is neither connected nor waiting for an answer.
    pub fn is_due(&self, now: Time) -> bool {
        self.connected_after.is_none() && self.tries.last().is_none_or(|last| now >= *last + REKEY_TIMEOUT)
    }

    /// The frame of a new initiation. It counts as a try only with [`Self::on_sent`].
    pub fn initiate(&mut self) -> Result<Vec<u8>> {
        let index = fastrand::u32(..);
        let (initiator, mut message) = Initiator::new(self.peer, index)?;
        self.cookie.map_or(Ok(()), |cookie| write_mac2(&mut message, &cookie))?;
        self.attempt = Some((index, initiator));
        let address = Ipv4Addr::from_bits(NEW_PEER_ADDRESSES.addr().to_bits() + 1 + self.peer);
        let mut frame = Vec::new();
        Macs::default()
            .encapsulate(SocketAddrV4::new(address, LISTEN_PORT), &message, &mut frame)
            .map(|()| frame)
    }

    pub fn on_sent(&mut self, time: Time) {
        self.tries.push(time);
    }

    /// Takes a response or a cookie reply. Ignores a message that does not answer the last try.
    pub fn on_message(&mut self, message: &[u8], time: Time) -> Result<()> {
        let is_answered = |(index, _): &mut (u32, Initiator)| receiver_index(message) == Some(*index);
        let Some((_, initiator)) = self.attempt.take_if(is_answered) else { return Ok(()) };
        match message.try_into() {
            Ok(response) => {
                initiator.finish(response)?;
                self.connected_after = self.tries.first().map(|first| time.since(*first));
            }
            Err(_) => self.cookie = initiator.open_cookie(message).or(self.cookie),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use lanegate_packet::tunnel::{Context, ControlOutput, ControlPlane, DataPlane, Datagram, TunnelId};
    use lanegate_packet::{Now, Path, Pool};
    use lanegate_wireguard::{Entropy, WireGuardControl};

    use super::*;
    use crate::forward::traffic::udp_payload;
    use crate::keys;

    #[test]
    fn under_load_a_new_peer_connects_with_its_second_try() {
        let start = Time(1_000_000_000);
        let (mut gateway, mut data) = WireGuardControl::new(Entropy::new(fastrand::fill));
        gateway.set_private_key(&keys::gateway_secret(), start);
        gateway.set_up(true, start);
        gateway.add_peer(TunnelId(0), keys::public("peer", 0));
        let mut new_peer = NewPeer::new(0);
        let mut context = Context::new(Pool::new().allocator());
        for time in (0..12).map(|second| start + Duration::from_secs(second)) {
            if !new_peer.is_due(time) {
                continue;
            }
            let frame = context.allocator.copy(udp_payload(&new_peer.initiate().unwrap()).unwrap()).unwrap();
            new_peer.on_sent(time);
            let datagram = Datagram { frame, path: Path::to(([192, 0, 2, 1], 1).into()), class: 0 };
            data.look_up_keys(&mut vec![datagram], &mut Default::default(), &mut context);
            let now = Now { time, wall: Duration::ZERO };
            data.punted().messages.drain(..).for_each(|message| gateway.on_message(now, message, true));
            for output in gateway.outputs().drain(..) {
                if let ControlOutput::Send { message, .. } = output {
                    new_peer.on_message(&message, time).unwrap();
                }
            }
        }
        assert_eq!((new_peer.tries(), new_peer.connected_after), (2, Some(REKEY_TIMEOUT)));
    }
}
