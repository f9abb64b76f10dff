//! An XDP port's counters, and the record of who has the UMEM's chunks. The kernel looks after the link itself.

use lanegate_handover::Mismatch;
use lanegate_handover::ports::XdpSockets;

use super::queue::SocketCounts;
use super::umem::Umem;
use crate::{DeviceControl, DeviceStats};

pub struct Device {
    pub sockets: Vec<SocketCounts>,
    /// All ports share the UMEM, so only the first has it here.
    pub umem: Option<Umem>,
    pub is_adopted: bool,
}

impl DeviceControl for Device {
    fn stats(&mut self) -> DeviceStats {
        let frame_balance = self.umem.map_or(0, |umem| umem.taken_chunks() as i64);
        let mut stats = DeviceStats { frame_balance, ..DeviceStats::default() };
        self.sockets.iter().for_each(|socket| socket.add_to(&mut stats));
        stats
    }

    fn export(&self) -> Option<XdpSockets> {
        let free_chunks = self.umem.map(|umem| umem.export_free_chunks()).unwrap_or_default();
        Some(XdpSockets { queues: self.sockets.iter().map(SocketCounts::export).collect(), free_chunks })
    }

    fn import(&mut self, record: Option<&XdpSockets>) -> Result<bool, Mismatch> {
        if !std::mem::take(&mut self.is_adopted) {
            return Ok(false);
        }
        let record = record.filter(|it| it.queues.len() == self.sockets.len());
        let record = record.ok_or(Mismatch("it has other AF_XDP sockets"))?;
        self.sockets.iter().zip(&record.queues).try_for_each(|(socket, queue)| socket.import(queue))?;
        self.umem.map_or(Ok(()), |umem| umem.import_free_chunks(&record.free_chunks)).map(|()| true)
    }
}
