//! Counts the datagrams that are lost with a TCP connection, however it ends: closed, reset, evicted or replaced.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lanegate_packet::DropReason;
use lanegate_packet::tunnel::Context;

/// What an underlay's connections have lost, and the underlay has not yet counted as drops.
#[derive(Default)]
pub struct Losses(Arc<AtomicUsize>);

impl Losses {
    pub fn for_connection(&self) -> InTransit {
        InTransit { lens: VecDeque::new(), bytes: 0, is_receiving: false, losses: self.0.clone() }
    }

    pub fn count(&self, context: &mut Context) {
        if self.0.load(Ordering::Relaxed) > 0 {
            context.sink.drops.add(DropReason::ConnectionClosed, self.0.swap(0, Ordering::Relaxed));
        }
    }
}

/// The datagrams in one connection's buffers. Dropping this adds them to the [`Losses`].
pub struct InTransit {
    /// The length, with its prefix, of each datagram that is in the send buffer, whole or in part. The oldest is first.
    lens: VecDeque<u16>,
    bytes: usize,
    /// Whether only the start of a datagram has been received.
    pub is_receiving: bool,
    losses: Arc<AtomicUsize>,
}

impl InTransit {
    /// `len` includes the prefix, with which a datagram has at most 65,535 bytes.
    pub fn on_queued(&mut self, len: usize) {
        self.lens.push_back(len as u16);
        self.bytes += len;
    }

    /// The send buffer now holds only its newest `bytes_left` bytes.
    pub fn on_sent(&mut self, bytes_left: usize) {
        while let Some(len) = self.lens.pop_front_if(|len| self.bytes - usize::from(*len) >= bytes_left) {
            self.bytes -= usize::from(len);
        }
    }
}

impl Drop for InTransit {
    fn drop(&mut self) {
        self.losses.fetch_add(self.lens.len() + usize::from(self.is_receiving), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use lanegate_packet::tunnel::Datagram;
    use lanegate_packet::{Address, Path, Pool, Via};

    use super::*;
    use crate::tcp::UserTcp;

    #[test]
    fn what_is_written_while_our_stack_dials_is_delivered_or_counted() {
        let path = Path { via: Via::DialedTcp, ..Path::to(([192, 0, 2, 2], 443).into()) };
        let route = &mut |_: &Path| Some((Address::v4(0xc000_0201), 1500));
        let mut context = Context::new(Pool::new().allocator());
        let (mut client, mut server, mut arrived) =
            (UserTcp::new(5000..=5000), UserTcp::new(1..=1), Vec::new());
        server.listen_port = Some(443);
        let datagram =
            |byte| Datagram { frame: context.allocator.copy(&[byte; 32]).unwrap(), path, class: 0 };
        let mut datagrams: Vec<_> = (0..5).map(datagram).collect();
        let mut later = datagrams.split_off(3);
        let mut exchange = |datagrams: &mut Vec<Datagram>, server: &mut UserTcp| {
            client.send(datagrams, route, &mut context);
            for _ in 0..10 {
                context.now = context.now + std::time::Duration::from_millis(20);
                client.advance(&mut arrived, &mut context);
                server.receive(&mut client.segments, route, &mut context);
                server.advance(&mut arrived, &mut context);
                client.receive(&mut server.segments, route, &mut context);
            }
        };
        exchange(&mut datagrams, &mut server);
        // A server that has restarted resets the connection.
        let mut restarted = UserTcp::new(1..=1);
        restarted.listen_port = Some(443);
        exchange(&mut later, &mut restarted);
        assert_eq!(arrived.iter().map(|it| it.frame[0]).collect::<Vec<_>>(), [0, 1, 2]);
        assert_eq!(context.sink.drops.get(DropReason::ConnectionClosed), 2);
    }

    #[test]
    fn a_datagram_is_lost_unless_its_last_byte_has_left() {
        let (losses, mut context) = (Losses::default(), Context::new(Pool::new().allocator()));
        for (bytes_left, lost) in [(0, 0), (1, 1), (300, 1), (301, 2), (600, 3)] {
            let mut connection = losses.for_connection();
            [100, 200, 300].into_iter().for_each(|len| connection.on_queued(len));
            connection.on_sent(bytes_left);
            drop(connection);
            losses.count(&mut context);
            assert_eq!(std::mem::take(&mut context.sink.drops).get(DropReason::ConnectionClosed), lost);
        }
    }
}
