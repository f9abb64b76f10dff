//! An honest peer that connects as a stock client does: it tries every five seconds, and a cookie only goes
//! into its next try.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::Result;
use lanegate_packet::Time;

use crate::forward::network::{CALLERS, LISTEN_PORT, Macs, gateway_key, peer_key};
use crate::initiator::{Cookie, Initiator, REKEY_TIMEOUT, receiver_index, write_mac2};
use crate::peers::public;

pub struct Caller {
    peer: usize,
    /// With its index.
    attempt: Option<(u32, Initiator)>,
    cookie: Option<Cookie>,
    tries: Vec<Time>,
    /// From its first try to the gateway's response.
    pub connected_after: Option<Duration>,
}

impl Caller {
    pub fn new(peer: usize) -> Self {
        Self { peer, attempt: None, cookie: None, tries: Vec::new(), connected_after: None }
    }

    pub fn tries(&self) -> usize {
        self.tries.len()
    }

    /// Whether it is not connected, and not waiting for an answer either.
    pub fn is_due(&self, now: Time) -> bool {
        self.connected_after.is_none() && self.tries.last().is_none_or(|last| now >= *last + REKEY_TIMEOUT)
    }

    /// The frame of a new initiation. It counts as a try only with [`Self::on_sent`].
    pub fn initiate(&mut self) -> Result<Vec<u8>> {
        let (index, mut frame) = (fastrand::u32(..), Vec::new());
        let (initiator, mut message) =
            Initiator::new(peer_key(self.peer).expose(), &public(&gateway_key())?.0, index)?;
        self.cookie.map_or(Ok(()), |cookie| write_mac2(&mut message, &cookie))?;
        self.attempt = Some((index, initiator));
        let address = Ipv4Addr::from_bits(CALLERS.addr().to_bits() + 1 + self.peer as u32);
        Macs::default().carry(SocketAddrV4::new(address, LISTEN_PORT), &message, &mut frame).map(|()| frame)
    }

    pub fn on_sent(&mut self, time: Time) {
        self.tries.push(time);
    }

    /// Ignores what does not answer its last try.
    pub fn hear(&mut self, message: &[u8], time: Time) -> Result<()> {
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

    #[test]
    fn under_load_it_connects_with_its_second_try() {
        let start = Time(1_000_000_000);
        let (mut gateway, mut transport) = WireGuardControl::new(Entropy::new(fastrand::fill));
        gateway.set_private_key(&gateway_key(), start);
        gateway.set_up(true, start);
        gateway.add_peer(TunnelId(0), public(&peer_key(0)).unwrap());
        let (mut caller, mut context) = (Caller::new(0), Context::new(Pool::new().allocator()));
        for time in (0..12).map(|second| start + Duration::from_secs(second)) {
            if !caller.is_due(time) {
                continue;
            }
            let frame = context.allocator.copy(udp_payload(&caller.initiate().unwrap()).unwrap()).unwrap();
            caller.on_sent(time);
            let datagram = Datagram { frame, path: Path::to(([192, 0, 2, 1], 1).into()), class: 0 };
            transport.look_up_keys(&mut vec![datagram], &mut Default::default(), &mut context);
            let now = Now { time, wall: Duration::ZERO };
            transport.punted().messages.drain(..).for_each(|message| gateway.on_message(now, message, true));
            for output in gateway.outputs().drain(..) {
                if let ControlOutput::Send { message, .. } = output {
                    caller.hear(&message, time).unwrap();
                }
            }
        }
        assert_eq!((caller.tries(), caller.connected_after), (2, Some(REKEY_TIMEOUT)));
    }
}
