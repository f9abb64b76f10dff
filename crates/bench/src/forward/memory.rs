//! The engine without a driver. The load shares its thread, and works outside the timing.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lanegate_packet::Pool;
use lanegate_ports::memory::cable;

use super::load::Load;
use super::rig::Gateway;
use super::{Bench, Round, Workload};
use crate::measure::nanos_each;

/// As many frames as wait in a busy NIC's ring.
const SLICE: usize = 256;

pub struct MemoryBench {
    gateway: Gateway,
    load: Load,
}

impl MemoryBench {
    pub fn new() -> Result<Self> {
        let (pool, [[inside, far_inside], [outside, far_outside]]) =
            (Pool::new(), [(); 2].map(|()| cable(2 * SLICE)));
        Ok(Self {
            gateway: Gateway::new([inside, outside], pool)?,
            load: Load::new([far_inside, far_outside], pool),
        })
    }
}

impl Bench for MemoryBench {
    fn gateway(&self) -> &Gateway {
        &self.gateway
    }

    fn start(&mut self, workload: Workload) -> Result<()> {
        self.gateway.configure(workload.case);
        self.load.start(workload, || Ok(self.gateway.engine.step().map(|_| std::thread::yield_now())?))
    }

    fn round(&mut self) -> Result<Round> {
        let (count, mut time, mut collected) = (self.load.prepare()?, Duration::ZERO, 0);
        for _ in 0..count / SLICE {
            self.load.offer(SLICE)?;
            let start = Instant::now();
            while self.gateway.engine.step()? {}
            time += start.elapsed();
            while let more @ 1.. = self.load.collect()? {
                collected += more;
            }
        }
        ensure!(collected > 0, "nothing came out; the gateway dropped {:?}", self.gateway.engine.drops());
        Ok(Round { nanos: nanos_each(time, collected), lost: count - collected, idle_share: 0.0 })
    }
}
