//! Datagrams with an SPI that is not known yet. After a rekey the far end may use a new SA before word of it has come
//! from the IKE daemon, so they wait a moment.

use std::collections::VecDeque;
use std::time::Duration;

use lanegate_packet::tap::{Disposition, Layer};
use lanegate_packet::tunnel::{Context, Datagram};
use lanegate_packet::{DropReason, Path, Time};

const MAX_DATAGRAMS: usize = 1024;
const MAX_BYTES: usize = 2 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// A copy, so that no sender can tie up receive buffers.
struct Early {
    bytes: Vec<u8>,
    spi: u32,
    path: Path,
    class: u8,
    deadline: Time,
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
        if self.waiting.len() == MAX_DATAGRAMS || self.bytes + datagram.frame.len() > MAX_BYTES {
            return context.sink.discard_datagram(datagram, DropReason::UnknownSession);
        }
        let Datagram { frame, path, class } = datagram;
        self.bytes += frame.len();
        self.waiting.push_back(Early {
            bytes: frame.to_vec(),
            spi,
            path,
            class,
            deadline: context.now + LONGEST_WAIT,
        });
        context.sink.recycle(frame);
    }

    /// Also drops the datagrams that have waited too long.
    pub fn release(
        &mut self,
        is_known: impl Fn(u32) -> bool,
        datagrams: &mut Vec<Datagram>,
        context: &mut Context,
    ) {
        self.waiting.retain(|&Early { ref bytes, spi, path, class, deadline }| {
            let fault = match is_known(spi) {
                false if context.now < deadline => return true,
                false => Some(DropReason::UnknownSession),
                true => {
                    let copied = context
                        .allocator
                        .copy(bytes)
                        .map(|frame| datagrams.push(Datagram { frame, path, class }));
                    copied.is_none().then_some(DropReason::NoBuffer)
                }
            };
            if let Some(reason) = fault {
                context
                    .sink
                    .tap
                    .iter()
                    .for_each(|tap| tap.see(Layer::Outer(path), Disposition::Dropped(reason), bytes));
                context.sink.drops.add(reason, 1);
            }
            self.bytes -= bytes.len();
            false
        });
    }
}
