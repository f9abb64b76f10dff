//! Helpers that several fuzz targets share.

pub mod choices;
pub mod gateway;
pub mod packet;
pub mod parsed;

use lanegate_packet::tunnel::Context;
use lanegate_packet::{Drops, Pool, Time};

/// Runs a case, and checks that it has returned every frame to the pool.
pub fn with_context(case: impl FnOnce(&mut Context)) {
    with_own_context(|mut context| case(&mut context));
}

fn with_own_context(case: impl FnOnce(Context)) {
    thread_local! {
        // A pool is never freed, so all runs on a thread share one.
        static POOL: &'static Pool = {
            // Large tables then come from fresh mappings. Otherwise each run would zero megabytes that it never uses.
            lanegate_sys::memory::return_large_blocks();
            Pool::new()
        };
    }
    let pool = POOL.with(|pool| *pool);
    case(Context { now: Time(1_000_000_000_000), ..Context::new(pool.allocator()) });
    assert_eq!(pool.outstanding(), 0, "frames have leaked");
}

pub fn total(drops: &Drops) -> usize {
    drops.iter().map(|(_, count)| count as usize).sum()
}

/// How many packets were dropped since the last call.
pub fn take_drops(context: &mut Context) -> usize {
    context.sink.flush();
    total(&std::mem::take(&mut context.sink.drops))
}
