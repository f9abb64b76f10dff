//! Fuzzes the TCP underlay: its framing, and the user-space stack that serves it on AF_XDP and DPDK ports.

mod framing;
mod stack;

use crate::support::choices::Choices;
use crate::support::with_context;

pub fn run(bytes: &[u8]) {
    with_context(|context| {
        let choices = &mut Choices(bytes);
        if choices.one_in(8) { framing::run(choices, context) } else { stack::run(choices, context) }
    });
}
