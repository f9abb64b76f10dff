//! Datagrams with an SPI that is not known yet. After a rekey the far end may use a new SA before word of it has come
//! from the IKE daemon, so they wait a moment.

use std::collections::VecDeque;
use std::time::Duration;

use lanegate_packet::tap::Layer;
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{DropReason, DropSink, Path, Time};

const MAX_DATAGRAMS: usize = 1024;
const MAX_BYTES: usize = 2 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// After this long a datagram must make room for a newer one, so a steady stream under an unusable SA keeps none out.
const SHORTEST_WAIT: Duration = Duration::from_millis(50);

/// A copy, so that no sender can tie up receive buffers.
struct Early {
    bytes: Vec<u8>,
    spi: u32,
    path: Path,
    class: u8,
    arrived: Time,
}

impl Early {
    fn discard(&self, reason: DropReason, sink: &mut DropSink) {
        sink.discard_bytes(Layer::Outer(self.path), &self.bytes, reason);
    }
}

#[derive(Default)]
pub struct EarlyDatagrams {
    waiting: VecDeque<Early>,
    bytes: usize,
}

impl EarlyDatagrams {
    /// A datagram that finds no room is dropped, so that a flood costs no copy for each packet.
    #[cold]
    pub fn hold(&mut self, spi: u32, datagram: Datagram, context: &mut Context) {
        while self.waiting.len() == MAX_DATAGRAMS || self.bytes + datagram.frame.len() > MAX_BYTES {
            let Some(oldest) = self.waiting.pop_front_if(|it| context.now.since(it.arrived) >= SHORTEST_WAIT)
            else {
                return context.sink.discard_datagram(datagram, DropReason::UnknownSession);
            };
            self.bytes -= oldest.bytes.len();
            oldest.discard(DropReason::UnknownSession, &mut context.sink);
        }
        let Datagram { frame, path, class } = datagram;
        self.bytes += frame.len();
        self.waiting.push_back(Early { bytes: frame.to_vec(), spi, path, class, arrived: context.now });
        context.sink.recycle(frame);
    }

    /// Also drops the datagrams that have waited too long.
    pub fn release(
        &mut self,
        is_known: impl Fn(u32) -> bool,
        datagrams: &mut Vec<Datagram>,
        context: &mut Context,
    ) {
        self.waiting.retain(|early @ &Early { ref bytes, spi, path, class, arrived }| {
            match is_known(spi).then(|| context.allocator.copy(bytes)) {
                None if context.now.since(arrived) < LONGEST_WAIT => return true,
                None => early.discard(DropReason::UnknownSession, &mut context.sink),
                Some(None) => early.discard(DropReason::NoBuffer, &mut context.sink),
                Some(Some(frame)) => datagrams.push(Datagram { frame, path, class }),
            }
            self.bytes -= bytes.len();
            false
        });
    }
}
